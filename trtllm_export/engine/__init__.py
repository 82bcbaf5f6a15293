"""Building, running, serving and timing engines: the only code that starts TensorRT-LLM's tools or imports it."""
