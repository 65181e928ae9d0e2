"""The networks of EmbodiedScan, ProxyTransformation and SpatioAwareGrounding3D.

`grounding.py` holds the forward pass; docs/papers.md maps each equation to its code.
"""
