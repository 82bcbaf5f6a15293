"""TensorRT-LLM checkpoints, as any tool wrote them."""
