"""Lazy readers and streaming writers for file formats. Nothing here knows an architecture."""
