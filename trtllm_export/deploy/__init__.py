"""Builds, serves and benchmarks with TensorRT-LLM's own programs."""
