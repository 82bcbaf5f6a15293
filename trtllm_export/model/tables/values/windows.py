"""Windows. Readers leave `windowed`, which says for each layer whether `window` holds there."""

from collections.abc import Iterable
from itertools import cycle, islice
from typing import Any

import msgspec

from trtllm_export.model.differences import repeating_part
from trtllm_export.model.facts import facts_at
from trtllm_export.model.flattening import ByLayer, Facts, by_layer
from trtllm_export.model.spec import ModelSpec, Positive, Size
from trtllm_export.model.tables.values.basics import Inexpressible, Value, first_window, windows_of


def _windowed(flags: Iterable[bool], settings: Facts) -> Facts:
    return {"windowed": list(islice(cycle(flags), settings["layers"]))}


def _layer_types(spec: ModelSpec) -> list[str]:
    return ["sliding_attention" if window else "full_attention" for window in windows_of(spec)]


def _read_layer_types(kinds: Any, settings: Facts) -> Facts:
    if not kinds or not set(msgspec.convert(kinds, list[str])) <= {"sliding_attention", "full_attention"}:
        raise ValueError("Supported: sliding_attention and full_attention.")
    if "sliding_attention" in kinds[: settings["layers"]] and not settings.get("window"):
        raise ValueError("It has windowed layers, but the config sets no window, or switches it off.")
    return _windowed((kind == "sliding_attention" for kind in kinds), settings)


def _window_period(spec: ModelSpec) -> int:
    """Layers n - 1, 2n - 1 and so on have no window."""
    period = [*windows_of(spec), None].index(None) + 1
    if any(bool(window) != bool((layer + 1) % period) for layer, window in enumerate(windows_of(spec))):
        raise Inexpressible("window")
    return period


def _read_window_period(period: Any, settings: Facts) -> Facts:
    period = msgspec.convert(period, Size)
    return {"windowed": [(layer + 1) % period > 0 for layer in range(settings["layers"])]}


def _first_windowed_layer(spec: ModelSpec) -> int:
    return next((layer for layer, window in enumerate(windows_of(spec)) if window), spec.layers)


def _read_first_windowed_layer(first: Any, settings: Facts) -> Facts:
    return {"windowed": [layer >= msgspec.convert(first, int) for layer in range(settings["layers"])]}


def _trtllm_windows(spec: ModelSpec) -> list[int] | None:
    return [window or spec.context for window in repeating_part(windows_of(spec))] if spec.window else None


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


VALUES = {
    "windowed_rope_base": Value(
        _windowed_rope_base, lambda value, _: {"windowed_rope_base": msgspec.convert(value, Positive)}
    ),
    "window_or_context": Value(lambda spec: first_window(spec) or spec.context, lambda value, _: {"window": value}),
    "has_window": Value(lambda spec: bool(spec.window), lambda value, _: {} if value else {"window": None}),
    "window_period": Value(_window_period, _read_window_period),
    "first_windowed_layer": Value(_first_windowed_layer, _read_first_windowed_layer),
    "layer_types": Value(_layer_types, _read_layer_types),
    "trtllm_windows": Value(_trtllm_windows, _read_trtllm_windows),
}
