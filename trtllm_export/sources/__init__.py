"""Checkpoints to a ModelSpec and tensors by role. Nothing here knows a target."""
