"""Adapters, as low-rank updates to a base model."""
