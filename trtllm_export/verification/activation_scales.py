"""Telling a wrong scale of activations from the loss that their format has anyway."""

import torch
from torch import Tensor

from trtllm_export.runtime.rounding import Rounding
from trtllm_export.verification.metrics import relative_error
from trtllm_export.verification.results import PartError

# Headroom is the largest value that a scale can hold, over the largest that was seen.
FITTING_HEADROOM = (0.5, 64.0)  # what another text explains; whatever is lost then is the format's own loss
MOST_PROJ_HEADROOM = 512.0  # the inside of an MLP has rare outliers, which a short text may not meet
_STEADY_SITES = ("qkv", "kv", "dense", "fc")
_MOST_LOSS = {8: 0.125, 4: 0.25}  # by the bits of a code


def activation_scale_errors(seen: dict[tuple[str, Rounding], list[Tensor]]) -> list[PartError]:
    """`seen` holds the values that each site and scale was given."""
    peaks: dict[str, float] = {}
    for (site, rounding), tensors in seen.items():
        peaks[site] = max(peaks.get(site, 0.0), *(rounding.as_met(values).abs().max().item() for values in tensors))
    errors = []
    for (site, rounding), tensors in seen.items():
        scale = rounding.scale
        headroom = rounding.scheme.span * scale / peaks[site] if peaks[site] else 1.0
        if FITTING_HEADROOM[0] <= headroom <= FITTING_HEADROOM[1]:
            continue
        part = "KV cache scale" if site == "kv" else f"{site} activation scale"
        customary = site == "kv" and scale == 1  # the floor that ModelOpt puts under a cache's scale
        if headroom > FITTING_HEADROOM[1] and not customary:
            inverted = FITTING_HEADROOM[0] <= headroom / scale**2 <= 4
            if inverted or site in _STEADY_SITES or headroom > MOST_PROJ_HEADROOM:
                cause = "it looks inverted" if inverted else f"{headroom:,.0f} times the range in use"
                errors.append(PartError(f"{part} ({cause})", headroom - 1, FITTING_HEADROOM[1] - 1))
                continue
        values = torch.cat([values.flatten(0, -2) for values in tensors])
        rounded = rounding(values)
        overall = ((rounded - values).norm() / values.norm()).item()  # clipping a few huge values is ruinous too
        errors.append(
            PartError(part, max(relative_error(rounded, values), overall), _MOST_LOSS[rounding.scheme.grid.bits])
        )
    return [error for error in errors if error.fails]
