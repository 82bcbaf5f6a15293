"""The mapping tables: how each architecture is stored in each format."""
