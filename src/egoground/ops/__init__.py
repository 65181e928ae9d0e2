"""Sparse voxel operations and point cloud neighbor searches, on any PyTorch device."""
