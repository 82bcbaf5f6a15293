import dataclasses
import json
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from trtllm_export.base.errors import format_bytes, listing
from trtllm_export.cli import common
from trtllm_export.model.differences import in_words
from trtllm_export.model.flattening import ByLayer
from trtllm_export.sources.kinds import KINDS

if TYPE_CHECKING:
    from trtllm_export.commands.inspect import Inspection

_FORMATS = {"qnemo": "ModelOpt .qnemo"} | {it.format: it.title for it in KINDS}
_SIZES = {
    "layers": "{} layers",
    "hidden": "hidden {}",
    "heads": "{} heads",
    "kv_heads": "{} KV heads",
    "head_size": "head size {}",
    "ffn": "MLP {}",
    "experts": "{} experts",
    "top_k": "{} active",
    "shared_ffn": "shared expert {}",
    "predictors": "prediction modules {}",
    "vocab": "vocabulary {}",
    "context": "context {}",
    "window": "window {}",
}
_HYBRID_LETTERS = {"mamba": "M", "attention": "*", "mlp": "-", "experts": "E"}  # as Megatron spells them
_LABEL = 13


@click.command()
@click.argument("source")
@common.source_options
@common.json_option
def command(source: str, as_json: bool, **options: Any) -> None:
    """Show what a checkpoint is, how it can be split, and anything suspect."""
    from trtllm_export.commands.inspect import inspect

    report = inspect(source, **options)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(report) | {"tp_sizes": report.tp_sizes}, indent=2))
        return
    width = min(shutil.get_terminal_size((120, 24)).columns, 120) - _LABEL
    for label, text in _rows(report):
        lines = textwrap.wrap(" ".join(text.split()), max(width, 40), break_long_words=False, break_on_hyphens=False)
        click.echo(f"{label:{_LABEL}}" + f"\n{'':{_LABEL}}".join(lines))


def _rows(report: "Inspection") -> Iterator[tuple[str, str]]:
    yield "Source", report.source
    yield "Format", f"{_FORMATS[report.format]}, {report.storage}"
    kind = f"{report.model_type} ({report.family} family)" if report.family else report.model_type
    if adapter := report.adapter:
        method = adapter.get("method", "LoRA")
        kind = f"{method} adapter of rank {adapter['rank']} and alpha {adapter['alpha']:g} for {kind}"
    if report.parameters:
        kind += f", {report.parameters:,} parameters"
    if report.active_parameters not in (None, report.parameters):
        kind += f", of which {report.active_parameters:,} are active"
    yield "Model", kind
    if report.encoder_spec:
        yield "Encoder", _sizes(report.encoder_spec)
    if report.spec:
        yield "Decoder" if report.encoder_spec else "Sizes", _sizes(report.spec, has_vocabulary=not adapter)
    for label, key in (("Adapts", "modules"), ("Replaces", "replaces")):
        if adapter and adapter.get(key):
            yield label, ", ".join(adapter[key])
    for label, key in (("Ranks", "rank_pattern"), ("Alphas", "alpha_pattern")):
        if adapter and adapter.get(key):
            yield label, ", ".join(f"{value:g} for {pattern}" for pattern, value in adapter[key].items())
    if "norm" in report.spec:
        yield "Layers", _mathematics(report.spec)
        if pattern := _pattern(report.spec):
            yield "Pattern", pattern
    stored = ", ".join(f"{format_bytes(size)} of {dtype}" for dtype, size in report.stored_bytes.items())
    yield "Weights", f"{stored}; exported as {report.dtype}" if stored else report.dtype
    if report.quantization:
        yield "Quantised", report.quantization
    yield "Tokenizer", _tokenizer(report.tokenizer) if report.tokenizer else "none"
    if report.bytes_per_rank:
        yield "Per rank", ", ".join(f"TP {tp}: {format_bytes(size)}" for tp, size in report.bytes_per_rank.items())
    if report.kv_bytes_per_token:
        yield "KV cache", f"{format_bytes(report.kv_bytes_per_token)} a token, over all ranks"
    if able := [format for format, refusal in report.targets.items() if refusal is None]:
        yield "Targets", ", ".join(able)
    yield from ((f"Not {format}", refusal) for format, refusal in report.targets.items() if refusal)
    yield from (("Ignored", f"{count} tensors: {reason}") for reason, count in report.ignored_tensors.items())
    if report.unknown_fields:
        yield "Unknown", "These config fields are unknown, and are not applied: " + ", ".join(report.unknown_fields)
    yield from (("Note", note) for note in report.notes)
    yield from (("Problem", problem.replace("\n", ". ", 1)) for problem in report.problems)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return in_words(ByLayer(map(_shown, value)))
    if isinstance(value, dict):  # RoPE's scaling
        return f"{value['kind']} scaling" + (f" by {value['factor']:g}" if "factor" in value else "")
    return f"{value:,.0f}" if isinstance(value, int | float) else in_words(value)


def _sizes(spec: dict[str, Any], has_vocabulary: bool = True) -> str:
    shown = (name for name in _SIZES if spec.get(name) and (has_vocabulary or name != "vocab"))
    return ", ".join(
        _SIZES[name].format(_distinct(spec[name]) if name != "window" else _shown(spec[name])) for name in shown
    )


def _distinct(size: int | list[int | None]) -> str:
    return listing(map(_shown, dict.fromkeys(filter(None, size)))) if isinstance(size, list) else _shown(size)


def _pattern(spec: dict[str, Any]) -> str | None:
    """A letter for each layer, and what the letters stand for. None if they are all Llama's kind, or Mixtral's."""
    parts = (
        spec[name] if isinstance(spec[name], list) else [spec[name]] * spec["layers"]
        for name in ("mixer", "feed_forward")
    )
    kinds = [" and ".join(filter(None, pair)).replace("_", " ") or "nothing" for pair in zip(*parts, strict=True)]
    counts, free = Counter(kinds), iter("ABCDFGHIJKLNOPQRSTUVWXYZ")
    if len(counts) == 1 and spec["mixer"] == "attention":
        return None
    letters = {kind: _HYBRID_LETTERS.get(kind) or next(free) for kind in counts}
    legend = ", ".join(f"{letters[kind]}: {kind} ({count})" for kind, count in counts.items())
    return f"{''.join(letters[kind] for kind in kinds)}; {legend}"


def _mathematics(spec: dict[str, Any]) -> str:
    words = ["RMSNorm" if spec["norm"] == "rms" else "LayerNorm"]
    words.append(f"gated {_shown(spec['activation'])}" if spec["gated"] else _shown(spec["activation"]))
    others = {"rope": f"RoPE with base {_shown(spec['rope_base'])}", "none": "no position embedding"}
    words.append(others.get(spec["positions"], f"{spec['positions']} positions"))
    if spec["rope_scaling"]:
        words.append(_shown(spec["rope_scaling"]))
    return ", ".join([*words, "tied head" if spec["tied"] else "separate head"])


def _tokenizer(tokenizer: dict[str, Any]) -> str:
    if "kind" not in tokenizer:
        return f"in {tokenizer['origin']}"
    ids = [
        f"{name.removesuffix('_token_id').upper()} {value}" for name, value in tokenizer.items() if name.endswith("_id")
    ]
    template = ["chat template"] if tokenizer["chat_template"] else []
    return (
        ", ".join([tokenizer["kind"], f"{tokenizer['size']:,} tokens", *ids, *template])
        + f"; from {tokenizer['origin']}"
    )
