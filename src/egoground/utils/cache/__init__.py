"""The disk cache of encoded scenes and intermediate results. See docs/api.md."""
