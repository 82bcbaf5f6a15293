"""nvidia-smi's query of GPUs."""

import argparse
import sys

import tensorrt_llm

parser = argparse.ArgumentParser(prog="nvidia-smi")
parser.add_argument("--query-gpu", required=True)
parser.add_argument("--format", choices=["csv,noheader,nounits"], required=True)
fields = parser.parse_args().query_gpu.split(",")

gpus = tensorrt_llm.state()["gpus"]
if not gpus:
    print("No devices were found")
    sys.exit(6)
for index, gpu in enumerate(gpus):
    values = {"index": str(index), "uuid": f"GPU-{index}c0ffee", "memory.used": "0", **gpu}
    print(", ".join(values[field] for field in fields))
