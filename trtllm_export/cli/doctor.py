import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from trtllm_export.base.errors import format_bytes, listing
from trtllm_export.cli.common import json_option

if TYPE_CHECKING:
    from trtllm_export.commands.doctor import Diagnosis
    from trtllm_export.deploy.upstream.gpus import Gpu


@click.command("doctor")
@json_option
def command(as_json: bool) -> None:
    """Say what this machine can do, and which format to choose."""
    from trtllm_export.commands.doctor import doctor

    diagnosis = doctor()
    if as_json:
        click.echo(json.dumps(asdict(diagnosis), indent=2))
        return
    for label, lines in _rows(diagnosis):
        for number, line in enumerate(lines):
            click.echo(f"{'' if number else label:15}{line}")
    click.echo("\n".join(["", *diagnosis.advice]))


def _rows(diagnosis: "Diagnosis") -> Iterator[tuple[str, list[str]]]:
    yield "trtllm-export", [f"{diagnosis.version}, on Python {diagnosis.python}"]
    kinds = Counter(map(_describe, diagnosis.gpus))
    yield "GPU", [f"{count} x {kind}" for kind, count in kinds.items()] or ["none", *diagnosis.problems["gpus"]]
    if diagnosis.quantize:
        yield "--quantize", [listing(diagnosis.quantize)]
    yield "TensorRT-LLM", [diagnosis.tensorrt_llm or "none", *diagnosis.problems.get("tensorrt_llm", ())]
    yield "Docker", ["found" if diagnosis.docker else "none"]
    for name, extra in diagnosis.extras.items():
        lines = [f"missing; it is for {extra.purpose}", extra.install_command]
        if extra.installed:
            lines = [", ".join(f"{package} {version}" for package, version in extra.packages.items())]
        yield f"Extra {name}", lines


def _describe(gpu: "Gpu") -> str:
    memory = f", {format_bytes(gpu.memory)}" if gpu.memory else ""
    return f"{gpu.name}{memory}, compute capability {gpu.compute_capability}"
