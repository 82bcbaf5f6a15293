"""Runs a TensorRT-LLM checkpoint in torch. It uses no table, so a wrong table cannot hide itself."""
