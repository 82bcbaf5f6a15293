"""Errors, limits, element types and options, which every other package uses."""
