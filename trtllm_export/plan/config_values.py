"""What `$name` means in a table's config: how to write it from a spec, and how to read it back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trtllm_export.plan.schema import Target
from trtllm_export.spec import ModelSpec

SPEC_NAMES = {*ModelSpec.__struct_fields__, *(name for name, it in vars(ModelSpec).items() if isinstance(it, property))}


class Inexpressible(Exception):
    """The value has no form in this config."""


class Value(NamedTuple):
    fields: tuple[str, ...]  # of the spec, that it expresses
    write: Callable[[ModelSpec], Any]
    read: Callable[[Any], dict[str, Any]] = lambda value: {}


def _same(*fields: str) -> Value:
    """One key for fields that must then be equal."""

    def write(spec: ModelSpec) -> Any:
        if len({getattr(spec, field) for field in fields}) > 1:
            raise Inexpressible
        return getattr(spec, fields[0])

    return Value(fields, write, lambda value: dict.fromkeys(fields, value))


def _named(names: dict[Any, Any], *fields: str, also: dict[str, Any] | None = None) -> Value:
    """One name for each value of a field, or each combination of several. `also` lists synonyms to read."""

    def write(spec: ModelSpec) -> Any:
        values = tuple(getattr(spec, field) for field in fields)
        if (key := values if len(values) > 1 else values[0]) not in names:
            raise Inexpressible
        return names[key]

    meanings = {name: key for key, name in names.items()} | (also or {})
    return Value(fields, write, lambda name: {fields[0]: meanings[name]})


def _write_rope_scaling(spec: ModelSpec, kind_key: str) -> dict[str, Any] | None:
    if (scaling := spec.rope_scaling) is None:
        return None
    bands = {
        "low_freq_factor": scaling.low_freq_factor,
        "high_freq_factor": scaling.high_freq_factor,
        "original_max_position_embeddings": scaling.original_context,
    }
    return {kind_key: scaling.kind, "factor": scaling.factor} | (bands if scaling.kind == "llama3" else {})


def _read_rope_scaling(value: dict[str, Any] | None) -> dict[str, Any]:
    kind = (value.get("rope_type") or value.get("type")) if value else None
    if not value or kind in (None, "default"):
        return {}
    scaling = {"linear": {}, "llama3": dict(value, original_context=value.get("original_max_position_embeddings"))}[
        kind
    ]
    return {"rope_scaling": scaling | {"kind": kind, "factor": value["factor"]}}


def layer_types(spec: ModelSpec) -> list[str]:
    return ["sliding_attention" if spec.window_of(layer) else "full_attention" for layer in range(spec.layers)]


def _read_layer_types(types: list[str] | None) -> dict[str, Any]:
    mixed = types and len(set(types)) > 1
    return {"global_every": types.index("full_attention") + 1} if types and mixed else {}


def _attention_windows(spec: ModelSpec) -> list[int] | None:
    windows = [spec.window_of(layer) or spec.context for layer in range(min(spec.global_every or 1, spec.layers))]
    return windows if spec.window else None


def _moe(spec: ModelSpec) -> dict[str, int]:
    return {"num_experts": spec.experts, "top_k": spec.top_k, "normalization_mode": int(spec.renormalised)}


def _score_divisor(spec: ModelSpec) -> float:
    divisor = spec.score_scalar or spec.head_size
    return int(divisor) if divisor == int(divisor) else divisor  # transformers 5 insists on an int


def _multi_query(spec: ModelSpec) -> bool:
    if spec.kv_heads not in (1, spec.heads):
        raise Inexpressible
    return spec.kv_heads == 1


_HF_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "relu": "relu", "relu2": "relu2"}
_HF_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh"}
# TensorRT-LLM has only the tanh GELU.
_TRTLLM_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu", "relu": "relu", "relu2": "squared-relu"}
_GPT_ACTIVATIONS = {(activation, False): name for activation, name in _TRTLLM_ACTIVATIONS.items()} | {
    ("silu", True): "swiglu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu",
}
_TRTLLM_POSITIONS = {"rope": "rope_gpt_neox", "learned": "learned_absolute", "relative": "relative"}

_DERIVED = {
    "hf_activation": _named(_HF_ACTIVATIONS, "activation", also=_HF_SYNONYMS),
    "hf_rope_scaling": Value(
        ("rope_scaling",), lambda spec: _write_rope_scaling(spec, "rope_type"), _read_rope_scaling
    ),
    "layer_types": Value((), layer_types, _read_layer_types),
    "multi_query": Value(("kv_heads",), _multi_query, lambda value: {"kv_heads": 1} if value else {}),
    "score_divisor": Value(("score_scalar",), _score_divisor, lambda value: {"score_scalar": value}),
    "trtllm_activation": _named(_TRTLLM_ACTIVATIONS, "activation"),
    "trtllm_gpt_activation": _named(_GPT_ACTIVATIONS, "activation", "gated"),
    "trtllm_positions": _named(_TRTLLM_POSITIONS, "positions"),
    "trtllm_rope_scaling": Value(("rope_scaling",), lambda spec: _write_rope_scaling(spec, "type")),
    "trtllm_windows": Value(("window", "global_every"), _attention_windows),
    "trtllm_moe": Value(("experts", "top_k", "renormalised"), _moe),
    "trtllm_norm_type": _named({"layer": 0, "rms": 1}, "norm"),
    "trtllm_mlp_type": _named({False: 0, True: 1}, "gated"),
    "is_learned": Value((), lambda spec: spec.positions == "learned"),
    "is_relative": Value((), lambda spec: spec.positions == "relative"),
}


def reference(value: Any) -> Value | None:
    """None for a literal. Raises KeyError for an unknown name."""
    if not isinstance(value, str) or not value.startswith("$"):
        return None
    names = value[1:].split("=")
    return _same(*names) if SPEC_NAMES.issuperset(names) else _DERIVED[value[1:]]


def write_config(target: Target, spec: ModelSpec) -> dict[str, Any]:
    keys = target.harmless | target.config
    return {key: found.write(spec) if (found := reference(value)) else value for key, value in keys.items()}
