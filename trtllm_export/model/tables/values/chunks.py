"""Llama 4's attention. Layers with RoPE see a chunk and normalise Q and K; the others see all, with a temperature."""

from typing import Any

import msgspec

from trtllm_export.model.flattening import Facts, by_layer, in_layers
from trtllm_export.model.spec import ModelSpec, Size
from trtllm_export.model.tables.values.basics import Inexpressible, Value, typical


def _rope_layers(spec: ModelSpec) -> list[int]:
    return [int(rope is not None) for rope in in_layers(spec.rope, spec.layers)]


def _read_rope_layers(flags: Any, settings: Facts) -> Facts:
    if flags and len(msgspec.convert(flags, list[int])) < settings["layers"]:
        raise ValueError("Expected one for each layer.")
    return {"rope": by_layer("rope" if flag else None for flag in flags[: settings["layers"]])} if flags else {}


def _rope_period(spec: ModelSpec) -> int:
    """Layers n - 1, 2n - 1 and so on have no RoPE."""
    period = [*_rope_layers(spec), 0].index(0) + 1
    if read_rope_period(period, {"layers": spec.layers})["rope"] != spec.rope:
        raise Inexpressible("rope")
    return period


def read_rope_period(period: Any, settings: Facts) -> Facts:
    period = msgspec.convert(period, Size)
    return _read_rope_layers([min((layer + 1) % period, 1) for layer in range(settings["layers"])], settings)


def by_use_of_rope(settings: Facts, with_rope: Any, without: Any) -> Any:
    return by_layer(with_rope if rope else without for rope in in_layers(settings["rope"], settings["layers"]))


def _read_l2_norm(is_used: Any, settings: Facts) -> Facts:
    return {"qk_l2_eps": by_use_of_rope(settings, settings["norm_eps"] if is_used else None, None)}


def _read_chunk(size: Any, settings: Facts) -> Facts:
    return {"chunk_size": size, "chunk": by_use_of_rope(settings, size, None)}


def _chunk_types(spec: ModelSpec) -> list[str]:
    return ["chunked_attention" if chunk else "full_attention" for chunk in in_layers(spec.chunk, spec.layers)]


def _read_chunk_types(kinds: Any, settings: Facts) -> Facts:
    sizes = {"chunked_attention": settings.get("chunk_size"), "full_attention": None}
    if len(kinds) != settings["layers"] or not set(msgspec.convert(kinds, list[str])) <= sizes.keys():
        raise ValueError("Expected chunked_attention or full_attention for each layer.")
    return {"chunk": by_layer(sizes[kind] for kind in kinds)}


def _read_has_temperature(is_used: Any, settings: Facts) -> Facts:
    is_used = is_used and settings.get("temperature")
    names = ("temperature", "temperature_period")
    return {name: by_use_of_rope(settings, None, settings[name] if is_used else None) for name in names}


VALUES = {
    "rope_period": Value(_rope_period, read_rope_period),
    "rope_layers": Value(_rope_layers, _read_rope_layers),
    "has_l2_norm": Value(lambda spec: bool(spec.qk_l2_eps), _read_l2_norm),
    "chunk_size": Value(lambda spec: typical(spec, "chunk"), _read_chunk),
    "chunk_types": Value(_chunk_types, _read_chunk_types),
    "temperature_scale": Value(lambda spec: typical(spec, "temperature") or 0.1, lambda it, _: {"temperature": it}),
    "temperature_floor": Value(
        lambda spec: typical(spec, "temperature_period") or 8192, lambda it, _: {"temperature_period": it}
    ),
    "has_temperature": Value(lambda spec: bool(spec.temperature), _read_has_temperature),
}
