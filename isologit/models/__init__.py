"""The reference torch modules. Nothing here knows a file format."""
