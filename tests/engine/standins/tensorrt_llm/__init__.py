"""Stands in for the package, and holds what the stand-in programs share."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def state():
    return json.loads(Path(os.environ["STANDIN_FOLDER"], "state.json").read_text())


def record(name, **call):
    with Path(os.environ["STANDIN_FOLDER"], f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(call) + "\n")


def release():
    return tuple(int(number) for number in state()["version"].split(".")[:2])


def mpi_rank():
    return state()["mpi_rank"]


def mpi_world_size():
    return state()["mpi_world_size"]


def act_out_fault(architecture=""):
    fault = state()["fault"] if state()["faulty"] in ("", architecture) else None
    if fault == "error":
        print(*(f"[TRT] [I] line {number}" for number in range(100)), sep="\n")
        raise RuntimeError("Required but not provided tensors: {'lm_head.weight'}")
    if fault == "oom":
        sys.exit("[TRT] [E] [defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)")
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        record("hanging", pids=[os.getpid(), worker.pid])
        time.sleep(120)
    if fault == "nothing":
        sys.exit(0)


def check_windows(windows, engine):
    for window in windows or ():
        assert isinstance(window, int) and 0 < window <= engine["build_config"]["max_seq_len"]


OF_PYTORCH = ("max_seq_len", "tensor_parallel_size", "enable_attention_dp", "model_kwargs")


def read_llm_options(path):
    import yaml

    options = yaml.safe_load(Path(path).read_text()) if path else {}
    assert set(options) <= {"kv_cache_config", "enable_chunked_prefill", "lora_config", *OF_PYTORCH}, options
    known = {"max_attention_window", "enable_block_reuse", "free_gpu_memory_fraction"}
    assert set(options.get("kv_cache_config", ())) <= known, options
    return options


def __getattr__(name):
    if name == "__version__":
        return state()["version"]
    raise AttributeError(name)


if Path(sys.argv[0]).stem not in ("nvidia_smi", "docker"):
    print(f"[TensorRT-LLM] TensorRT LLM version: {state()['version']}", flush=True)
