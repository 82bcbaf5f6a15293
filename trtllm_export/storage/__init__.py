"""Bytes on disk to lazy tensors. Nothing here knows a model."""
