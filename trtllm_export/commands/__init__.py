"""The public functions, one module for each command, and NVIDIA's old interface."""
