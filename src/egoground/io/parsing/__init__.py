"""Parsers and file access shared by the format readers."""
