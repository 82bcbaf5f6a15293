"""All that a layer needs to know about where tokens stand: rotations, masks, relative distances and the KV cache."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trtllm_export.spec import ModelSpec


def rope_frequencies(spec: ModelSpec, local: bool) -> Tensor:
    size = int(spec.head_size * spec.rope_share)
    base = spec.local_rope_base if local and spec.local_rope_base else spec.rope_base
    frequencies: Tensor = 1.0 / base ** (torch.arange(0, size, 2).float() / size)
    scaling = None if local else spec.rope_scaling
    if scaling is None:
        return frequencies
    if scaling.kind == "linear":
        return frequencies / scaling.factor
    turns = frequencies * scaling.original_context / (2 * math.pi)
    unscaled = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return torch.lerp(frequencies / scaling.factor, frequencies, unscaled.nan_to_num().clamp(0, 1))


class Rotation:
    """RoPE as `x * cos + partner(x) * sin`, with the tables widened to a whole head."""

    def __init__(self, spec: ModelSpec, frequencies: Tensor, positions: Tensor, dtype: torch.dtype) -> None:
        pairs = len(frequencies)
        self.pairs, self.interleaved = pairs, spec.rope_interleaved
        angles = positions[:, None, :, None].float() * frequencies
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        axis = -1 if spec.rope_interleaved else -2
        self.cos = torch.stack([cos, cos], axis).flatten(-2)
        self.sin = torch.stack([-sin, sin], axis).flatten(-2)

    def __call__(self, heads: Tensor) -> Tensor:
        width = 2 * self.pairs
        whole = width == heads.shape[-1]
        part = heads if whole else heads[..., :width]
        partner = part.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if self.interleaved else part.roll(self.pairs, -1)
        turned = torch.addcmul(part * self.cos, partner, self.sin)
        return turned if whole else torch.cat([turned, heads[..., width:]], -1)


class Cache:
    """Keys and values of one rank of one layer, in buffers that double as they fill."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.length = keys, values, keys.shape[2]

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + keys.shape[2]
        if self.length > self.keys.shape[2]:
            room = (0, 0, 0, 2 * self.length - self.keys.shape[2])
            self.keys, self.values = (torch.nn.functional.pad(held, room) for held in (self.keys, self.values))
        self.keys[:, :, start : self.length] = keys
        self.values[:, :, start : self.length] = values
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


@dataclass
class Step:
    """One pass of some tokens through a stack. Positions are [batch, tokens], with -1 for padding."""

    spec: ModelSpec
    positions: Tensor
    seen: Tensor  # the positions of the cached tokens, then of these
    rotations: dict[bool, Rotation]  # for local layers, and for the others
    memory: Tensor | None = None  # the encoder's output
    memory_mask: Tensor | None = None
    caches: dict[object, Cache] | None = None
    _masks: dict[int | None, Tensor | None] = field(default_factory=dict)

    def _distances(self) -> Tensor:
        return self.positions[:, None, :, None] - self.seen[:, None, None, :]

    def mask(self, window: int | None) -> Tensor | None:
        """Which keys each query sees, or None for all."""
        if window not in self._masks:
            distances = self._distances()
            visible = (self.seen >= 0)[:, None, None, :]
            if self.spec.stack != "encoder":
                within = (distances >= 0) & (distances < (window or math.inf))
                visible = (visible & within) | (distances == 0)  # padding sees itself, so that no row is empty
            self._masks[window] = None if visible.all() else visible
        return self._masks[window]

    def relative_bias(self, table: Tensor) -> Tensor:
        """T5's buckets: one for each small distance, then logarithmically wider ones."""
        distances, count = self._distances(), self.spec.relative_buckets
        if self.spec.stack == "encoder":
            count //= 2
            first, distances = (distances < 0) * count, distances.abs()
        else:
            first, distances = torch.zeros_like(distances), distances.clamp_min(0)
        exact = count // 2
        growth = torch.log(distances.clamp_min(1) / exact) / math.log(self.spec.relative_distance / exact)
        wide = (exact + (growth * (count - exact)).long()).clamp_max(count - 1)
        buckets = first + torch.where(distances < exact, distances, wide)
        return table[:, buckets[:, 0]].transpose(0, 1)
