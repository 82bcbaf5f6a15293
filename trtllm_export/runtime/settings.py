"""Differences between two models' settings. A hundred tokens cannot show a 4096-token window, but a config can."""

import math
from typing import Any

from trtllm_export.runtime.results import Difference
from trtllm_export.spec import ModelSpec

Windows = tuple[int | None, ...]
# These fail only through the numbers: a bias can be zero, and weights can be permuted to suit either pairing.
_JUDGED_BY_OUTPUT = ("QKV bias", "attention output bias", "MLP bias", "head bias", "RoPE pairing")
_SHAPE = ("layer count", "hidden size", "norms after attention and the MLP")


def _describe(spec: ModelSpec, windows: Windows, context: int) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "layer count": spec.layers,
        "hidden size": spec.hidden,
        "attention heads": spec.heads,
        "key/value heads": spec.kv_heads,
        "head size": spec.head_size,
        "MLP size": spec.ffn,
        "norm": spec.norm,
        "norm epsilon": spec.norm_eps,
        "QK norm": spec.qk_norm,
        "norms after attention and the MLP": spec.post_norms,
        "activation": spec.activation,
        "gated MLP": spec.gated,
        "QKV bias": spec.qkv_bias,
        "attention output bias": spec.out_bias,
        "MLP bias": spec.mlp_bias,
        "head bias": spec.head_bias,
        "position embedding": spec.positions,
        "sliding window": _pattern(windows, context),
        "embedding scaling": spec.scaled_embedding,
        "attention score divisor": math.sqrt(spec.score_scalar or spec.head_size),
        "attention soft cap": spec.score_cap,
        "logit soft cap": spec.logit_cap,
        "expert count": spec.experts,
        "context length": spec.context,
    }
    if spec.experts:
        settings |= {"experts per token": spec.top_k, "renormalisation of expert weights": spec.renormalised}
    if spec.positions == "relative":
        settings |= {"relative buckets": spec.relative_buckets, "relative distance": spec.relative_distance}
    if spec.positions == "rope":
        settings |= {
            "RoPE base": spec.rope_base,
            "RoPE size": int(spec.head_size * spec.rope_share),
            "RoPE pairing": "neighbours" if spec.rope_interleaved else "halves",
            "RoPE scaling": _scaling(spec),
            "RoPE base of local layers": spec.local_rope_base,
            "RoPE period of global layers": spec.global_every and min(spec.global_every, spec.layers + 1),
        }
    return settings


def _scaling(spec: ModelSpec) -> str | None:
    scaling = spec.rope_scaling
    if scaling is None or scaling.factor == 1:
        return None
    bands = f" (low {scaling.low_freq_factor:g}, high {scaling.high_freq_factor:g}, from {scaling.original_context})"
    return f"{scaling.kind} x{scaling.factor:g}" + bands * (scaling.kind == "llama3")


def _pattern(windows: Windows, context: int) -> int | str | None:
    """A window as long as the context is no window."""
    sizes = [window if window and window < context else None for window in windows]
    period = next(n for n in range(1, len(sizes) + 1) if sizes[n:] == sizes[: len(sizes) - n])
    return sizes[0] if period == 1 else f"[{', '.join(str(size or 'none') for size in sizes[:period])}] by layer"


def compare_settings(
    model: tuple[ModelSpec, Windows], original: tuple[ModelSpec, Windows], tanh_for_gelu: bool, prefix: str = ""
) -> list[Difference]:
    """`tanh_for_gelu`: the side with tanh GELU is TensorRT-LLM's, which has no other."""
    context = min(model[0].context, original[0].context)
    ours, theirs = _describe(*model, context), _describe(*original, context)
    differences = []
    for name in (name for name in ours if name in theirs):
        a, b = ours[name], theirs[name]
        if a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-6)):
            continue
        tolerated = name in (*_JUDGED_BY_OUTPUT, "context length") or (
            tanh_for_gelu and {a, b} == {"gelu", "gelu_tanh"}
        )
        differences.append(Difference(prefix + name, a, b, fails=not tolerated))
    return differences


def comparable(differences: list[Difference]) -> bool:
    """Whether the two models' layers can be set side by side at all."""
    return not any(difference.setting.endswith(_SHAPE) for difference in differences)
