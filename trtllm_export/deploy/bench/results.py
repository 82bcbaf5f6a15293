"""Benchmark results: their stored form, a table and a plot."""

import io
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from trtllm_export.base.errors import ExportError, format_bytes, listing, needs_extra
from trtllm_export.base.options import PathArg
from trtllm_export.output.places import local_output, write_whole
from trtllm_export.storage.documents import json_bytes, read_json, typed
from trtllm_export.storage.files import File

PLOT_FORMATS = (".png", ".svg", ".pdf")


class Latency(Struct):
    median_ms: float
    p99_ms: float


class Point(Struct):
    batch_size: int
    input_length: int  # the mean, for prompts from a file
    output_length: int
    requests: int
    first_token: Latency
    per_token: Latency
    tokens_per_second: float  # of output, over all requests
    peak_memory: int | None  # bytes


class BenchRun(Struct):
    label: str
    runtime: str  # what was measured
    hardware: str
    points: list[Point]


class _Results(Struct):
    format_version: Literal[1]
    runs: list[BenchRun]


def results_json(runs: Sequence[BenchRun]) -> bytes:
    return json_bytes(msgspec.to_builtins(_Results(1, list(runs))))


def read_results(path: PathArg) -> list[BenchRun]:
    return typed(read_json(File.at(Path(path))), _Results, f"{path} cannot be used").runs


def results_table(runs: Sequence[BenchRun]) -> str:
    """Runs of the same workload lie together, each compared with the first."""
    rows = [["run", "batch", "input", "output", "first ms", "p99", "token ms", "p99", "tokens/s", "ratio", "memory"]]
    workloads: dict[tuple[int, int, int], list[tuple[int, Point]]] = {}
    for number, run in enumerate(runs, 1):
        for point in run.points:
            key = (point.input_length, point.output_length, point.batch_size)
            workloads.setdefault(key, []).append((number, point))
    for _, entries in sorted(workloads.items()):
        baseline = entries[0][1].tokens_per_second
        for number, point in entries:
            times = (*msgspec.structs.astuple(point.first_token), *msgspec.structs.astuple(point.per_token))
            rows.append(
                [
                    *map(str, (number, point.batch_size, point.input_length, point.output_length)),
                    *(f"{value:,.2f}" for value in times),
                    f"{point.tokens_per_second:,.1f}",
                    f"{point.tokens_per_second / baseline:.2f}x" if baseline and len(entries) > 1 else "-",
                    "-" if point.peak_memory is None else format_bytes(point.peak_memory),
                ]
            )
    columns = [column for column in zip(*rows, strict=True) if len(runs) > 1 or column[0] not in ("run", "ratio")]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    legend = [f"{number}. {run.label}: {run.runtime}, on {run.hardware}" for number, run in enumerate(runs, 1)]
    return "\n".join([*legend, "", *("  ".join(row) for row in zip(*padded, strict=True))])


def check_outputs(results: PathArg | None, plot: PathArg | None, replaceable: Collection[PathArg]) -> None:
    """Before the measuring, which may take an hour. Of files that exist, only the `replaceable` may be written."""
    paths = [local_output(path, flag) for flag, path in (("-o", results), ("--plot", plot)) if path is not None]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ExportError(f"-o and --plot both name {plot}", "The plot would replace the results. Name two files.")
    for path in paths:
        folder = path.resolve().parent
        if not (folder.is_dir() and os.access(folder, os.W_OK)) or path.is_dir():
            raise ExportError(f"{path} cannot be written", "Name a file in a folder that exists.")
    if results and Path(results).exists():
        try:
            read_results(results)
        except ExportError as error:
            raise ExportError(f"{results} exists, and holds no benchmark results", "Choose another name.") from error
    if plot and Path(plot).suffix.lower() not in PLOT_FORMATS:
        raise ExportError(f"{plot} is not the name of a picture", f"End it in {listing(PLOT_FORMATS)}.")
    for path in paths:
        if path.exists() and path.resolve() not in {Path(other).resolve() for other in replaceable}:
            raise ExportError(f"{path} exists already", "Choose another name, or pass --overwrite to replace it.")
    if plot:
        with needs_extra("plot", "--plot"):
            import matplotlib  # noqa: F401


def plot_results(runs: Sequence[BenchRun], path: PathArg) -> None:
    """One line for each run and pair of lengths, along which the batch grows."""
    check_outputs(None, path, [path])
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    lines, labels = [], []
    for run in runs:
        for lengths in sorted({(point.input_length, point.output_length) for point in run.points}):
            points = [point for point in run.points if (point.input_length, point.output_length) == lengths]
            points.sort(key=lambda point: point.batch_size)
            places = [(point.tokens_per_second, _request_ms(point)) for point in points]
            lines += axes.plot(*zip(*places, strict=True), marker="o")
            labels.append(f"{run.label}: {run.runtime}, {lengths[0]} in, {lengths[1]} out")
            for point, place in zip(points, places, strict=True):
                axes.annotate(str(point.batch_size), place, xytext=(5, 5), textcoords="offset points")
    axes.set(xlabel="Output tokens per second", ylabel="Median time for a request (ms)", xlim=0, ylim=0)
    axes.set_title("Latency against throughput, by batch size")
    axes.grid(alpha=0.3)
    for text in figure.legend(lines, labels, loc="outside lower center", fontsize="small").get_texts():
        text.set_parse_math(False)  # a label is text, whatever dollar signs it holds
    picture = io.BytesIO()
    figure.savefig(picture, dpi=150, format=Path(path).suffix[1:].lower())
    write_whole(Path(path), picture.getvalue())


def _request_ms(point: Point) -> float:
    return point.first_token.median_ms + (point.output_length - 1) * point.per_token.median_ms
