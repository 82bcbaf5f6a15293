"""Choosing a matrix's codes so that its outputs change least, given the second moments of its inputs.

Error compensation is Frantar et al.'s GPTQ, in the form of Chee et al.'s LDLQ, which needs no inverse.
"""

import itertools
import platform
from functools import cache

import torch
from torch import Tensor

from trtllm_export.quant.grids import Grid
from trtllm_export.quant.schemes import INT4_TRIAL_STEP, Nvfp4, Scheme
from trtllm_export.runtime.rounding import nearest_, nearest_scales_

_COLUMNS = 128  # whose errors are passed on to the rest in one product
_PANEL = 256  # columns of the Cholesky factor at once
_MOMENTS_PANEL = 512
_NOISE_TOKENS = 1024
_CACHED_VALUES = 1 << 17
# A block's scale is tried at these multiples of the one that just holds its largest value. Below 1 that value is
# clipped. Above 1, FP4's finer steps near zero take the place of its coarse one between 4 and 6.
_FP4_TRIALS = [2 ** (step / 8) for step in range(-1, 7)]
_INTEGER_TRIALS = [1 - step * INT4_TRIAL_STEP for step in range(7)]


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T"""
    return _onednn_product(a, b) if a.is_cpu and a.numel() and _has_onednn_product() else a @ b.T


def _onednn_product(a: Tensor, b: Tensor) -> Tensor:
    """Up to twice as quick as any public call: `@` is slow on AMD, and `to_mkldnn` copies `b` and the result."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return result


@cache
def _has_onednn_product() -> bool:
    """That call is private to torch, so it is tried first, on each layout that it will get. Arm has other kernels."""
    if platform.machine() != "x86_64":
        return False
    values = torch.randint(-9, 9, (96, 96), generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    a, b = values[:40, 8:], values[40:, 8:]  # small whole numbers, so that every sum is exact
    pairs = itertools.product(*([it, it.contiguous(), it.T.contiguous().T] for it in (a, b)))
    try:
        return all(torch.equal(_onednn_product(*pair), a @ b.T) for pair in pairs)
    except (AttributeError, RuntimeError, TypeError):
        return False


def add_moments_(moments: Tensor, channels: Tensor) -> Tensor:
    """Adds channels @ channels.T, of which only one triangle need be computed."""
    for start in range(0, len(channels), _MOMENTS_PANEL):
        stop = start + _MOMENTS_PANEL
        panel = product(channels[start:], channels[start:stop])
        moments[start:, start:stop] += panel
        moments[start:stop, stop:] += panel[_MOMENTS_PANEL:].T.contiguous()
    return moments


def temper_(moments: Tensor, tokens: int) -> Tensor:
    """As if the text had further tokens of even noise. A channel that it left quiet need not be so in another text."""
    energy = moments.diagonal()
    energy += energy.median() * _NOISE_TOKENS / tokens + energy.mean() * 1e-4
    return moments


def balancing_factors(energy: Tensor, weight_energy: Tensor) -> Tensor:
    """By which to multiply each column of the weights, and to divide each channel of the input.

    Rounding noise is even within a block, so the outputs' noise goes as the sum of one energy times the sum of the
    other. That product is least with both powers at 1/4, so AWQ's search is not needed. They are a little
    lower here, since a block's noise follows its largest value and not its mean.
    """
    inputs, weights = (it.clamp_min(it.mean() * 1e-4 + 1e-30).log() for it in (energy, weight_energy))
    logs = inputs * 0.17 - weights * 0.2
    return (logs - logs.mean()).exp()


def search_scales(weight: Tensor, energy: Tensor, scheme: Scheme, tensor_scale: float, dtype: torch.dtype) -> Tensor:
    """For each block, the scale with the least error, where each column counts by its input's `energy`."""
    grid, energy, is_fp4 = scheme.grid, energy.view(-1, scheme.block[1]), isinstance(scheme, Nvfp4)
    found = []
    for rows in weight.split(max(1, _CACHED_VALUES // weight.shape[1]) if weight.is_cpu else 4096):
        blocks = rows.unflatten(1, energy.shape) / tensor_scale
        holding = torch.maximum(blocks.amax(-1) / grid.highest, blocks.amin(-1) / grid.lowest)
        trials = holding * holding.new_tensor(_FP4_TRIALS if is_fp4 else _INTEGER_TRIALS)[:, None, None]
        trials = trials if is_fp4 else trials.to(dtype).float()  # loaders have INT4's in 16 bits
        trials = nearest_scales_(trials, scheme)
        errors = torch.empty_like(trials)
        for scales, error in zip(trials, errors, strict=True):
            exact = blocks / scales[..., None]
            torch.sum(nearest_(exact.clone(), grid).sub_(exact).square_().mul_(energy), -1, out=error)
        found.append(trials.gather(0, errors.mul_(trials.square()).min(0, keepdim=True).indices)[0])
    return torch.cat(found)


def cholesky_(matrix: Tensor) -> Tensor:
    """The lower factor, in place; the upper triangle is left as rubbish. Nearly all the work is in quick products."""
    for start in range(0, len(matrix), _PANEL):
        panel = matrix[start:, start : start + _PANEL]
        if start:
            panel -= product(matrix[start:, :start], matrix[start : start + _PANEL, :start].contiguous())
        panel[:_PANEL] = corner = torch.linalg.cholesky(panel[:_PANEL])
        panel[_PANEL:] = torch.linalg.solve_triangular(corner.T, panel[_PANEL:], upper=True, left=False)
    return matrix


class Compensation:
    """How each column of a matrix makes up for the errors of those that were rounded before it."""

    def __init__(self, moments: Tensor, tokens: int) -> None:
        """Overwrites `moments`."""
        energy = moments.diagonal()
        self.order = energy.argsort(stable=True)  # rounded from the last to the first, so the weightiest go first
        # Few tokens show correlations that other text lacks, so the diagonal is trusted more.
        damping = 0.01 + len(moments) / tokens / 2
        energy.mul_(1 + damping)
        torch.index_select(moments[self.order], 1, self.order, out=moments)
        factor = cholesky_(moments)
        self.shares = factor.div_(factor.diagonal().clone()).T  # [column, one rounded before it]

    @torch.inference_mode()  # which makes each small operation cheaper
    def round(self, weight: Tensor, steps: Tensor, grid: Grid) -> Tensor:
        """The values on the grid. `steps` has each block's whole scale, as [rows, blocks]."""
        errors, steps = weight.T.contiguous()[self.order], steps.T.contiguous()  # weights, until they are rounded
        on_grid, order = torch.empty_like(errors), self.order.tolist()
        width = len(errors) // len(steps)
        for stop in range(len(errors), 0, -_COLUMNS):
            start = max(0, stop - _COLUMNS)
            targets = product(self.shares[start:stop, stop:], errors[stop:].T).add_(errors[start:stop])
            block, shares = errors[start:stop], self.shares[start:stop, start:stop].contiguous()
            for at, column in reversed(list(enumerate(order[start:stop]))):
                target, step = targets[at].addmv_(block[at + 1 :].T, shares[at, at + 1 :]), steps[column // width]
                rounded = nearest_(torch.div(target, step, out=on_grid[column]), grid)
                block[at].addcmul_(rounded, step, value=-1)
        return on_grid.T
