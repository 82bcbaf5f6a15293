"""Measures a deployment, and stores the results."""
