"""Whether this release and these GPUs can take a model, judged from its config and the sizes of its files."""

import math

from trtllm_export.base.arguments import CHOICES
from trtllm_export.base.errors import ExportError, format_bytes
from trtllm_export.deploy.building.flags import Settings
from trtllm_export.deploy.upstream.gpus import Gpu
from trtllm_export.deploy.upstream.toolchain import release
from trtllm_export.model.split_sizes import SplitSizes, weight_only_problem
from trtllm_export.sources.trtllm.checkpoint import Component, main_part
from trtllm_export.sources.trtllm.config import WEIGHT_BITS, ModelConfig

USABLE_SHARE = 0.9  # the rest is for activations and CUDA itself
FIRST_RELEASE = {"Qwen3ForCausalLM": "1.0", "Qwen3MoeForCausalLM": "1.1"}
OLDEST_GPU = (8, 0)  # on older ones a build fails in fused attention, or its engine fails at the first token
FIRST_CAPABILITY = {"FP8": "8.9", "W4A8": "8.9", "NVFP4": "10.0"}
FIRST_BLOCK_FP8 = (9, 0)


def check_release(label: object, model: ModelConfig, version: str) -> None:
    feature, first = model.architecture, FIRST_RELEASE.get(model.architecture)
    if model.architecture == "Gemma3ForCausalLM" and model.scaling_kind:
        feature, first = "Gemma 3's RoPE scaling", "1.2"  # earlier ones scale the local layers too, without a word
    if first and release(version) < release(first):
        raise ExportError(
            f"TensorRT-LLM {version} cannot build {label}",
            f"{feature} needs {first} or later. Upgrade, or add --docker to use NVIDIA's image.",
        )


def quantize_modes(gpu: Gpu) -> list[str]:
    """The values of --quantize for which TensorRT-LLM has kernels on this GPU."""
    capability = gpu.capability
    integer = capability >= OLDEST_GPU and _has_integer_kernels(gpu)
    runs = {
        "nvfp4": capability >= release(FIRST_CAPABILITY["NVFP4"]),
        "fp8": capability >= release(FIRST_CAPABILITY["FP8"]),
        "fp8-block": capability >= FIRST_BLOCK_FP8,
        "int8": integer,
        "int4": integer,
    }
    return [mode for mode in CHOICES["quantize"] if mode and runs[mode]]


def _has_integer_kernels(gpu: Gpu) -> bool:
    return not (10, 0) <= gpu.capability < (12, 0)


def check_gpu(label: object, model: ModelConfig, gpu: Gpu) -> None:
    summary = f"{label} cannot be built on {gpu.name}, of compute capability {gpu.compute_capability}"
    if gpu.capability < OLDEST_GPU:
        raise ExportError(summary, "TensorRT-LLM needs 8.0 (Ampere) or later. `generate` runs a checkpoint anywhere.")
    algorithm = model.quantization.quant_algo or ""
    for feature, first in FIRST_CAPABILITY.items():
        if algorithm.startswith(feature) and gpu.capability < release(first):
            advice = "Use a newer GPU, or convert with --quantize int8, or with no quantisation."
            raise ExportError(summary, f"{feature} needs {first} or later. {advice}")
    integer = algorithm.startswith(("W8A", "W4A16")) or model.quantization.kv_cache_quant_algo == "INT8"
    if integer and not _has_integer_kernels(gpu):
        raise ExportError(
            summary, "TensorRT-LLM has no INT8 or INT4 kernels for that generation. Convert with --quantize fp8."
        )


def check_memory(label: object, parts: dict[str, Component], settings: Settings, gpus: list[Gpu]) -> list[str]:
    """The KV cache is paged, so one whole sequence must fit; how many more do is for the notes."""
    model = main_part(parts).model
    tp, ranks = model.mapping.tp_size, model.mapping.world_size
    notes = []
    if ranks > len(gpus):
        notes.append(f"The engine needs {ranks} GPUs to run; this machine shows {len(gpus)}.")
    memory = min((gpu.memory for gpu in gpus[:ranks] if gpu.memory), default=None)
    if memory is None:
        return [*notes, f"{gpus[0].name} does not report its memory, so whether the engine fits was not checked."]
    room = memory * USABLE_SHARE
    if settings.context_logits:
        room -= settings.max_num_tokens * model.vocab_size * 4

    def weights(split: int) -> float:
        return sum(weight_bytes(part, split) for part in parts.values())

    def cache(split: int) -> float:
        return _cache_bytes(model, split, settings, cross_attention="encoder" in parts)

    sequences = math.floor((room - weights(tp)) / cache(tp))
    if sequences < 1:
        splits = (split for split in range(tp + 1, model.num_attention_heads + 1) if _can_split(parts, split))
        enough = next((split for split in splits if weights(split) + cache(split) <= room), None)
        shorter = ", or lower --max-seq-len" if weights(tp) < room else ""
        redo = "Quantise the original" if model.from_modelopt else "Convert"
        raise ExportError(
            f"{label} does not fit in the {format_bytes(memory)} of {gpus[0].name}",
            f"At TP {tp}, a GPU holds {format_bytes(weights(tp))} of weights and {format_bytes(cache(tp))} of KV cache "
            f"for one sequence of {settings.max_seq_len:,} tokens; {format_bytes(max(room, 0))} is free for them.",
            f"{redo} with --tp {enough}, which would fit{shorter}."
            if enough
            else f"No TP would fit. {redo} with --pp, or to fewer bits{shorter}.",
        )
    if sequences < settings.max_batch_size:
        notes.append(f"The KV cache will hold about {sequences} sequences of full length; more requests will queue.")
    return notes


def weight_bytes(part: Component, tp: int) -> float:
    """On the fullest GPU, if the model were split `tp` ways."""
    model = part.model
    stored_tp, stored = model.mapping.tp_size, max(part.rank_bytes)
    table = model.vocab_size * model.hidden_size * (4 if model.dtype == "float32" else 2)
    copied = 0 if model.use_parallel_embedding else min(table, stored)
    split = float(stored - copied)
    if not model.from_modelopt and (bits := WEIGHT_BITS.get(model.quantization.quant_algo or "")):
        tables = min(split, (2 * table - copied) / stored_tp)
        split = tables + (split - tables) * bits / 16  # the files stay 16-bit until the build packs the layers
    return copied + split * stored_tp / tp


def _cache_bytes(model: ModelConfig, tp: int, settings: Settings, *, cross_attention: bool) -> float:
    width = 1 if model.quantization.kv_cache_quant_algo else 4 if model.dtype == "float32" else 2
    windows = model.windows or [settings.max_seq_len]
    tokens = sum(min(window, settings.max_seq_len) for window in windows) / len(windows)
    tokens += settings.max_input_len if cross_attention else 0
    layers = math.ceil(model.num_hidden_layers / model.mapping.pp_size)
    return 2 * layers * math.ceil(model.kv_heads / tp) * model.head_width * width * tokens


def _can_split(parts: dict[str, Component], tp: int) -> bool:
    def divides(model: ModelConfig) -> bool:
        ffn = model.intermediate_size or 4 * model.hidden_size
        padded = {"hidden": model.hidden_size, "ffn": ffn} if model.quantization.quant_algo in WEIGHT_BITS else {}
        sizes = SplitSizes(model.num_attention_heads, model.kv_heads, ffn)
        return not (sizes.problem(tp) or weight_only_problem(padded, tp))

    return all(divides(part.model) for part in parts.values())
