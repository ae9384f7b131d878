"""Data model and index arithmetic, without I/O: volume metadata, windows, world coordinates and value encoding."""
