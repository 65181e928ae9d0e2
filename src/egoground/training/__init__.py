"""Training of the grounding and detection networks. `run.train` is the entry point."""
