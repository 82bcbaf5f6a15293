"""Finds the scales of a quantised export."""
