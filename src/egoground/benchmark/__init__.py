"""Datasets in EmbodiedScan's format, and its benchmark. Start at `dataset.open_dataset`."""
