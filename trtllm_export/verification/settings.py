"""Differences between two models' settings. A hundred tokens cannot show a 4096-token window, but a config can."""

from typing import Any

from msgspec import Struct

from trtllm_export.model.differences import differing_settings, in_words, with_tanh_gelu, without_idle_windows
from trtllm_export.model.facts import title
from trtllm_export.model.spec import ModelSpec
from trtllm_export.verification.results import Difference

# Every other setting of the spec fails when it differs, so a new one cannot be forgotten.
_SHOWN_BY_WEIGHTS = ("vocab", "tied")
# A bias can be zero, and weights can be permuted to suit either pairing of RoPE's channels.
_TOLERATED = ("context", "qkv_bias", "out_bias", "mlp_bias", "head_bias", "rope_interleaved")


def compare_settings(model: ModelSpec, original: ModelSpec, tanh_for_gelu: bool, prefix: str = "") -> list[Difference]:
    """`tanh_for_gelu`: the side with tanh GELU is TensorRT-LLM's, which has no other."""
    if model.layers != original.layers:
        return [Difference(prefix + title("layers"), model.layers, original.layers, fails=True)]
    context = min(model.context, original.context)
    model, original = (without_idle_windows(spec, context) for spec in (model, original))
    failing = differing_settings(*map(with_tanh_gelu, (model, original)) if tanh_for_gelu else (model, original))
    return [
        Difference(
            prefix + title(name),
            _shown(model.facts[name]),
            _shown(original.facts[name]),
            fails=name in failing and name not in _TOLERATED,
        )
        for name in differing_settings(model, original)
        if name not in _SHOWN_BY_WEIGHTS
    ]


def _shown(value: Any) -> Any:
    return in_words(value) if isinstance(value, tuple | Struct) else value


def comparable(model: ModelSpec, original: ModelSpec) -> bool:
    """Whether the two models' layers can be set side by side at all."""
    return all(model.facts[name] == original.facts[name] for name in ("layers", "hidden", "post_norms", "mixer"))
