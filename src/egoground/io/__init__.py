"""Capture reading and validation. The entry point is `open_scan.py`."""
