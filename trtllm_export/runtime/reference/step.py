"""All that a layer needs to know about where tokens stand: rotations, masks, relative distances and the KV cache."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trtllm_export.model.spec import ModelSpec, Rope
from trtllm_export.runtime.reference.rotations import Rotation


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
    rotations: dict[Rope, Rotation]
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
