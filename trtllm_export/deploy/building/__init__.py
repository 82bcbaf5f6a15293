"""What trtllm-build is asked to do, and whether it can."""
