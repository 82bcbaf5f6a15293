"""The rounding that a quantised engine applies, reproduced in ordinary floating point."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from trtllm_export.quant.grids import E4M3, Grid
from trtllm_export.quant.schemes import SMALLEST_SCALE, Fp8, Fp8Block, Fp8Rows, Nvfp4, Scheme
from trtllm_export.runtime.errors import Unloadable
from trtllm_export.runtime.tensors import LazyTensor
from trtllm_export.sources.quantized import read_scales

_EXPONENT_BITS = 0x7F800000


def power_below(values: Tensor) -> Tensor:
    """The largest power of two that is no more than each float32's magnitude."""
    return (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def nearest_(values: Tensor, grid: Grid) -> Tensor:
    """Rounds float32 values to the grid in place, as `Grid.encode` does."""
    values.clamp_(grid.lowest, grid.highest)
    if grid.highest < grid.smallest_normal:
        return values.round_()
    # Beside a number whose last place is one step of the grid, the sum has no room for anything finer.
    large = power_below(values).clamp_min_(grid.smallest_normal)
    factor = 1.5 * 2 ** (23 - grid.mantissa_bits)
    return values.add_(large, alpha=factor).sub_(large, alpha=factor)


def nearest_scales_(scales: Tensor, scheme: Scheme) -> Tensor:
    """Rounds blocks' scales in place, as `Scheme.encode_scales` does."""
    if isinstance(scheme, Nvfp4):
        return nearest_(scales, E4M3).clamp_min_(float(E4M3.values[1]))
    return scales.clamp_min_(SMALLEST_SCALE)


@dataclass(frozen=True)
class Rounding:
    """What is left of values once a kernel has put them in a scheme's form. Each token has blocks of its own."""

    scheme: Scheme
    scale: float = 1.0
    pre_scales: Tensor | None = field(default=None, compare=False)

    def as_met(self, values: Tensor) -> Tensor:
        return values if self.pre_scales is None else values * self.pre_scales.to(values.device)

    def __call__(self, values: Tensor) -> Tensor:
        scheme, width, scaled = self.scheme, values.shape[-1], self.as_met(values.float()) / self.scale
        if scheme.scales_name:
            blocks = functional.pad(scaled, (0, -width % scheme.block[1])).unflatten(-1, (-1, scheme.block[1]))
            steps = nearest_scales_(blocks.abs().amax(-1, keepdim=True) / scheme.grid.highest, scheme)
            rounded = nearest_(blocks / steps, scheme.grid).mul_(steps).flatten(-2)[..., :width] * self.scale
        else:
            rounded = nearest_(scaled, scheme.grid).mul_(self.scale)
        if self.pre_scales is not None:  # the decoded weight has them too
            rounded /= self.pre_scales.to(values.device)
        return rounded.to(values.dtype)


def _input_scales(weights: Sequence[LazyTensor]) -> set[float]:
    stored = (weight.quantized.input_scale for weight in weights if weight.quantized)
    return {float(read_scales(scale).max()) for scale in stored if scale}


def input_rounding(weights: Sequence[LazyTensor]) -> Rounding | None:
    """Of the matrices that share an input. Loaders take the largest of their scales."""
    if not weights or (quantized := weights[0].quantized) is None:
        return None
    if isinstance(quantized.scheme, Fp8Block | Fp8Rows):
        return Rounding(quantized.scheme)
    if not (scales := _input_scales(weights)):
        return None
    pre_scales = None if quantized.pre_scales is None else torch.from_numpy(quantized.pre_scales)
    return Rounding(quantized.scheme if isinstance(quantized.scheme, Nvfp4) else Fp8(), max(scales), pre_scales)


def require_shared_scales(fused: Sequence[LazyTensor], label: str) -> None:
    """An NVFP4 kernel has one pair of scales for matrices that it fuses, and its loader makes none up."""
    nvfp4 = [it.quantized for it in fused if it.quantized and isinstance(it.quantized.scheme, Nvfp4)]
    tensor_scales = {float(weight.tensor_scales.max()) for weight in nvfp4}
    if len(tensor_scales) > 1 or (nvfp4 and len(_input_scales(fused)) > 1):
        raise Unloadable(
            f"{label}: {fused[0].name} does not share its {'weight' if len(tensor_scales) > 1 else 'input'} scale "
            "with the matrices that it is fused with",
            "NVFP4 needs them to be equal. Quantise the model again.",
        )


def as_fused(weight: LazyTensor, fused: Sequence[LazyTensor]) -> LazyTensor:
    """FP8 matrices that a loader fuses are rounded again, to the largest of their scales."""
    shared = max((other.scale or 0.0 for other in fused), default=0.0)
    return replace(weight, decode=Rounding(Fp8(), shared)) if weight.scale and weight.scale < shared else weight


def round_to_integers(weight: Tensor, bits: int, scale_dtype: torch.dtype) -> Tensor:
    """Weight-only rounding: one symmetric scale per output channel, and halves away from zero."""
    levels = 1 << (bits - 1)
    scale = weight.abs().amax(-1, keepdim=True).float() / levels
    steps = (weight.abs() / scale.clamp_min(torch.finfo().tiny)).add_(0.5).floor_().copysign_(weight)
    return steps.clamp_(-levels, levels - 1).mul_(scale.to(scale_dtype))
