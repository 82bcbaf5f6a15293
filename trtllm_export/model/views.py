"""The operations of a conversion. A view is a matrix made of rectangles of stored tensors; the rest of it is zero.

Each operation only moves rectangles or notes arithmetic, so a view knows its shape and the bytes that it needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from trtllm_export.storage.tensors import StoredTensor


class Arithmetic(NamedTuple):
    """(value + shift) * scale, in float32."""

    shift: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class LowRank:
    """An update of factor * left @ right."""

    left: View
    right: View
    factor: float


@dataclass(frozen=True, eq=False)
class Magnitudes:
    """DoRA: each row of `directions` is scaled to the length that `lengths` gives it."""

    directions: View
    lengths: View


class Update(NamedTuple):
    low_rank: LowRank
    row: int  # where its corner lies in the stored tensor
    column: int
    magnitudes: Magnitudes | None = None
    by_column: bool = False  # whether they are for the stored tensor's columns


class Part(Struct, frozen=True):
    """A rectangle of a stored tensor, and its place in a view."""

    tensor: StoredTensor
    rows: range  # of the stored tensor
    columns: range
    top: int = 0  # in the view
    left: int = 0
    transposed: bool = False
    spacing: tuple[int, int] = (1, 1)  # in the view, from one of its rows to the next, and likewise for columns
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
        for part in self.parts:
            above, step = wanted.start - part.top, part.spacing[0]
            first, stop = max(0, -(-above // step)), max(0, -(-(above + len(wanted)) // step))
            if kept := (part.columns if part.transposed else part.rows)[first:stop]:
                top = first * step - above
                parts.append(
                    replace(part, columns=kept, top=top) if part.transposed else replace(part, rows=kept, top=top)
                )
        return View(len(wanted), self.width, tuple(parts))

    def transpose(self) -> View:
        parts = (
            replace(part, top=part.left, left=part.top, transposed=not part.transposed, spacing=part.spacing[::-1])
            for part in self.parts
        )
        return View(self.width, self.height, tuple(parts))

    def row_shard(self, index: int, count: int) -> View:
        """One of `count` equal slices, after padding to a multiple of `count`."""
        height = -(-self.height // count)
        return self.take_rows(range(index * height, (index + 1) * height))

    def column_shard(self, index: int, count: int) -> View:
        return self if count == 1 else self.transpose().row_shard(index, count).transpose()

    def compute(self, shift: float = 0.0, scale: float = 1.0) -> View:
        """Shifts add up before any scaling, so that adding one and taking it away again leaves the bits alone."""
        if (shift, scale) == Arithmetic():
            return self
        parts = []
        for part in self.parts:
            old = part.arithmetic
            arithmetic = Arithmetic(old.shift + shift, old.scale * scale)
            parts.append(replace(part, arithmetic=arithmetic))
        return self._replace(parts=tuple(parts))

    def add(self, low_rank: LowRank, lengths: View | None = None) -> View:
        """With `lengths`, each row of the sum is then scaled to its length."""
        magnitudes = Magnitudes(self.add(low_rank), lengths) if lengths else None
        flipped = LowRank(low_rank.right.transpose(), low_rank.left.transpose(), low_rank.factor)
        parts = []
        for part in self.parts:
            top, left = (part.left, part.top) if part.transposed else (part.top, part.left)
            corner = part.rows.start - top, part.columns.start - left
            update = Update(flipped if part.transposed else low_rank, *corner, magnitudes, part.transposed)
            parts.append(replace(part, update=update))
        return self._replace(parts=tuple(parts))


def one_below_another(views: Sequence[View]) -> View:
    """Rectangles that continue each other become one."""
    if len(views) == 1:
        return views[0]
    parts: list[Part] = []
    height = 0
    for view in views:
        for part in view.parts:
            if parts and _continues(parts[-1], part, height):
                parts[-1] = replace(parts[-1], rows=range(parts[-1].rows.start, part.rows.stop))
            else:
                parts.append(replace(part, top=part.top + height))
        height += view.height
    return View(height, views[0].width, tuple(parts))


def _continues(above: Part, below: Part, offset: int) -> bool:
    return (
        above.tensor is below.tensor
        and not above.transposed
        and (above.rows.stop, above.top + len(above.rows)) == (below.rows.start, below.top + offset)
        and above.spacing[0] == 1
        and replace(above, rows=below.rows, top=below.top) == below
    )


def fuse(views: Sequence[View], groups: int = 1) -> View:
    """Each view is cut into `groups` slices: all the first slices, then all the second, and so on."""
    return one_below_another([view.row_shard(group, groups) for group in range(groups) for view in views])


def with_one_right(updates: Sequence[LowRank]) -> tuple[list[View], View]:
    """The same products, from a left for each and one right for all. Their ranks add up, unless they have one."""
    if all(update.right is updates[0].right for update in updates):
        return [update.left for update in updates], updates[0].right
    right, lefts, top = one_below_another([update.right for update in updates]), [], 0
    for update in updates:
        lefts.append(update.left.transpose().take_rows(range(-top, right.height - top)).transpose())
        top += update.right.height
    return lefts, right


def alternate(views: Sequence[View]) -> View:
    """The first row of each view, then the second of each, and so on. The views have one height."""
    count = len(views)
    parts = (
        replace(part, top=part.top * count + index, spacing=(part.spacing[0] * count, part.spacing[1]))
        for index, view in enumerate(views)
        for part in view.parts
    )
    return View(count * views[0].height, views[0].width, tuple(parts))


def unfuse(view: View, heights: Sequence[int], groups: int = 1) -> list[View]:
    """The inverse of `fuse`."""
    slices: list[list[View]] = [[] for _ in heights]
    top = 0
    for _ in range(groups):
        for pieces, height in zip(slices, heights, strict=True):
            pieces.append(view.take_rows(range(top, top + height // groups)))
            top += height // groups
    return [one_below_another(pieces) for pieces in slices]
