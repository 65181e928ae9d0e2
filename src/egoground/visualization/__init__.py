"""Headless rendering and export of answers, and the interactive viewer."""
