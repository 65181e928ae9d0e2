"""Logging, devices, file output, caching and model downloads."""
