"""What `$name` means in a table's config: how to write it from a spec, and how to read it back.

A writer need not be exact, because a target is used only if reading its config back gives the same spec.
"""

from typing import Any

import msgspec

from trtllm_export.model.facts import BLOCKS, FACTS
from trtllm_export.model.flattening import Facts
from trtllm_export.model.spec import ModelSpec, Positive
from trtllm_export.model.tables.values import block_configs, chunks, experts, hybrids, rope, windows
from trtllm_export.model.tables.values.basics import ABSENT, Inexpressible, Value, named, same, typical


def _score_divisor(spec: ModelSpec) -> float:
    divisor: float = typical(spec, "score_scalar") or typical(spec, "head_size")
    return int(divisor) if divisor == int(divisor) else divisor  # transformers 5 insists on an int


def score_scalar_for(multiplier: float) -> float:
    """Rounded, so that the usual multiplier gives the head size again."""
    return float(f"{multiplier**-2:.12g}")


def _read_score_multiplier(multiplier: Any, _: Facts) -> Facts:
    return {"score_scalar": score_scalar_for(msgspec.convert(multiplier, Positive))}


def _read_latent_kv_heads(heads: Any, settings: Facts) -> Facts:
    if heads != settings["heads"]:
        raise ValueError("Latent attention has as many as num_attention_heads.")
    return {}


def _stated_clamp(spec: ModelSpec) -> Any:
    """For a class that always clamps."""
    if not spec.clamp:
        raise Inexpressible("clamp")
    return typical(spec, "clamp")


def _read_q_scaling(scaling: Any, settings: Facts) -> Facts:
    head_size = settings.get("head_size") or settings["hidden"] // settings["heads"]
    return {"score_scalar": score_scalar_for(head_size**-0.5 / msgspec.convert(scaling, Positive))}


def _read_head_scaling(is_scaled: Any, settings: Facts) -> Facts:
    return {"logit_divisor": settings["hidden"] ** 0.5} if msgspec.convert(is_scaled, bool) else {}


_T5_ACTIVATIONS = {
    **{(name, False): name for name in ("relu", "gelu", "silu")},
    **{(name, True): f"gated-{name}" for name in ("relu", "silu")},
    ("gelu_tanh", False): "gelu_new",
    ("gelu_tanh", True): "gated-gelu",
}
_HF_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "relu": "relu", "relu2": "relu2"}
_HF_SYNONYMS = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"], "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
}
# TensorRT-LLM has only the tanh GELU.
_TRTLLM_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu", "relu": "relu", "relu2": "squared-relu"}
_TRTLLM_SYNONYMS = dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")
_GPT_SYNONYMS = {word: (name, False) for word, name in _TRTLLM_SYNONYMS.items()} | {"fast-swiglu": ("silu", True)}
_GPT_ACTIVATIONS = {(activation, False): word for activation, word in _TRTLLM_ACTIVATIONS.items()} | {
    ("silu", True): "swiglu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu",
}

# They are read in this order, after the plain facts, so that one can build on those above it.
DERIVED = {
    **hybrids.VALUES,
    "t5_activation": named(_T5_ACTIVATIONS, "activation", "gated", synonyms={"gated-gelu_new": ("gelu_tanh", True)}),
    "hf_activation": named(_HF_ACTIVATIONS, "activation", synonyms=_HF_SYNONYMS),
    # Google's configs say "gelu" and mean the tanh form, and transformers 5 reads them so.
    "gemma_activation": named(
        _HF_ACTIVATIONS | {"gelu": "gelu_python"}, "activation", synonyms=_HF_SYNONYMS | {"gelu": "gelu_tanh"}
    ),
    "trtllm_activation": named(_TRTLLM_ACTIVATIONS, "activation", synonyms=_TRTLLM_SYNONYMS | {"swiglu": "silu"}),
    "trtllm_gpt_activation": named(_GPT_ACTIVATIONS, "activation", "gated", synonyms=_GPT_SYNONYMS),
    "trtllm_norm_type": named({"layer": 0, "rms": 1}, "norm"),
    "trtllm_mlp_type": named({False: 0, True: 1}, "gated"),
    "multi_query": Value(lambda spec: spec.kv_heads == 1, lambda value, _: {"kv_heads": 1} if value else {}),
    "score_divisor": Value(_score_divisor, lambda value, _: {"score_scalar": value}),
    "score_multiplier": Value(lambda spec: _score_divisor(spec) ** -0.5, _read_score_multiplier),
    "q_scaling": Value(lambda spec: (_score_divisor(spec) / typical(spec, "head_size")) ** 0.5, _read_q_scaling),
    "scales_head_input": Value(lambda spec: spec.logit_divisor != 1, _read_head_scaling),  # by hidden ** -0.5
    "latent_kv_heads": Value(lambda spec: typical(spec, "heads"), _read_latent_kv_heads),
    "query_head_size": Value(lambda spec: typical(spec, "nope_size") + typical(spec, "rotated_size")),
    "stated_clamp": Value(_stated_clamp, lambda value, _: {"clamp": value}),
    "unused": Value(lambda spec: ABSENT),  # a key that published configs have, and the class pays no heed
    **rope.VALUES,
    **windows.VALUES,
    **chunks.VALUES,
    **experts.VALUES,
    **block_configs.VALUES,
}


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("$")


def value_called(name: str) -> Value:
    """`a=b` is one value for facts that are equal, and `mlp.a` is a fact of that kind of block. Raises KeyError."""
    names = name.split("=")
    qualified = [name.rpartition(".") for name in names]
    if all(kind in (*BLOCKS, "") and fact in FACTS for kind, _, fact in qualified):
        return same(*names)
    return DERIVED[name]
