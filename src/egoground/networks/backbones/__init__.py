"""Image, point cloud and text backbones."""
