"""Scoring of a `Query` against 3D boxes."""
