"""Whether stored values are the original's, rightly rounded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trtllm_export.base.dtypes import FP8_MAX, FP8_SLACK
from trtllm_export.runtime.rounding import power_below
from trtllm_export.runtime.tensors import FP8, LazyTensor

_FLOAT32_EPS = torch.finfo(torch.float32).eps
_MERGE_NOISE = 16 * _FLOAT32_EPS  # of a row's largest value: what summing an adapter's product in another order moves
_FP8_NOISE = 2**-7  # relative: quantisers may round a weight to 16 bits, and then its quotient by the scale


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of rounding to `dtype`."""
    return torch.finfo(dtype).eps / 2


@dataclass(frozen=True)
class Values:
    """A block of a weight, as one model stores it."""

    stored: Tensor
    tensor: LazyTensor
    offset: float  # that the model adds to it

    def real(self) -> Tensor:
        """In float32 or finer, but without the offset."""
        return self.stored.to(torch.promote_types(self.stored.dtype, torch.float32))


@dataclass(frozen=True)
class Leeway:
    """What is known to have happened to a weight on its way between the two models."""

    merged: bool = False  # with a LoRA adapter, so it is a sum that two tools need not round alike
    norm_dtypes: tuple[torch.dtype, ...] = ()  # of a norm: those in which 1 + w may have been stored


def identical(found: Values, expected: Values) -> bool:
    """Bit for bit. NumPy compares several times faster than torch does."""
    kinds = [(side.stored.dtype, side.tensor.scale, side.offset) for side in (found, expected)]
    bits = getattr(torch, f"int{8 * found.stored.element_size()}")
    return kinds[0] == kinds[1] and np.array_equal(found.stored.view(bits).numpy(), expected.stored.view(bits).numpy())


def is_rounding_of(rounded: Values, exact: Values, leeway: Leeway) -> Tensor:
    """For each element, whether storing the `exact` value as the other is stored gives the `rounded` one."""
    if rounded.tensor.scale is not None or exact.tensor.scale is not None:
        return _within_fp8_step(rounded, exact)
    dtype, wanted = rounded.stored.dtype, exact.real()
    if leeway.merged:
        noise = _MERGE_NOISE * wanted.abs().amax(-1, keepdim=True)
        return (rounded.real() - wanted.to(dtype)).abs() <= step_at(wanted, dtype) + noise
    if leeway.norm_dtypes and was_shifted(rounded, exact):
        return best_fit(_shifted_routes(rounded, exact, leeway.norm_dtypes))
    return rounded.stored == wanted.to(dtype)


def best_fit(explanations: Iterable[Tensor]) -> Tensor:
    """All of a tensor took one route, so no element is excused by a route that the others did not take."""
    return max(explanations, key=lambda fits: int(fits.count_nonzero()))


def _shifted_routes(rounded: Values, exact: Values, dtypes: tuple[torch.dtype, ...]) -> Iterator[Tensor]:
    """Which elements of a norm fit if it was stored directly, and which if 1 + w was first stored in each dtype."""
    dtype, factor = rounded.stored.dtype, exact.real() + exact.offset
    yield rounded.stored == (exact.real() + (exact.offset - rounded.offset)).to(dtype)
    # Where our reader has added the 1 or taken it away, even float32 has lost a digit.
    noise = _FLOAT32_EPS * factor.abs().clamp_min(1) if rounded.tensor.computed or exact.tensor.computed else 0.0
    for between in dtypes:
        low, high = ((it.to(between).float() - rounded.offset).to(dtype) for it in (factor - noise, factor + noise))
        if between == torch.float32:
            yield (low <= rounded.stored) & (rounded.stored <= high)
        else:  # the two differ only at a tie, and the value between them is one that was not rounded
            yield (rounded.stored == low) | (rounded.stored == high)


def was_shifted(*sides: Values) -> bool:
    """Whether a norm is stored without its 1 on either side, or in a source behind one."""
    return any(side.offset or side.tensor.computed for side in sides)


def step_at(values: Tensor, dtype: torch.dtype) -> Tensor:
    """One unit in the last place."""
    power = power_below(values.float())
    return power.clamp_min_(torch.finfo(dtype).smallest_normal).mul_(torch.finfo(dtype).eps)


def _within_fp8_step(a: Values, b: Values) -> Tensor:
    """Each FP8 side is held to half a step of its own scale."""
    values = a.real(), b.real()
    allowed = torch.maximum(values[0].abs(), values[1].abs()).mul_(_FP8_NOISE)
    for side, own, other in ((a, *values), (b, *values[::-1])):
        if (scale := side.tensor.scale) is not None:
            allowed += step_at(other / scale, FP8).mul_(scale / 2)
            saturated = own.abs() >= FP8_MAX * scale * (1 - _FLOAT32_EPS)
            allowed[saturated] = FP8_MAX * (FP8_SLACK - 1) * scale * (1 + _FP8_NOISE)
    return (values[0] - values[1]).abs() <= allowed
