"""Cameras, rotations and boxes, in meters and radians. See docs/conventions.md."""
