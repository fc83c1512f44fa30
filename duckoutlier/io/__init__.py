"""Reading files and frames, and writing results."""
