"""Models whose layers have different kinds of mixer."""

import math
from typing import Any

import msgspec

from trtllm_export.base import limits
from trtllm_export.model.flattening import Facts, by_layer, in_layers
from trtllm_export.model.spec import ModelSpec, Size
from trtllm_export.model.tables.values.basics import Inexpressible, Value

# In Nemotron-H a layer is one block: its mixer, or its feed-forward part.
_BLOCKS = {"M": ("mamba", None), "*": ("attention", None), "-": (None, "mlp"), "E": (None, "experts")}
_LETTERS = {blocks: letter for letter, blocks in _BLOCKS.items()}
_BLOCK_TYPES = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_MIXER_TYPES = {"linear_attention": "delta_rule", "full_attention": "attention"}


def _pattern(spec: ModelSpec) -> str:
    kinds = list(zip(in_layers(spec.mixer, spec.layers), in_layers(spec.feed_forward, spec.layers), strict=True))
    if not _LETTERS.keys() >= set(kinds):
        raise Inexpressible("mixer", "feed_forward")
    return "".join(_LETTERS[kind] for kind in kinds)


def read_pattern(pattern: Any) -> Facts:
    """Raises ValueError."""
    if not pattern or not set(msgspec.convert(pattern, str)) <= _BLOCKS.keys() or len(pattern) > limits.LAYERS:
        raise ValueError(f"Expected up to {limits.LAYERS:,} of M (Mamba-2), * (attention), - (MLP) and E (experts).")
    mixers, feed_forwards = zip(*(_BLOCKS[letter] for letter in pattern), strict=True)
    return {"layers": len(pattern), "mixer": by_layer(mixers), "feed_forward": by_layer(feed_forwards)}


def _letters(block_types: Any) -> str:
    return "".join(_BLOCK_TYPES.get(kind, "?") for kind in msgspec.convert(block_types, list[str]))


def _predictor_pattern(spec: ModelSpec) -> str:
    return "".join(_pattern(spec)[layer] for layer in spec.predictor_layers) if spec.predictors else "*E"


def read_predictor_pattern(pattern: Any, settings: Facts) -> Facts:
    """A class's default may name blocks that this model lacks, and then it has no such module."""
    kinds = list(
        zip(*(in_layers(settings[name], settings["layers"]) for name in ("mixer", "feed_forward")), strict=True)
    )
    wanted: list[Any] = [_BLOCKS.get(letter) for letter in msgspec.convert(pattern, str)]
    return {"predictor_layers": tuple(map(kinds.index, wanted))} if wanted and set(wanted) <= set(kinds) else {}


def _read_time_step_limit(limit: Any, _: Facts) -> Facts:
    if limit not in ([0, math.inf], [0, None], [0, {"__float__": "Infinity"}]):
        raise ValueError("Megatron's Mamba has no limit on the time step.")
    return {}


def _mixer_types(spec: ModelSpec) -> list[str]:
    return [
        "linear_attention" if kind == "delta_rule" else "full_attention" for kind in in_layers(spec.mixer, spec.layers)
    ]


def _read_mixer_types(kinds: Any, settings: Facts) -> Facts:
    if len(kinds) != settings["layers"] or not set(msgspec.convert(kinds, list[str])) <= _MIXER_TYPES.keys():
        raise ValueError("Expected linear_attention or full_attention for each layer.")
    return {"mixer": by_layer(_MIXER_TYPES[kind] for kind in kinds)}


def _attention_period(spec: ModelSpec) -> int:
    """Layers n - 1, 2n - 1 and so on have full attention. Some loaders read only this."""
    kinds = in_layers(spec.mixer, spec.layers)
    period = [*kinds, "attention"].index("attention") + 1
    if by_layer(kinds) != read_attention_period(period, {"layers": spec.layers})["mixer"]:
        raise Inexpressible("mixer")
    return period


def read_attention_period(period: Any, settings: Facts) -> Facts:
    period = msgspec.convert(period, Size)
    return {
        "mixer": by_layer("delta_rule" if (layer + 1) % period else "attention" for layer in range(settings["layers"]))
    }


COUNT_LAYERS = ("hybrid_pattern", "block_types")  # these say how many layers there are
VALUES = {
    "hybrid_pattern": Value(_pattern, lambda pattern, _: read_pattern(pattern)),
    "block_types": Value(_pattern, lambda kinds, _: read_pattern(_letters(kinds))),
    "predictor_pattern": Value(_predictor_pattern, read_predictor_pattern),
    "predictor_block_types": Value(_predictor_pattern, lambda kinds, it: read_predictor_pattern(_letters(kinds), it)),
    "no_time_step_limit": Value(lambda spec: None, _read_time_step_limit),
    "attention_period": Value(_attention_period, read_attention_period),
    "mixer_types": Value(_mixer_types, _read_mixer_types),
}
