"""Where two specs differ, and how to say so."""

import math
from typing import Any

import msgspec
from msgspec import Struct

from trtllm_export.model.facts import OF_PREDICTORS, SETTINGS, with_settings
from trtllm_export.model.flattening import ByLayer, by_layer, in_layers
from trtllm_export.model.nemo_names import NEMO_FIELDS
from trtllm_export.model.spec import ModelSpec

_MOST_SHOWN = 8  # of a list of values


def differing_settings(a: ModelSpec, b: ModelSpec) -> list[str]:
    """Those that bear on the logits."""
    return [name for name in SETTINGS if name not in OF_PREDICTORS and not is_same(a.facts[name], b.facts[name])]


def is_same(a: Any, b: Any) -> bool:
    """Floats may have passed through a config's digits, or through float32."""
    if isinstance(a, Struct) and type(a) is type(b):
        a, b = msgspec.structs.astuple(a), msgspec.structs.astuple(b)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6)
    return bool(a == b)


def without_idle_windows(spec: ModelSpec, context: int) -> ModelSpec:
    """A window that is as long as the context hides nothing."""
    windows = (window if window and window < context else None for window in in_layers(spec.window, spec.layers))
    return with_settings(spec, "the model", window=by_layer(windows))


def with_tanh_gelu(spec: ModelSpec) -> ModelSpec:
    """As TensorRT-LLM runs it, which has no exact GELU."""
    names = ("gelu_tanh" if name == "gelu" else name for name in in_layers(spec.activation, spec.layers))
    return with_settings(spec, "the model", activation=by_layer(names))


def repeating_part(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """The shortest start of the values that gives them all when it is repeated."""
    return next(values[:size] for size in range(1, len(values) + 1) if values[size:] == values[: len(values) - size])


def in_words(value: Any) -> str:
    if isinstance(value, ByLayer):
        return f"{in_words(repeating_part(value))} by layer"
    if isinstance(value, tuple):
        shown = [*map(in_words, value[:_MOST_SHOWN]), *(["..."] if value[_MOST_SHOWN:] else [])]
        return f"[{', '.join(shown)}]"
    if isinstance(value, Struct):
        fields = (f"{name} {in_words(field)}" for name, field in msgspec.structs.asdict(value).items())
        return f"{value.__struct_config__.tag} ({', '.join(fields)})"
    return "none" if value is None else str(value)


def describe_fact(spec: ModelSpec, name: str) -> str:
    """'rope_share = 0.5 (see rotary_percent)'."""
    statement = f"{name} = {in_words(spec.facts[name])}" if name in spec.facts else f"another {name}"
    return f"{statement} (see {NEMO_FIELDS[name]})" if name in NEMO_FIELDS else statement
