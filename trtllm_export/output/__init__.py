"""Staging, resuming and recording what a command writes."""
