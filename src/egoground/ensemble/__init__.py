"""SpatioAwareGrounding3D's ensemble: weighted box fusion over several models."""
