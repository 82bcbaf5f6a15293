"""A machine with TensorRT-LLM 1.2, GPUs and Docker, played by programs that accept only what the real ones do."""

import json
import os
import shlex
import sys
from pathlib import Path

HERE = Path(__file__).parent
PROGRAMS = ("trtllm-build", "trtllm-serve", "trtllm-bench", "nvidia-smi", "docker")
H100 = {"name": "NVIDIA H100 80GB HBM3", "compute_cap": "9.0", "memory.total": "81559"}


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.bin, self.monkeypatch = folder, folder / "bin", monkeypatch
        self.bin.mkdir(parents=True)
        for name in PROGRAMS:
            script = HERE / "programs" / f"{name.replace('-', '_')}.py"
            (self.bin / name).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(script)])} "$@"\n')
            (self.bin / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(self.bin))
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(HERE), str(HERE.parents[2])]))
        monkeypatch.setenv("STANDIN_FOLDER", str(folder))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        # Real programs beside the interpreter, and a real package that is already imported, must stay out of sight.
        monkeypatch.setattr("trtllm_export.deploy.upstream.toolchain.BESIDE_PYTHON", str(self.bin))
        monkeypatch.syspath_prepend(HERE)
        for module in ("tensorrt_llm", "tensorrt_llm.runtime"):
            monkeypatch.setitem(sys.modules, module, None)
            del sys.modules[module]
        self.state = {}
        self.set(version="1.2.1", gpus=[H100] * 2, fault=None, faulty="", mpi_rank=0, mpi_world_size=1)

    def set(self, **state):
        """`fault` is how a program ends: "error", "oom", "killed", "hang" or "nothing"; `faulty` limits it to one
        architecture."""
        self.state |= state
        (self.folder / "state.json").write_text(json.dumps(self.state))

    def remove(self, *programs):
        for name in programs:
            (self.bin / name).unlink()

    def calls(self, name):
        """What each run of a program, or each call of "from_dir" or "generate", was given."""
        path = self.folder / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
