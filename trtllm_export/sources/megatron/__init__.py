"""Checkpoints of NeMo and Megatron. Each kind of source is one module; the others hold what they share."""
