"""Name-mapping tables and config translation between checkpoint layouts."""
