"""The spec, views of weights, and the mapping tables. Knows no source and no target."""
