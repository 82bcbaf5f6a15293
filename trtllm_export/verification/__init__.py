"""Proving that two forms of a model hold the same weights, and compute the same with them."""
