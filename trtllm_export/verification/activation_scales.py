"""Telling a wrong scale of FP8 activations from the loss that FP8 has anyway."""

import torch
from torch import Tensor

from trtllm_export.runtime.rounding import FP8_MAX, round_to_fp8
from trtllm_export.runtime.tensors import FP8
from trtllm_export.verification.exactness import roundoff
from trtllm_export.verification.metrics import relative_error
from trtllm_export.verification.results import PartError

# Headroom is the largest value that a scale can hold, over the largest that was seen.
FITTING_HEADROOM = (0.5, 64.0)  # what another text explains; whatever is lost then is the format's own loss
MOST_PROJ_HEADROOM = 512.0  # the inside of an MLP has rare outliers, which a short text may not meet


def activation_scale_errors(seen: dict[tuple[str, float], list[Tensor]]) -> list[PartError]:
    """`seen` holds the values that each site and scale was given."""
    peaks: dict[str, float] = {}
    for (site, _), tensors in seen.items():
        peaks[site] = max(peaks.get(site, 0.0), *(values.abs().max().item() for values in tensors))
    errors = []
    for (site, scale), tensors in seen.items():
        headroom = FP8_MAX * scale / peaks[site] if peaks[site] else 1.0
        if FITTING_HEADROOM[0] <= headroom <= FITTING_HEADROOM[1]:
            continue
        part = "KV cache scale" if site == "kv" else f"{site} activation scale"
        customary = site == "kv" and scale == 1  # the floor that ModelOpt puts under a cache's scale
        if headroom > FITTING_HEADROOM[1] and not customary:
            inverted = FITTING_HEADROOM[0] <= headroom / scale**2 <= 4
            if inverted or site != "proj" or headroom > MOST_PROJ_HEADROOM:
                cause = "it looks inverted" if inverted else f"{headroom:,.0f} times the range in use"
                errors.append(PartError(f"{part} ({cause})", headroom - 1, FITTING_HEADROOM[1] - 1))
                continue
        values = torch.cat([values.flatten(0, -2) for values in tensors])
        rounded = round_to_fp8(values, scale)
        overall = ((rounded - values).norm() / values.norm()).item()  # clipping a few huge values is ruinous too
        errors.append(PartError(part, max(relative_error(rounded, values), overall), 2 * roundoff(FP8)))
    return [error for error in errors if error.fails]
