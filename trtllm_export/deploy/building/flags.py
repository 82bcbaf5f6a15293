"""The limits and plugins that suit a model, as flags of trtllm-build."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypedDict

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.sources.trtllm.checkpoint import Component, main_part
from trtllm_export.sources.trtllm.config import ModelConfig

LIMITS = ("max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens")
# These would move the output, or replace the checkpoint or the limits that were checked.
RESERVED = ("checkpoint_dir", "output_dir", "output_timing_cache", "model_config", "build_config", "dry_run")
# (batch size, sequence length). Unfused attention needs batch x heads x length^2 of scratch memory.
FUSED_DEFAULTS, UNFUSED_DEFAULTS = (64, 8192), (8, 1024)
TOKENS_PER_STEP = 8192
NEEDS_PAGING = "TensorRT-LLM's C++ runtime needs a paged KV cache and no input padding"


class BuildOptions(TypedDict, total=False):
    """Keyword arguments that decide what engine is built."""

    max_batch_size: int | None
    max_input_len: int | None
    max_seq_len: int | None
    max_num_tokens: int | None
    adapters: Sequence[PathArg]  # PEFT folders
    flags: Sequence[str]  # for trtllm-build, after ours
    docker: bool
    image: str | None  # implies docker


@dataclass(frozen=True)
class Settings:
    max_batch_size: int
    max_input_len: int  # T5: the encoder's
    max_seq_len: int  # T5: the decoder's
    max_num_tokens: int
    context_logits: bool
    passed: list[str]
    notes: list[str]


def choose_settings(parts: dict[str, Component], options: BuildOptions) -> Settings:
    """Unless told otherwise, any prompt that fits a sequence is accepted, by every runtime and without chunking."""
    given, passed = _given_limits(options)
    model = main_part(parts).model
    _check_rope(model, passed)
    batch, usual_length = FUSED_DEFAULTS if _fused_attention(model) else UNFUSED_DEFAULTS
    context = _context(model)
    longest_prompt = given.get("max_input_len", 0)
    # Only what was given is checked, since the defaults that follow from it are never the ones to blame.
    _check_length("--max-seq-len", given.get("max_seq_len", 0), model)
    _check_length("--max-input-len", longest_prompt, parts["encoder"].model if "encoder" in parts else model)
    if "encoder" in parts:
        encoder = parts["encoder"].model
        length = given.get("max_seq_len") or min(context, usual_length)
        longest_prompt = longest_prompt or min(_context(encoder), usual_length)
    else:
        length = given.get("max_seq_len") or min(context, max(usual_length, 2 * longest_prompt))
        longest_prompt = longest_prompt or min(length, given.get("max_num_tokens", length))
        if longest_prompt > length:
            limit = f"--max-seq-len {length}" if "max_seq_len" in given else f"the longest sequence, {length}"
            raise ExportError(
                f"--max-input-len {longest_prompt} is more than {limit}",
                "A sequence is the prompt and the output together, and --max-seq-len sets its length.",
            )
    batch = given.get("max_batch_size", batch)
    tokens = given.get("max_num_tokens") or max(longest_prompt, batch, min(TOKENS_PER_STEP, batch * length))
    if tokens < longest_prompt and "max_input_len" in given:
        raise ExportError(
            f"--max-num-tokens {tokens} is less than --max-input-len {longest_prompt}",
            "A prompt is read in one step, so the longest would be rejected. Raise the first or lower the second.",
        )
    notes = []
    if "max_seq_len" not in given and length < context:
        notes.append(f"Sequences are limited to {length:,} of the model's {context:,} tokens; see --max-seq-len.")
    if not has_paged_runtime(passed):
        notes.append(f"{NEEDS_PAGING}: generate, verify, serve, triton and bench cannot run this engine.")
    logits = bool({"--gather_context_logits", "--gather_all_token_logits"} & set(passed))
    return Settings(batch, longest_prompt, length, tokens, logits, passed, notes)


def _given_limits(options: BuildOptions) -> tuple[dict[str, int], list[str]]:
    """A limit counts alike whether it came as an option or among trtllm-build's flags."""
    flags = [str(flag) for flag in options.get("flags", ())]
    for flag in flags:
        if (name := flag.partition("=")[0])[2:] in RESERVED and name.startswith("--"):
            raise ExportError(f"{name} cannot be passed to trtllm-build", "trtllm-export sets that itself. Remove it.")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in LIMITS:
        aliases = ["--max_decoder_seq_len"] if name == "max_seq_len" else []
        parser.add_argument(f"--{name}", *aliases, type=int, default=options.get(name))
    try:
        values, passed = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise ExportError("the flags for trtllm-build cannot be read", f"{error}.") from error
    given = {name: value for name, value in vars(values).items() if value is not None}
    for name, value in given.items():
        if value < 1:
            raise ExportError(f"{name} is {value}", "Expected 1 or more.")
    return given, passed


def _passed_value(flags: Sequence[str], name: str) -> str | None:
    words = [part for flag in flags for part in flag.split("=", 1)]
    return dict(pairwise(words)).get(f"--{name}")  # the last one counts


def has_paged_runtime(flags: Sequence[str]) -> bool:
    switches = (_passed_value(flags, name) for name in ("remove_input_padding", "paged_kv_cache"))
    return _passed_value(flags, "kv_cache_type") != "continuous" and "disable" not in switches


def _check_rope(model: ModelConfig, passed: Sequence[str]) -> None:
    """Unfused attention rotates a prompt from the base and the factor alone, without the table of frequencies."""
    is_fused = _fused_attention(model) and _passed_value(passed, "context_fmha") != "disable"
    if not is_fused and model.scaling_kind in ("llama3", "yarn"):
        raise ExportError(
            f"without fused attention, an engine would read prompts without their {model.scaling_kind} RoPE scaling",
            "Leave --context_fmha on."
            if _fused_attention(model)
            else "float32 has none. Convert with --dtype bfloat16.",
        )


def _context(model: ModelConfig) -> int:
    return model.max_position_embeddings or 2048  # as upstream assumes


def _check_length(option: str, length: int, model: ModelConfig) -> None:
    """Upstream only warns, and then reads past the end of its table of positions."""
    if model.position_embedding_type in ("relative", "alibi") or model.max_position_embeddings is None:
        return
    # With YaRN the table has only the stated length, whatever the factor.
    stretch = model.scaling_factor if model.scaling_kind in ("linear", "dynamic") else 1
    most = math.ceil(model.max_position_embeddings * stretch)
    if length > most:
        raise ExportError(
            f"{option} {length} is more than the model's context of {most}",
            "Lower it; or, if the model was trained on longer sequences, convert again with --context-length.",
        )


def _fused_attention(model: ModelConfig) -> bool:
    return model.dtype != "float32" and model.architecture not in ("EncoderModel", "DecoderModel")


def build_flags(name: str, part: Component, settings: Settings) -> list[str]:
    """Everything but the paths, for the part of that name."""
    model = part.model
    flags: dict[str, object] = {limit: getattr(settings, limit) for limit in LIMITS}
    if name == "encoder":
        flags |= {"max_seq_len": settings.max_input_len, "kv_cache_type": "disabled"}
    elif name == "decoder":
        # The decoder is given its start token alone, unless whole sequences are to be scored.
        scored = settings.max_seq_len if settings.context_logits else 1
        flags |= {"max_input_len": scored, "max_encoder_input_len": settings.max_input_len}
    if not _fused_attention(model):
        flags["context_fmha"] = "disable"
    algorithm = model.quantization.quant_algo or ""
    # The plugin would take the place of TensorRT's own FP8 and INT8 kernels; upstream picks NVFP4's by itself.
    if not algorithm or algorithm.startswith(("W8A16", "W4A16", "W4A8")):
        flags["gemm_plugin"] = "auto"
    if any("fc" in pattern or "gate" in pattern for pattern in model.quantization.exclude_modules or ()):
        flags["use_fused_mlp"] = "disable"  # a quantised half cannot be joined to an unquantised one
    return [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
