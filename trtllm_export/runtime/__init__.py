"""The ways to run a model: the reference runtime, transformers, and engines."""
