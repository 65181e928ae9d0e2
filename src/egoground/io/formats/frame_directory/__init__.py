"""The generic format: numbered color and depth images, with pose and intrinsics files.

Covers ScanNet's export, EmbodiedScan's `posed_images` and demo data, 3RScan, 7-Scenes, TUM RGB-D,
Replica, Open3D and similar custom layouts. docs/captures.md lists the recognized file names.
"""
