"""The plan of an export: every file and tensor, complete before a weight is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from trtllm_export.base.dtypes import DTYPES
from trtllm_export.model.views import Part, View
from trtllm_export.storage.safetensors import lay_out
from trtllm_export.storage.tensors import Shape, StoredTensor, Strip

if TYPE_CHECKING:  # these import NumPy, which `inspect` does without
    from trtllm_export.quant.schemes import Scheme
    from trtllm_export.targets.recipe import Recipe


@dataclass(eq=False)
class EncodedTensor(StoredTensor):
    """The codes of a view, or its blocks' scales. They lie in no file, and are computed as they are read."""

    view: View
    scheme: Scheme
    tensor_scale: View | None
    of_scales: bool
    # Shared by a pair: the scales that were found on the way to the codes, by row, so that the view is read once.
    found: dict[int, Any] = field(repr=False)

    @staticmethod
    def pair(view: View, scheme: Scheme, tensor_scale: View | None) -> tuple[View, View]:
        """The codes, and the scales."""
        name, size, found = view.parts[0].tensor.name, (view.height, view.width), dict[int, Any]()
        forms = (scheme.codes_shape(*size), scheme.codes_dtype), (scheme.scales_shape(*size), scheme.scales_dtype)
        codes, scales = (
            EncodedTensor(name, *form, [], scheme.algorithm, view, scheme, tensor_scale, bool(index), found)
            for index, form in enumerate(forms)
        )
        return View.of(codes), View.of(scales)

    @property
    def rows_each(self) -> int:
        """Of the view, that make one of its own."""
        return self.scheme.block[0] if self.of_scales else self.scheme.packing[0]

    def view_rows(self, rows: range) -> range:
        """Those that must be encoded to have these of its own."""
        each, whole = self.rows_each, self.scheme.rows_together
        return range(rows.start * each // whole * whole, min(-(-rows.stop * each // whole) * whole, self.view.height))

    @cached_property
    def strips(self) -> list[Strip]:
        return []


def stored_parts(part: Part) -> Sequence[Part]:
    """The rectangles that are read to make it."""
    encoded = part.tensor
    return encoded.view.take_rows(encoded.view_rows(part.rows)).parts if isinstance(encoded, EncodedTensor) else [part]


class PlannedTensor(NamedTuple):
    shape: Shape
    dtype: str
    content: View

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
    recipe: Recipe | None = field(default=None, repr=False)  # if quantised. Its store is filled before any writing

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
