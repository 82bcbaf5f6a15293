"""Finds and runs TensorRT-LLM's programs."""
