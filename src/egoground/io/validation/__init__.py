"""Validation of poses, intrinsics and depth scale, and inference of conventions and up axis."""
