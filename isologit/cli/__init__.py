"""The command line: thin click wrappers on the public functions."""
