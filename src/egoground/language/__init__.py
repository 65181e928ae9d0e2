"""Referring expressions: parsing, scoring against 3D boxes, and generation."""
