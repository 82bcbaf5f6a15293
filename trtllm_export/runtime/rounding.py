"""The rounding that a quantised engine applies, reproduced in ordinary floating point."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trtllm_export.runtime.tensors import FP8, LazyTensor

FP8_MAX = torch.finfo(FP8).max
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(FP8).float()


def round_to_fp8(values: Tensor, scale: Tensor | float) -> Tensor:
    """What is left of values that were stored as `value / scale`, saturating."""
    stored = (values.float() / scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
    return (_widened(stored) * scale).to(values.dtype)


def from_fp8(stored: Tensor, scale: Tensor | float, shared_scale: float | None = None) -> Tensor:
    """The real values of FP8 weights. Matrices that the engine fuses are rounded again to the scale that they share."""
    values = _widened(stored).mul_(scale)
    return values if shared_scale is None or shared_scale == scale else round_to_fp8(values, shared_scale)


def with_fp8_scale(codes: LazyTensor, scale: float, shared_scale: float | None = None) -> LazyTensor:
    return replace(codes, scale=scale, decode=partial(from_fp8, scale=scale, shared_scale=shared_scale))


def _widened(stored: Tensor) -> Tensor:
    # On a CPU, a look-up is several times faster than torch's cast.
    codes = stored.view(torch.uint8).flatten().int()
    return _FP8_VALUES.to(stored.device).index_select(0, codes).view(stored.shape)


def round_to_integers(weight: Tensor, bits: int, scale_dtype: torch.dtype) -> Tensor:
    """Weight-only rounding: one symmetric scale per output channel, and halves away from zero."""
    levels = 1 << (bits - 1)
    scale = weight.abs().amax(-1, keepdim=True).float() / levels
    steps = (weight.abs() / scale.clamp_min(torch.finfo().tiny)).add_(0.5).floor_().copysign_(weight)
    return steps.clamp_(-levels, levels - 1).mul_(scale.to(scale_dtype))
