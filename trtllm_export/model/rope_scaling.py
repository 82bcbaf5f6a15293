"""RoPE scaling as the configs of transformers and TensorRT-LLM spell it."""

import math
from typing import Any

import msgspec
from msgspec import Struct

from trtllm_export.model.spec import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Positive,
    RopeScaling,
    Size,
    YarnScaling,
)

_KINDS = ("default", "linear", "llama3", "yarn", "longrope")


class ScalingKeys(Struct):
    """The keys of `rope_scaling` that transformers reads."""

    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = True
    short_factor: tuple[Positive, ...] | None = None
    long_factor: tuple[Positive, ...] | None = None

    def required(self, key: str) -> Any:
        if getattr(self, key) is None:
            raise ValueError(f"It lacks {key}.")
        return getattr(self, key)


def kind_of(section: dict[str, Any]) -> Any:
    return section.get("rope_type") or section.get("type") or "default"


def yarn_attention_factor(factor: float, mscale: float | None = None, mscale_all_dim: float | None = None) -> float:
    """transformers heeds the two scales only if neither is zero."""
    if mscale and mscale_all_dim:
        return mscale_ratio(factor, mscale, mscale_all_dim)
    return _magnitude(factor, 1.0)


def mscale_ratio(factor: float, mscale: float, mscale_all_dim: float) -> float:
    return _magnitude(factor, mscale) / _magnitude(factor, mscale_all_dim)


def mscale_for(magnitude: float, factor: float) -> float:
    """Rounded, so that the usual values come out whole."""
    return round((magnitude - 1) / (0.1 * math.log(factor)), 10)


def latent_score_scalar(head_size: int, factor: float, mscale_all_dim: float) -> float | None:
    magnitude = _magnitude(factor, mscale_all_dim)
    return None if magnitude == 1 else head_size / magnitude**4


def _magnitude(factor: float, mscale: float) -> float:
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1.0


def longrope_attention_factor(stretch: float, original_context: int) -> float:
    return math.sqrt(1 + math.log(stretch) / math.log(original_context)) if stretch > 1 else 1.0


def read_hf_scaling(section: dict[str, Any], context: int, original_context: int | None) -> RopeScaling | None:
    """`original_context` is the config's own `original_max_position_embeddings`, outside the section."""
    kind = kind_of(section)
    if kind not in _KINDS:
        raise ValueError(f"Supported kinds: {', '.join(_KINDS)}.")
    if kind == "default":
        return None
    keys = msgspec.convert(section, ScalingKeys)
    if kind == "linear":
        return None if keys.required("factor") == 1 else LinearScaling(keys.required("factor"))
    original = original_context or keys.original_max_position_embeddings or context
    if keys.original_max_position_embeddings not in (None, original):
        raise ValueError(f"Its original_max_position_embeddings contradicts the config's own, which is {original}.")
    if kind == "llama3":
        factor, low, high = map(keys.required, ("factor", "low_freq_factor", "high_freq_factor"))
        return None if factor == 1 else Llama3Scaling(factor, low, high, original)
    factor = keys.factor or context / original
    if kind == "longrope":
        attention = keys.attention_factor or longrope_attention_factor(factor, original)
        return LongRopeScaling(keys.required("short_factor"), keys.required("long_factor"), original, attention)
    attention = keys.attention_factor or yarn_attention_factor(factor, keys.mscale, keys.mscale_all_dim)
    return YarnScaling(factor, original, attention, keys.beta_fast or 32.0, keys.beta_slow or 1.0, bool(keys.truncate))


def read_trtllm_scaling(section: dict[str, Any], context: int) -> RopeScaling | None:
    scaling = read_hf_scaling(section, context, None)
    if not isinstance(scaling, YarnScaling):
        return scaling
    mscale, all_dim = section.get("mscale", 1.0), section.get("mscale_all_dim", 0.0)
    attention = mscale_ratio(scaling.factor, mscale, all_dim)
    return msgspec.structs.replace(scaling, attention_factor=attention, truncate=True)


def write_hf_scaling(scaling: RopeScaling) -> dict[str, Any]:
    if isinstance(scaling, LongRopeScaling):  # transformers 4's Phi-3 takes these three keys and no other
        factors = {"short_factor": list(scaling.short_factor), "long_factor": list(scaling.long_factor)}
        return {"type": "longrope", **factors}
    kind = scaling.__struct_config__.tag
    section = {"rope_type": kind, "type": kind, **_shared_keys(scaling)}  # some loaders know only the older key
    if isinstance(scaling, YarnScaling):
        if not math.isclose(scaling.attention_factor, yarn_attention_factor(scaling.factor)):
            section["attention_factor"] = scaling.attention_factor
        if not scaling.truncate:
            section["truncate"] = False
    return section


def write_trtllm_scaling(scaling: LinearScaling | Llama3Scaling | YarnScaling) -> dict[str, Any]:
    section = {"type": scaling.__struct_config__.tag, **_shared_keys(scaling)}
    if isinstance(scaling, YarnScaling) and scaling.factor > 1:
        section |= {"mscale": mscale_for(scaling.attention_factor, scaling.factor), "mscale_all_dim": 0.0}
    return section


def _shared_keys(scaling: LinearScaling | Llama3Scaling | YarnScaling) -> dict[str, Any]:
    keys: dict[str, Any] = {"factor": scaling.factor}
    if isinstance(scaling, Llama3Scaling):
        keys |= {"low_freq_factor": scaling.low_freq_factor, "high_freq_factor": scaling.high_freq_factor}
    if isinstance(scaling, YarnScaling):
        keys |= {"beta_fast": scaling.beta_fast, "beta_slow": scaling.beta_slow}
    if not isinstance(scaling, LinearScaling):
        keys["original_max_position_embeddings"] = scaling.original_context
    return keys
