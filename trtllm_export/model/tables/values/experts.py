"""Experts, and which layers have them."""

from typing import Any

import msgspec

from trtllm_export.model.flattening import Facts, by_layer, in_layers
from trtllm_export.model.spec import Count, ModelSpec, Size
from trtllm_export.model.tables.values.basics import ABSENT, Inexpressible, Value, typical


def _trtllm_moe(spec: ModelSpec) -> dict[str, int]:
    top_k, renormalised = typical(spec, "experts.top_k"), typical(spec, "experts.renormalised")
    return {"num_experts": typical(spec, "experts.experts"), "top_k": top_k, "normalization_mode": int(renormalised)}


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


def _expert_layers(spec: ModelSpec) -> list[int]:
    return [layer for layer, kind in enumerate(in_layers(spec.feed_forward, spec.layers)) if kind == "experts"]


def _read_expert_layers(listed: Any, settings: Facts) -> Facts:
    layers = set(msgspec.convert(listed, list[Count]))
    return {"feed_forward": by_layer("experts" if layer in layers else "mlp" for layer in range(settings["layers"]))}


def _expert_period(spec: ModelSpec) -> int:
    """Layers n - 1, 2n - 1 and so on have experts."""
    return next(iter(_expert_layers(spec)), spec.layers) + 1


def _read_leading_dense_layers(count: Any, settings: Facts) -> Facts:
    return _read_dense_layers(list(range(min(msgspec.convert(count, Count), settings["layers"]))), settings)


def _shared_size(spec: ModelSpec) -> Any:
    """transformers always builds the shared MLP of a class that has one."""
    if not spec.dense and not spec.shared_ffn:
        raise Inexpressible("shared_ffn")
    return ABSENT if spec.dense else typical(spec, "experts.shared_ffn")


def _shared_experts(spec: ModelSpec) -> Any:
    """The shared MLP is as wide as this many experts."""
    return ABSENT if spec.dense else max(_shared_size(spec) // typical(spec, "experts.ffn"), 1)


def _read_shared_experts(count: Any, settings: Facts) -> Facts:
    return {"shared_ffn": msgspec.convert(count, Size) * msgspec.convert(settings["experts.ffn"], Size)}


VALUES = {
    "trtllm_moe": Value(_trtllm_moe, _read_trtllm_moe),
    "expert_period": Value(lambda spec: 1, _read_expert_period),
    "dense_layers": Value(_dense_layers, _read_dense_layers),
    "true_expert_period": Value(_expert_period, _read_expert_period),
    "expert_layers": Value(_expert_layers, _read_expert_layers),
    "leading_dense_layers": Value(lambda spec: _expert_period(spec) - 1, _read_leading_dense_layers),
    "shared_size": Value(_shared_size, lambda size, _: {"shared_ffn": msgspec.convert(size, Size)}),
    "shared_experts": Value(_shared_experts, _read_shared_experts),
}
