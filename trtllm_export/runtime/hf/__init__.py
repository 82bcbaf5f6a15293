"""Runs a Hugging Face model in transformers' own classes."""
