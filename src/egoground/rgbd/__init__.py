"""RGB-D frames, views and point clouds."""
