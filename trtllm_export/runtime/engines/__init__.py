"""Opens and runs built engines."""
