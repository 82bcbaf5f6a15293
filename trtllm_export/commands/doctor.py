"""`doctor`: what this machine can do, and which format to choose for it."""

import platform
from dataclasses import dataclass, field
from typing import Literal

from trtllm_export.base import extras
from trtllm_export.base.errors import ExportError
from trtllm_export.base.version import __version__
from trtllm_export.deploy.building.fitness import OLDEST_GPU, quantize_modes
from trtllm_export.deploy.upstream.gpus import Gpu, visible_gpus
from trtllm_export.deploy.upstream.toolchain import NEWEST, OLDEST, find_tool, locate, release

EXTRAS = {
    "runtime": "verify, generate and calibration",
    "cloud": "s3://, gs:// and az://",
    "plot": "bench --plot",
    "ray": "convert --ray",
}


@dataclass(frozen=True)
class Extra:
    purpose: str
    installed: bool
    packages: dict[str, str | None]  # their versions; None for a missing one
    install_command: str


@dataclass
class Diagnosis:
    version: str
    python: str
    extras: dict[str, Extra]
    docker: bool  # whether the program is on the PATH
    gpus: list[Gpu] = field(default_factory=list)
    tensorrt_llm: str | None = None  # the release, if it is installed and starts
    quantize: list[str] = field(default_factory=list)  # the modes that the first GPU runs
    problems: dict[str, list[str]] = field(default_factory=dict)  # why there is no "gpus" or no "tensorrt_llm"
    format: Literal["trtllm", "hf"] | None = None  # None where this machine cannot serve
    advice: list[str] = field(default_factory=list)


def doctor() -> Diagnosis:
    """Look at this machine. What it lacks is a result, not an exception. Nothing is written or contacted."""
    found = {name: _extra(name, purpose) for name, purpose in EXTRAS.items()}
    diagnosis = Diagnosis(__version__, platform.python_version(), found, docker=locate("docker") is not None)
    try:
        diagnosis.gpus = visible_gpus()
        diagnosis.quantize = quantize_modes(diagnosis.gpus[0])
    except ExportError as error:
        diagnosis.problems["gpus"] = list(error.details[:-1])  # the last is advice for a build
    try:
        diagnosis.tensorrt_llm = find_tool("trtllm-serve").version
    except ExportError as error:
        diagnosis.problems["tensorrt_llm"] = [f"{error.summary}.", *error.details]
    diagnosis.format, diagnosis.advice = _choose_format(diagnosis)
    return diagnosis


def _extra(name: str, purpose: str) -> Extra:
    packages = extras.installed_versions(name)
    return Extra(purpose, bool(packages) and all(packages.values()), packages, extras.install_command(name))


def _choose_format(machine: Diagnosis) -> tuple[Literal["trtllm", "hf"] | None, list[str]]:
    export = "trtllm-export export MODEL -o out"
    if not machine.extras["runtime"].installed:
        export += " --no-verify"
    elsewhere = [
        "Choose by the release that will serve the model:",
        f"  1.3 or later: {export} --format hf",
        f"  0.20 to 1.2:  {export} --no-engine, then `build` on the serving GPU",
    ]
    if not machine.gpus:
        return None, ["Without a GPU this machine can convert, but not build or serve.", *elsewhere]
    if machine.gpus[0].capability < OLDEST_GPU:
        return None, ["TensorRT-LLM needs Ampere or later, so this machine can convert, but not serve.", *elsewhere]
    version = machine.tensorrt_llm
    if version is None or release(version) < OLDEST:
        if machine.docker:
            return "trtllm", [
                "Serving here needs TensorRT-LLM 0.20 or later. Docker can build an engine for 1.2 without it:",
                f"  {export} --docker",
                "For 1.3 or later, pass --format hf in place of --docker.",
            ]
        return None, ["Building and serving here need TensorRT-LLM 0.20 or later.", *elsewhere]
    serve = "  trtllm-export serve out"
    if release(version) > NEWEST:
        return "hf", [f"TensorRT-LLM {version} has no engines, and serves a folder:", f"  {export} --format hf", serve]
    return "trtllm", [
        f"TensorRT-LLM {version} builds and serves engines:",
        f"  {export}",
        serve,
        "Add --format hf for a family that has no engine, or to serve on 1.3 later. `inspect MODEL` lists its formats.",
    ]
