"""The GPUs that a child process would see, from nvidia-smi: asking torch would cost seconds and a CUDA context."""

import os
import subprocess
from dataclasses import dataclass
from itertools import takewhile

from trtllm_export.base.errors import ExportError
from trtllm_export.deploy.upstream import process
from trtllm_export.deploy.upstream.toolchain import locate, release

QUERY = ["--query-gpu=index,uuid,compute_cap,memory.total,memory.used,name", "--format=csv,noheader,nounits"]


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    compute_capability: str
    memory: int | None  # unknown under MIG and with unified memory
    memory_used: int | None
    name: str

    @property
    def capability(self) -> tuple[int, ...]:
        return release(self.compute_capability)


def visible_gpus() -> list[Gpu]:
    """At least one."""
    program = locate("nvidia-smi")
    if program is None:
        raise _no_gpu("nvidia-smi was not found.")
    result = subprocess.run([program, *QUERY], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    rows = [line.split(", ", 5) for line in result.stdout.splitlines() if line.count(", ") >= 5]
    if result.returncode or not rows:
        raise _no_gpu("nvidia-smi says:", *process.quoted(process.tail(result.stdout + result.stderr, 3)))
    gpus = [Gpu(index, uuid, cap, _bytes(total), _bytes(used), name) for index, uuid, cap, total, used, name in rows]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or chosen.startswith("MIG-"):
        return gpus

    def named(name: str) -> Gpu | None:
        return next((gpu for gpu in gpus if name == gpu.index or (name[:4] == "GPU-" and name in gpu.uuid)), None)

    # CUDA stops at the first entry that names no device.
    visible = [gpu for gpu in takewhile(bool, (named(name.strip()) for name in chosen.split(","))) if gpu]
    if not visible:
        raise _no_gpu(f"CUDA_VISIBLE_DEVICES is {chosen!r}, which names none of this machine's {len(gpus)}.")
    return visible


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) << 20 if mebibytes.isdigit() else None


def _no_gpu(*causes: str) -> ExportError:
    return ExportError(
        "no NVIDIA GPU is visible",
        *causes,
        "An engine is built and run on one kind of GPU. Converting needs none: use `convert` or `export --no-engine`.",
    )


class MemoryWatch:
    """The most memory that any one GPU has gained since this was made; None until some gain is seen."""

    def __init__(self) -> None:
        self.before = {gpu.uuid: gpu.memory_used or 0 for gpu in visible_gpus()}
        self.peak: int | None = None

    def sample(self) -> int | None:
        gains = ((gpu.memory_used or 0) - self.before.get(gpu.uuid, 0) for gpu in visible_gpus())
        self.peak = max(self.peak or 0, *gains) or None
        return self.peak
