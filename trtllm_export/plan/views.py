"""The operations of a conversion. A view is a matrix made of rectangles of stored tensors; the rest of it is zero.

Each operation only moves rectangles or notes arithmetic, so a view knows its shape and the bytes that it needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trtllm_export.storage.tensors import StoredTensor, overlap


class Arithmetic(NamedTuple):
    """(value + shift) * scale / divisor, in float32."""

    shift: float = 0.0
    scale: float = 1.0
    divisor: float = 1.0


@dataclass(frozen=True, eq=False)
class LowRank:
    """An update of factor * left @ right."""

    left: View
    right: View
    factor: float


class Update(NamedTuple):
    low_rank: LowRank
    row: int  # where its corner lies in the stored tensor
    column: int


class Part(NamedTuple):
    tensor: StoredTensor
    rows: range  # of the stored tensor
    columns: range
    top: int = 0  # in the view
    left: int = 0
    transposed: bool = False
    arithmetic: Arithmetic = Arithmetic()
    update: Update | None = None  # added before the arithmetic


class View(NamedTuple):
    height: int
    width: int
    parts: tuple[Part, ...]

    @staticmethod
    def of(tensor: StoredTensor) -> View:
        height, width = tensor.matrix_shape
        return View(height, width, (Part(tensor, range(height), range(width)),))

    def take_rows(self, wanted: range) -> View:
        """Rows past the end are zeros, so this both trims and pads."""
        if wanted == range(self.height):
            return self
        parts = []
        for tensor, rows, columns, top, left, transposed, *rest in self.parts:
            along = columns if transposed else rows
            if kept := overlap(wanted, range(top, top + len(along))):
                along = along[kept.start - top : kept.stop - top]
                rows, columns = (rows, along) if transposed else (along, columns)
                parts.append(Part._make((tensor, rows, columns, kept.start - wanted.start, left, transposed, *rest)))
        return View(len(wanted), self.width, tuple(parts))

    def transpose(self) -> View:
        parts = (Part._make((*part[:3], part.left, part.top, not part.transposed, *part[6:])) for part in self.parts)
        return View(self.width, self.height, tuple(parts))

    def row_shard(self, index: int, count: int) -> View:
        """One of `count` equal slices, after padding to a multiple of `count`."""
        height = -(-self.height // count)
        return self.take_rows(range(index * height, (index + 1) * height))

    def column_shard(self, index: int, count: int) -> View:
        return self if count == 1 else self.transpose().row_shard(index, count).transpose()

    def compute(self, shift: float = 0.0, scale: float = 1.0, divisor: float = 1.0) -> View:
        """Shifts add up before any scaling, so that adding one and taking it away again leaves the bits alone."""
        if (shift, scale, divisor) == Arithmetic():
            return self
        parts = []
        for part in self.parts:
            old = part.arithmetic
            parts.append(
                part._replace(arithmetic=Arithmetic(old.shift + shift, old.scale * scale, old.divisor * divisor))
            )
        return self._replace(parts=tuple(parts))

    def add(self, low_rank: LowRank) -> View:
        flipped = LowRank(low_rank.right.transpose(), low_rank.left.transpose(), low_rank.factor)
        parts = []
        for part in self.parts:
            top, left = (part.left, part.top) if part.transposed else (part.top, part.left)
            update = Update(flipped if part.transposed else low_rank, part.rows.start - top, part.columns.start - left)
            parts.append(part._replace(update=update))
        return self._replace(parts=tuple(parts))


def stack(views: Sequence[View]) -> View:
    """One below the other. Rectangles that continue each other become one."""
    if len(views) == 1:
        return views[0]
    parts: list[Part] = []
    height = 0
    for view in views:
        for part in view.parts:
            if parts and _continues(parts[-1], part, height):
                parts[-1] = parts[-1]._replace(rows=range(parts[-1].rows.start, part.rows.stop))
            else:
                parts.append(Part._make((*part[:3], part.top + height, *part[4:])))
        height += view.height
    return View(height, views[0].width, tuple(parts))


def _continues(above: Part, below: Part, offset: int) -> bool:
    return (
        above.tensor is below.tensor
        and not above.transposed
        and (above.rows.stop, above.top + len(above.rows)) == (below.rows.start, below.top + offset)
        and (above.columns, above[4:]) == (below.columns, below[4:])
    )


def fuse(views: Sequence[View], groups: int = 1) -> View:
    """Each view is cut into `groups` slices: all the first slices, then all the second, and so on."""
    return stack([view.row_shard(group, groups) for group in range(groups) for view in views])


def unfuse(view: View, heights: Sequence[int], groups: int = 1) -> list[View]:
    """The inverse of `fuse`."""
    slices: list[list[View]] = [[] for _ in heights]
    top = 0
    for _ in range(groups):
        for pieces, height in zip(slices, heights, strict=True):
            pieces.append(view.take_rows(range(top, top + height // groups)))
            top += height // groups
    return [stack(pieces) for pieces in slices]
