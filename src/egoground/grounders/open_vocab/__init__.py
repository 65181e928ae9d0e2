"""The default grounder: 2D open-vocabulary detections, lifted to 3D boxes with depth."""
