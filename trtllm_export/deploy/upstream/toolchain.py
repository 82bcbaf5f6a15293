"""Find TensorRT-LLM's programs, on this machine or in NVIDIA's image, and learn their version."""

import csv
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtllm_export.base.errors import ExportError
from trtllm_export.deploy.upstream import process

IMAGE = "nvcr.io/nvidia/tensorrt-llm/release:1.2.1"
OLDEST, NEWEST = (0, 20), (1, 2)  # that build engines from these checkpoints
BANNER = re.compile(r"TensorRT[- ]LLM version: (\d+\.\d+\S*)")
BESIDE_PYTHON = os.path.dirname(sys.executable)  # searched after PATH, for an environment that was never activated
USE_HF = (
    "TensorRT-LLM 1.3 and later have no engines: convert with --format hf, and serve that folder. "
    "For a model that 1.3 does not run, such as T5, add --docker."
)


@dataclass(frozen=True)
class Tool:
    name: str
    command: list[str]
    version: str
    usage: str  # its --help

    def check_flags(self, flags: Iterable[str]) -> None:
        known = set(re.findall(r"--\w+", self.usage))
        for flag in flags:
            if flag.startswith("--") and (name := flag.partition("=")[0]) not in known:
                raise ExportError(
                    f"{self.name} {self.version} has no flag {name}", f"`{self.name} --help` lists its flags."
                )


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def locate(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=BESIDE_PYTHON)


def find_tool(name: str, *advice: str) -> Tool:
    program = locate(name)
    if program is None:
        raise ExportError(f"{name} was not found", *advice)
    return _probe(name, [program])


def installed_version() -> str | None:
    """None where TensorRT-LLM is absent or cannot start, as on a machine without a GPU."""
    try:
        return find_tool("trtllm-serve").version
    except ExportError:
        return None


def find_builder(image: str | None) -> Tool:
    if image is None:
        tool = find_tool(
            "trtllm-build",
            "It comes with TensorRT-LLM 0.20 to 1.2. Install one of those, or add --docker to use NVIDIA's image.",
            USE_HF,
        )
    elif locate("docker") is None:
        raise ExportError("docker was not found", "Install Docker and the NVIDIA Container Toolkit, or drop --docker.")
    else:
        tool = _probe("trtllm-build", in_container(image, ["trtllm-build"]), stderr=None)  # shows the image's download
    if not OLDEST <= release(tool.version) <= NEWEST:
        advice = USE_HF if release(tool.version) > NEWEST else "Upgrade it, or add --docker to use NVIDIA's image."
        raise ExportError(f"TensorRT-LLM {tool.version} cannot build this engine", "Expected 0.20 to 1.2.", advice)
    return tool


def _probe(name: str, command: list[str], stderr: int | None = subprocess.STDOUT) -> Tool:
    """The tools have no --version, but each prints it on starting; and one that cannot start is caught here."""
    result = subprocess.run(
        [*command, "--help"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, errors="replace"
    )
    banner = BANNER.search(result.stdout)
    if result.returncode or not banner:
        problem = process.ending(result.returncode) if result.returncode else "names no TensorRT-LLM version"
        lines = process.quoted(process.tail(result.stdout))
        raise ExportError(f"{name} does not start", f"`{shlex.join(command)} --help` {problem}.", *lines)
    return Tool(name, command, banner[1], result.stdout)


def in_container(
    image: str, command: Sequence[str], read: Iterable[Path] = (), write: Iterable[Path] = ()
) -> list[str]:
    """Paths are the same inside and out, and what is written belongs to the caller."""
    if image.startswith("-"):
        raise ExportError(f"{image} is not the name of an image", f"Expected one such as {IMAGE}.")
    mounts = [*(_mount(path, "readonly") for path in dict.fromkeys(read)), *(_mount(path) for path in write)]
    return [
        *(locate("docker") or "docker", "run", "--rm", "--init", "--gpus=all", "--ipc=host"),
        f"--user={os.getuid()}:{os.getgid()}",
        # The image has no account for that id, and torch wants a name and a home.
        *("--env=USER=builder", "--env=HOME=/tmp", "--env=PYTHONUNBUFFERED=1", "--env=CUDA_VISIBLE_DEVICES"),
        *mounts,
        image,
        *command,
    ]


def _mount(path: Path, *options: str) -> str:
    row = io.StringIO()  # Docker reads the value as CSV, so this keeps a comma or a quote in a path as text
    csv.writer(row).writerow(["type=bind", f"source={path}", f"target={path}", *options])
    return "--mount=" + row.getvalue().removesuffix("\r\n")
