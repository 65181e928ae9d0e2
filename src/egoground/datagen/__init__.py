"""Generation of datasets in EmbodiedScan's format, and rewriting of their sentences."""
