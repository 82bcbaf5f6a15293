"""The two ways to time a workload: upstream's trtllm-bench, and the reference runtime."""

import copy
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.deploy.bench.memory import CudaGauge, Gauge, HostGauge
from trtllm_export.deploy.bench.results import Latency
from trtllm_export.deploy.serving.deployment import Deployment
from trtllm_export.deploy.serving.llm_options import LlmOptions
from trtllm_export.deploy.upstream import process
from trtllm_export.deploy.upstream.gpus import MemoryWatch, visible_gpus
from trtllm_export.deploy.upstream.toolchain import find_tool, release
from trtllm_export.model.spec import Size
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import File
from trtllm_export.storage.safetensors import lay_out


class Request(NamedTuple):
    ids: Sequence[int]
    new_tokens: int


class Timing(NamedTuple):
    first_token: Latency
    per_token: Latency
    tokens_per_second: float
    peak_memory: int | None


class Meter(Protocol):
    runtime: str
    hardware: str
    vocab: int
    context: int
    largest_batch: int | None

    def check(self, request: Request) -> None: ...

    def measure(self, requests: list[Request], batch: int) -> Timing: ...


def _check_context(request: Request, context: int, *reasons: str) -> None:
    if len(request.ids) + request.new_tokens > context:
        raise ExportError(
            f"{len(request.ids):,} input and {request.new_tokens:,} output tokens do not fit the model",
            *reasons,
            f"Its context is {context:,} tokens. Lower --input-lengths or --output-lengths.",
        )


class ReferenceMeter:
    """The requests of a batch start and end together."""

    largest_batch: int | None = 4096  # it has no paged cache, and holds the whole batch's at once

    def __init__(self, model: PathArg, device: str) -> None:
        from trtllm_export.runtime.timing import Timer

        self.device, self.on_gpu = device, device.startswith("cuda")
        self.unloaded = Timer(model, device)
        self.timer = copy.copy(self.unloaded)
        self.timer.load()
        self.vocab, self.context = self.timer.vocab, self.timer.context
        self.runtime = "reference runtime (torch, not TensorRT-LLM)"
        self.hardware = visible_gpus()[0].name if self.on_gpu else f"{os.cpu_count()} {platform.machine()} cores"

    def check(self, request: Request) -> None:
        _check_context(request, self.context)

    def measure(self, requests: list[Request], batch: int) -> Timing:
        new_tokens = requests[0].new_tokens
        batches = [
            [list(ids) for ids, _ in requests[start : start + batch]] for start in range(0, len(requests), batch)
        ]
        try:
            # The first such batch in a process loads code and fills torch's caches. Those are not the model's memory.
            self.timer.token_times(batches[0], 2)
            memory = self._reload()
            self.timer.token_times(batches[0], 2)  # warm up
            times = np.array([self.timer.token_times(prompts, new_tokens) for prompts in batches])
            peak = memory.peak()  # before the percentiles, for which NumPy loads more code
        except RuntimeError as error:  # on a CPU, torch has no narrower class for a failed allocation
            raise ExportError(
                f"the reference runtime could not run a batch of {batch:,}",
                *process.quoted(process.tail(str(error), 3)),
                "If memory ran out, lower --batch-sizes or the lengths.",
            ) from error
        speed = len(requests) * new_tokens / float(times[:, -1].sum())
        return Timing(_latency(times[:, 0]), _latency(np.diff(times)), speed, peak)

    def _reload(self) -> Gauge:
        """Drop the weights and load them again, so that a new gauge counts them."""
        self.timer = copy.copy(self.unloaded)
        memory = CudaGauge(self.device) if self.on_gpu else HostGauge()
        self.timer.load()
        memory.restart()
        return memory


def _latency(seconds: NDArray[np.float64]) -> Latency:
    return Latency(*(1000 * float(value) for value in np.percentile(seconds, [50, 99])))


class _Percentiles(Struct):
    p50: float
    p99: float


class _Streaming(Struct):
    ttft_percentiles: _Percentiles
    tpot_percentiles: _Percentiles


class _Performance(Struct):
    system_output_throughput_tok_s: float


class _Report(Struct):
    performance: _Performance
    streaming_metrics: _Streaming


class _HubConfig(Struct):
    vocab_size: Size
    max_position_embeddings: Size = 2048


class UpstreamMeter:
    def __init__(self, deployment: Deployment, flags: Sequence[str], scratch: Path) -> None:
        self.deployment, self.scratch, engine = deployment, scratch, deployment.engine
        if engine and engine.encoder_limits:
            raise ExportError(
                f"{deployment.path} is an encoder-decoder engine",
                "trtllm-bench cannot run one. Pass its checkpoint, to measure the reference runtime.",
            )
        folder = deployment.hub_folder(scratch)
        _refuse_own_code(folder)
        config = typed(
            read_json(File.at(folder / "config.json")), _HubConfig, f"{folder / 'config.json'} cannot be used"
        )
        self.vocab, self.context = config.vocab_size, config.max_position_embeddings
        self.largest_batch = engine.limits.max_batch_size if engine else None
        options = LlmOptions.parse(flags)
        tool = find_tool(
            "trtllm-bench", "It comes with TensorRT-LLM. Or pass the checkpoint, to measure the reference runtime."
        )
        self.cap = deployment.fit_options(options, tool.version)
        self.context = min(self.context, self.cap.tokens) if self.cap else self.context
        self.flags = options.as_flags(scratch)
        if engine:
            engine.check_version(tool.version)
            # It insists on counting parameters, though for an engine it makes no use of the count.
            header, _ = lay_out([("unused", "float32", (1,))])
            (folder / "model.safetensors").write_bytes(header + bytes(4))
            loading = ["--backend", "tensorrt"] if release(tool.version) >= (1, 0) else []
            loading += ["--engine_dir", str(deployment.path)]
        else:
            loading = ["--backend", "pytorch", "--tp", str(deployment.tp), "--pp", str(deployment.pp)]
        self.command = [*tool.command, f"--model={deployment.path.name}", "--model_path", str(folder)]
        self.command += ["throughput", *loading, "--streaming"]
        self.runtime = f"TensorRT-LLM {tool.version} {'engine' if engine else 'PyTorch backend'}"
        self.hardware = f"{deployment.tp * deployment.pp} x {visible_gpus()[0].name}"

    def check(self, request: Request) -> None:
        if self.deployment.engine:
            self.deployment.engine.check_request(len(request.ids), request.new_tokens)
        elif self.cap:
            _check_context(request, self.context, self.cap.reason)
        else:
            _check_context(request, self.context)

    def measure(self, requests: list[Request], batch: int) -> Timing:
        dataset, report, log = (self.scratch / name for name in ("dataset.jsonl", "report.json", "bench.log"))
        lines = ({"task_id": n, "input_ids": ids, "output_tokens": count} for n, (ids, count) in enumerate(requests))
        dataset.write_text("".join(json.dumps(line) + "\n" for line in lines))
        report.unlink(missing_ok=True)
        workload = ["--dataset", str(dataset), "--concurrency", str(batch), "--report_json", str(report)]
        if not self.deployment.engine:  # it tunes these two unless it is given both
            tokens = max(8192, batch + max(len(request.ids) for request in requests))
            workload += ["--max_batch_size", str(batch), "--max_num_tokens", str(tokens)]
        memory = MemoryWatch()
        code = process.run([*self.command, *workload, *self.flags], log, memory.sample)
        if code or not report.exists():
            problem = process.ending(code) if code else "wrote no report"
            raise ExportError(f"trtllm-bench {problem}", *process.quoted(process.last_lines(log)))
        result = typed(read_json(File.at(report)), _Report, "the report of trtllm-bench cannot be used")
        first, later = result.streaming_metrics.ttft_percentiles, result.streaming_metrics.tpot_percentiles
        speed = result.performance.system_output_throughput_tok_s
        return Timing(Latency(first.p50, first.p99), Latency(later.p50, later.p99), speed, memory.peak)


def _refuse_own_code(folder: Path) -> None:
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        if path.is_file() and read_json(File.at(path)).get("auto_map"):
            raise ExportError(
                f"{path} names Python code of its own, in auto_map",
                "trtllm-bench would run that code. Make a plain folder first, with `convert --format hf`.",
            )
