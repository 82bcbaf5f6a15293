"""The number formats of quantised checkpoints, in NumPy. Knows no model and no file."""
