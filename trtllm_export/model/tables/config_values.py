"""What `$name` means in a table's config: how to write it from a spec, and how to read it back.

A writer need not be exact, because a target is used only if reading its config back gives the same spec.
"""

from collections.abc import Callable, Iterable
from itertools import cycle, islice
from typing import Any, NamedTuple

import msgspec

from trtllm_export.model import rope_scaling
from trtllm_export.model.differences import repeating_part
from trtllm_export.model.facts import BLOCKS, FACTS, SETTINGS, facts_at
from trtllm_export.model.flattening import ByLayer, Facts, by_layer, in_layers
from trtllm_export.model.spec import Count, LongRopeScaling, ModelSpec, Positive, Size, YarnScaling


class Inexpressible(Exception):
    """The config has no form for the settings in `args`."""


class Value(NamedTuple):
    write: Callable[[ModelSpec], Any]
    # Gets the key's value and the settings so far, and gives more of them. Raises ValueError for a value it lacks.
    read: Callable[[Any, Facts], Facts] = lambda value, settings: {}


def _windows(spec: ModelSpec) -> tuple[int | None, ...]:
    return in_layers(spec.window, spec.layers)


def _window(spec: ModelSpec) -> int | None:
    return next(filter(None, _windows(spec)), None)


def _typical(spec: ModelSpec, name: str) -> Any:
    """Where the layers differ, configs state the window of the windowed ones, and anything else of the others."""
    kind, _, name = name.rpartition(".")
    if name == "window":
        return _window(spec)
    if not isinstance(spec.facts[name], ByLayer):
        return spec.facts[name]
    layers = [facts_at(spec, layer) for layer in range(spec.layers)]
    of_kind = [facts for facts in layers if kind in (facts["mixer"], facts["feed_forward"])] or layers
    return min(of_kind, key=lambda facts: bool(facts["window"]))[name]


def _same(*names: str) -> Value:
    """One key for facts that are equal."""
    settings = [name for name in names if name.rpartition(".")[2] in SETTINGS]
    return Value(lambda spec: _typical(spec, names[0]), lambda value, _: dict.fromkeys(settings, value))


def _named(words: dict[Any, Any], *names: str, synonyms: dict[str, Any] | None = None) -> Value:
    """A word for each value of a setting, or for each combination of several. `synonyms` are only read."""

    def write(spec: ModelSpec) -> Any:
        values = tuple(_typical(spec, name) for name in names)
        if (key := values if len(names) > 1 else values[0]) not in words:
            raise Inexpressible(*names)
        return words[key]

    meanings = {word: key for key, word in words.items()} | (synonyms or {})

    def read(word: Any, _: Facts) -> Facts:
        if not isinstance(word, str | int) or word not in meanings:
            raise ValueError(f"Supported: {', '.join(map(str, meanings))}.")
        return dict(zip(names, meanings[word] if len(names) > 1 else [meanings[word]], strict=True))

    return Value(write, read)


# Windows. Readers leave `windowed`, which says for each layer whether `window` holds there.


def _windowed(flags: Iterable[bool], settings: Facts) -> Facts:
    return {"windowed": list(islice(cycle(flags), settings["layers"]))}


def _layer_types(spec: ModelSpec) -> list[str]:
    return ["sliding_attention" if window else "full_attention" for window in _windows(spec)]


def _read_layer_types(kinds: Any, settings: Facts) -> Facts:
    if not kinds or not set(msgspec.convert(kinds, list[str])) <= {"sliding_attention", "full_attention"}:
        raise ValueError("Supported: sliding_attention and full_attention.")
    if "sliding_attention" in kinds[: settings["layers"]] and not settings.get("window"):
        raise ValueError("It has windowed layers, but the config sets no window, or switches it off.")
    return _windowed((kind == "sliding_attention" for kind in kinds), settings)


def _window_period(spec: ModelSpec) -> int:
    """Layers n - 1, 2n - 1 and so on have no window."""
    period = [*_windows(spec), None].index(None) + 1
    if any(bool(window) != bool((layer + 1) % period) for layer, window in enumerate(_windows(spec))):
        raise Inexpressible("window")
    return period


def _read_window_period(period: Any, settings: Facts) -> Facts:
    period = msgspec.convert(period, Size)
    return {"windowed": [(layer + 1) % period > 0 for layer in range(settings["layers"])]}


def _first_windowed_layer(spec: ModelSpec) -> int:
    return next((layer for layer, window in enumerate(_windows(spec)) if window), spec.layers)


def _read_first_windowed_layer(first: Any, settings: Facts) -> Facts:
    return {"windowed": [layer >= msgspec.convert(first, int) for layer in range(settings["layers"])]}


def _trtllm_windows(spec: ModelSpec) -> list[int] | None:
    return [window or spec.context for window in repeating_part(_windows(spec))] if spec.window else None


def _read_trtllm_windows(windows: list[int], settings: Facts) -> Facts:
    return {"window": by_layer(islice(cycle(windows), settings["layers"]))}


def _windowed_rope_base(spec: ModelSpec) -> float:
    layer = min(_first_windowed_layer(spec), spec.layers - 1)
    return float(facts_at(spec, layer)["rope_base"])


def spread_over_layers(settings: Facts) -> Facts:
    """After the readers, give each layer its window and RoPE. Windowed layers with their own base are unscaled."""
    flags = settings.get("windowed") or [True] * settings["layers"]
    on_windowed = {"window": settings.get("window")}
    elsewhere = {"rope_base": 10000.0, "rope_scaling": None} | settings | {"window": None}
    if isinstance(settings.get("window"), ByLayer):
        del on_windowed["window"]
    if "windowed_rope_base" in settings:
        on_windowed |= {"rope_base": settings["windowed_rope_base"], "rope_scaling": None}
    spread = {name: by_layer(it if flag else elsewhere[name] for flag in flags) for name, it in on_windowed.items()}
    return settings | spread


# RoPE scaling


def _hf_scaling(spec: ModelSpec, longrope: bool) -> dict[str, Any] | None:
    scaling = _typical(spec, "rope_scaling")
    if scaling and isinstance(scaling, LongRopeScaling) != longrope:
        raise Inexpressible("rope_scaling")
    return rope_scaling.write_hf_scaling(scaling) if scaling else None


def _read_hf_scaling(section: Any, settings: Facts) -> Facts:
    keys = msgspec.convert(section, dict[str, Any])
    return {"rope_scaling": rope_scaling.read_hf_scaling(keys, settings["context"], settings.get("original_context"))}


def _read_phi3_scaling(section: Any, settings: Facts) -> Facts:
    kind = rope_scaling.kind_of(msgspec.convert(section, dict[str, Any]))
    if kind not in ("default", "longrope", "su", "yarn"):  # the last two are this class's old names for LongRoPE
        raise ValueError("Phi-3 has only longrope.")
    return {} if kind == "default" else _read_hf_scaling(section | {"rope_type": "longrope"}, settings)


def _trtllm_scaling(spec: ModelSpec) -> dict[str, Any] | None:
    scaling = _typical(spec, "rope_scaling")
    # With YaRN, an engine builds no second table of rotations for the windowed layers.
    has_two_tables = isinstance(scaling, YarnScaling) and isinstance(spec.rope_scaling, ByLayer)
    if isinstance(scaling, LongRopeScaling) or has_two_tables:
        raise Inexpressible("rope_scaling")
    return rope_scaling.write_trtllm_scaling(scaling) if scaling else None


def _read_trtllm_scaling(section: dict[str, Any], settings: Facts) -> Facts:
    return {"rope_scaling": rope_scaling.read_trtllm_scaling(section, settings["context"])}


def _longrope_factors(spec: ModelSpec, name: str) -> list[float] | None:
    return list(getattr(spec.rope_scaling, name)) if isinstance(spec.rope_scaling, LongRopeScaling) else None


def _read_long_factors(factors: list[float], settings: Facts) -> Facts:
    section = {"type": "longrope", "short_factor": settings.get("short_factor"), "long_factor": factors}
    return _read_hf_scaling(section, settings)


def _trtllm_positions(spec: ModelSpec) -> str:
    if spec.positions == "rope":
        return "long_rope" if isinstance(spec.rope_scaling, LongRopeScaling) else "rope_gpt_neox"
    return "learned_absolute" if spec.positions == "learned" else "relative"


def _read_trtllm_positions(word: str, _: Facts) -> Facts:
    positions = "rope" if "rope" in word else word.removesuffix("_absolute")
    return {"positions": positions, "rope_interleaved": word == "rope_gptj"}


# Experts. The readers of the last two give each layer its kind of feed-forward part.


def _trtllm_moe(spec: ModelSpec) -> dict[str, int]:
    top_k, renormalised = _typical(spec, "experts.top_k"), _typical(spec, "experts.renormalised")
    return {"num_experts": _typical(spec, "experts.experts"), "top_k": top_k, "normalization_mode": int(renormalised)}


def _read_trtllm_moe(moe: dict[str, int], _: Facts) -> Facts:
    return {"experts": moe["num_experts"], "top_k": moe["top_k"], "renormalised": moe["normalization_mode"] == 1}


def _dense_layers(spec: ModelSpec) -> list[int]:
    return [layer for layer, kind in enumerate(in_layers(spec.feed_forward, spec.layers)) if kind == "mlp"]


def _read_dense_layers(dense: Any, settings: Facts) -> Facts:
    listed = set(msgspec.convert(dense, list[Count]))
    kinds = in_layers(settings.get("feed_forward", "experts" if settings.get("experts") else "mlp"), settings["layers"])
    return {"feed_forward": by_layer("mlp" if layer in listed else kind for layer, kind in enumerate(kinds))}


def _read_expert_period(period: Any, settings: Facts) -> Facts:
    period = msgspec.convert(period, Size)
    return _read_dense_layers([layer for layer in range(settings["layers"]) if (layer + 1) % period], settings)


# Attention scores


def _score_divisor(spec: ModelSpec) -> float:
    divisor: float = _typical(spec, "score_scalar") or _typical(spec, "head_size")
    return int(divisor) if divisor == int(divisor) else divisor  # transformers 5 insists on an int


def score_scalar_for(multiplier: float) -> float:
    """Rounded, so that the usual multiplier gives the head size again."""
    return float(f"{multiplier**-2:.12g}")


def _read_score_multiplier(multiplier: Any, _: Facts) -> Facts:
    return {"score_scalar": score_scalar_for(msgspec.convert(multiplier, Positive))}


_HF_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "relu": "relu", "relu2": "relu2"}
_HF_SYNONYMS = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"], "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
}
# TensorRT-LLM has only the tanh GELU.
_TRTLLM_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu", "relu": "relu", "relu2": "squared-relu"}
_GPT_ACTIVATIONS = {(activation, False): word for activation, word in _TRTLLM_ACTIVATIONS.items()} | {
    ("silu", True): "swiglu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu",
}

# They are read in this order, after the plain facts, so that one can build on those above it.
DERIVED = {
    "hf_activation": _named(_HF_ACTIVATIONS, "activation", synonyms=_HF_SYNONYMS),
    # Google's configs say "gelu" and mean the tanh form, and transformers 5 reads them so.
    "gemma_activation": _named(
        _HF_ACTIVATIONS | {"gelu": "gelu_python"}, "activation", synonyms=_HF_SYNONYMS | {"gelu": "gelu_tanh"}
    ),
    "trtllm_activation": _named(_TRTLLM_ACTIVATIONS, "activation", synonyms={"swiglu": "silu"}),
    "trtllm_gpt_activation": _named(_GPT_ACTIVATIONS, "activation", "gated"),
    "trtllm_norm_type": _named({"layer": 0, "rms": 1}, "norm"),
    "trtllm_mlp_type": _named({False: 0, True: 1}, "gated"),
    "multi_query": Value(lambda spec: spec.kv_heads == 1, lambda value, _: {"kv_heads": 1} if value else {}),
    "score_divisor": Value(_score_divisor, lambda value, _: {"score_scalar": value}),
    "score_multiplier": Value(lambda spec: _score_divisor(spec) ** -0.5, _read_score_multiplier),
    "trtllm_positions": Value(_trtllm_positions, _read_trtllm_positions),
    "is_learned": Value(lambda spec: spec.positions == "learned"),
    "is_relative": Value(lambda spec: spec.positions == "relative"),
    "original_context": Value(
        lambda spec: getattr(spec.rope_scaling, "original_context", spec.context),
        lambda value, _: {"original_context": msgspec.convert(value, Size)},
    ),
    "hf_rope_scaling": Value(lambda spec: _hf_scaling(spec, longrope=False), _read_hf_scaling),
    "phi3_rope_scaling": Value(lambda spec: _hf_scaling(spec, longrope=True), _read_phi3_scaling),
    "trtllm_rope_scaling": Value(_trtllm_scaling, _read_trtllm_scaling),
    "short_factors": Value(lambda spec: _longrope_factors(spec, "short_factor"), lambda it, _: {"short_factor": it}),
    "long_factors": Value(lambda spec: _longrope_factors(spec, "long_factor"), _read_long_factors),
    "windowed_rope_base": Value(
        _windowed_rope_base, lambda value, _: {"windowed_rope_base": msgspec.convert(value, Positive)}
    ),
    "window_or_context": Value(lambda spec: _window(spec) or spec.context, lambda value, _: {"window": value}),
    "has_window": Value(lambda spec: bool(spec.window), lambda value, _: {} if value else {"window": None}),
    "window_period": Value(_window_period, _read_window_period),
    "first_windowed_layer": Value(_first_windowed_layer, _read_first_windowed_layer),
    "layer_types": Value(_layer_types, _read_layer_types),
    "trtllm_windows": Value(_trtllm_windows, _read_trtllm_windows),
    "trtllm_moe": Value(_trtllm_moe, _read_trtllm_moe),
    "expert_period": Value(lambda spec: 1, _read_expert_period),
    "dense_layers": Value(_dense_layers, _read_dense_layers),
}


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("$")


def value_called(name: str) -> Value:
    """`a=b` is one value for facts that are equal, and `mlp.a` is a fact of that kind of block. Raises KeyError."""
    names = name.split("=")
    qualified = [name.rpartition(".") for name in names]
    if all(kind in (*BLOCKS, "") and fact in FACTS for kind, _, fact in qualified):
        return _same(*names)
    return DERIVED[name]
