"""The plan of an export: every file and tensor, complete before a weight is read."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from trtllm_export.base.dtypes import DTYPES
from trtllm_export.model.views import View
from trtllm_export.storage.safetensors import lay_out
from trtllm_export.storage.tensors import Shape


class PlannedTensor(NamedTuple):
    shape: Shape
    dtype: str
    content: View | tuple[float, ...]  # the second form is for float32 scales

    @property
    def size(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].size


@dataclass(eq=False)
class WeightFile:
    path: str  # within the export
    tensors: dict[str, PlannedTensor] = field(repr=False)
    rank: int = 0  # what --ranks calls it

    @cached_property
    def layout(self) -> tuple[bytes, dict[str, int]]:
        """The header, and the offset of each tensor."""
        return lay_out((name, tensor.dtype, tensor.shape) for name, tensor in self.tensors.items())

    @cached_property
    def size(self) -> int:
        return len(self.layout[0]) + sum(tensor.size for tensor in self.tensors.values())


@dataclass
class Plan:
    format: str
    dtype: str
    files: list[WeightFile] = field(default_factory=list)
    documents: dict[str, dict[str, Any]] = field(default_factory=dict)  # config.json and the like, by path
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
