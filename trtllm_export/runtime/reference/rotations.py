"""RoPE's frequencies under each kind of scaling, and the rotation that they give."""

import math

import torch
from torch import Tensor

from trtllm_export.model.spec import LinearScaling, Llama3Scaling, LongRopeScaling, Rope, YarnScaling


def rope_frequencies(rope: Rope, head_size: int, prompt_length: int) -> Tensor:
    """An engine chooses LongRoPE's factors by the prompt, and keeps them while it generates."""
    size = int(head_size * rope.share)
    frequencies: Tensor = 1.0 / rope.base ** (torch.arange(0, size, 2).float() / size)
    match scaling := rope.scaling:
        case None:
            return frequencies
        case LinearScaling():
            return frequencies / scaling.factor
        case LongRopeScaling():
            is_long = prompt_length > scaling.original_context
            return frequencies / torch.tensor(scaling.long_factor if is_long else scaling.short_factor)
        case Llama3Scaling():
            turns = frequencies * scaling.original_context / (2 * math.pi)
            unscaled = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        case YarnScaling():
            first, last = _yarn_ramp(scaling, rope.base, size)
            unscaled = (last - torch.arange(len(frequencies))) / (last - first)
    return torch.lerp(frequencies / scaling.factor, frequencies, unscaled.nan_to_num().clamp(0, 1))


def _yarn_ramp(scaling: YarnScaling, base: float, size: int) -> tuple[float, float]:
    """The pairs of channels that turn `beta_fast` and `beta_slow` times in the original context."""
    fast, slow = (
        size / 2 * math.log(scaling.original_context / (2 * math.pi * turns), base)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
    return first, last if last != first else first + 0.001


class Rotation:
    """RoPE as `x * cos + partner(x) * sin`, with the tables widened to a whole head."""

    def __init__(self, rope: Rope, frequencies: Tensor, positions: Tensor, dtype: torch.dtype) -> None:
        self.pairs, self.interleaved = len(frequencies), rope.interleaved
        angles = positions[:, None, :, None].float() * frequencies
        magnitude = getattr(rope.scaling, "attention_factor", 1.0)
        cos, sin = (angles.cos() * magnitude).to(dtype), (angles.sin() * magnitude).to(dtype)
        axis = -1 if rope.interleaved else -2
        self.cos = torch.stack([cos, cos], axis).flatten(-2)
        self.sin = torch.stack([-sin, sin], axis).flatten(-2)

    def __call__(self, heads: Tensor) -> Tensor:
        width = 2 * self.pairs
        whole = width == heads.shape[-1]
        part = heads if whole else heads[..., :width]
        partner = part.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if self.interleaved else part.roll(self.pairs, -1)
        turned = torch.addcmul(part * self.cos, partner, self.sin)
        return turned if whole else torch.cat([turned, heads[..., width:]], -1)
