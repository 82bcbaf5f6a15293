"""Mapping tables, and the operations that take a source's tensors to a target's. No weight is read here."""
