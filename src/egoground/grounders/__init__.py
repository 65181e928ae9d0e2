"""Grounders: the interface, its answer type, and the implementations."""
