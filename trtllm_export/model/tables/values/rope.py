"""Positions, and the scaling of RoPE."""

import math
from typing import Any

import msgspec

from trtllm_export.model import rope_scaling
from trtllm_export.model.flattening import ByLayer, Facts
from trtllm_export.model.spec import LongRopeScaling, ModelSpec, Size, YarnScaling
from trtllm_export.model.tables.values.basics import Inexpressible, Value, typical


def _hf_scaling(spec: ModelSpec, longrope: bool) -> dict[str, Any] | None:
    scaling = typical(spec, "rope_scaling")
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
    scaling = typical(spec, "rope_scaling")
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


def _stated_scaling(spec: ModelSpec) -> dict[str, Any]:
    """For a class whose default is not plain RoPE."""
    return _hf_scaling(spec, longrope=False) or {"rope_type": "default"}


def _latent_scaling(spec: ModelSpec) -> dict[str, Any] | None:
    """DeepSeek's YaRN has two scales. The second one also multiplies the scores."""
    section, scaling = _hf_scaling(spec, longrope=False), typical(spec, "rope_scaling")
    if not section or not isinstance(scaling, YarnScaling) or scaling.factor <= 1:
        return section
    head_size = typical(spec, "nope_size") + typical(spec, "rotated_size")
    on_scores = (head_size / (typical(spec, "score_scalar") or head_size)) ** 0.25
    mscale, all_dim = (
        rope_scaling.mscale_for(magnitude, scaling.factor)
        for magnitude in (on_scores * scaling.attention_factor, on_scores)
    )
    if math.isclose(rope_scaling.yarn_attention_factor(scaling.factor, mscale, all_dim), scaling.attention_factor):
        section.pop("attention_factor", None)
    return section | {"mscale": mscale, "mscale_all_dim": all_dim}


def _read_latent_scaling(section: Any, settings: Facts) -> Facts:
    found = _read_hf_scaling(section, settings)
    keys = msgspec.convert(section, rope_scaling.ScalingKeys)
    if rope_scaling.kind_of(section) == "default" or not keys.mscale_all_dim:
        return found
    head_size = settings["nope_size"] + settings["rotated_size"]
    return found | {
        "score_scalar": rope_scaling.latent_score_scalar(head_size, keys.required("factor"), keys.mscale_all_dim)
    }


VALUES = {
    "trtllm_positions": Value(_trtllm_positions, _read_trtllm_positions),
    "is_learned": Value(lambda spec: spec.positions == "learned"),
    "is_relative": Value(lambda spec: spec.positions == "relative"),
    "original_context": Value(
        lambda spec: getattr(spec.rope_scaling, "original_context", spec.context),
        lambda value, _: {"original_context": msgspec.convert(value, Size)},
    ),
    "hf_rope_scaling": Value(lambda spec: _hf_scaling(spec, longrope=False), _read_hf_scaling),
    "stated_rope_scaling": Value(_stated_scaling, _read_hf_scaling),
    "latent_rope_scaling": Value(_latent_scaling, _read_latent_scaling),
    "phi3_rope_scaling": Value(lambda spec: _hf_scaling(spec, longrope=True), _read_phi3_scaling),
    "trtllm_rope_scaling": Value(_trtllm_scaling, _read_trtllm_scaling),
    "short_factors": Value(lambda spec: _longrope_factors(spec, "short_factor"), lambda it, _: {"short_factor": it}),
    "long_factors": Value(lambda spec: _longrope_factors(spec, "long_factor"), _read_long_factors),
}
