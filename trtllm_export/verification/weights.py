"""Every element of every weight, on every rank, against the original's."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from trtllm_export.runtime.tensors import FP8, as_slice, row_blocks
from trtllm_export.runtime.weights import Piece, Weight, WeightKey
from trtllm_export.storage.tensors import overlap
from trtllm_export.verification.exactness import (
    Leeway,
    Values,
    best_fit,
    identical,
    is_rounding_of,
    roundoff,
    was_shifted,
)
from trtllm_export.verification.pieces import read_piece, zeros_like
from trtllm_export.verification.results import WeightFault

SCALE_TOLERANCE = 0.01  # rounding is unbiased: it moves the norm of an FP8 matrix by far less
_MOST_THREADS = 8


@dataclass
class _Tally:
    """The elements of one piece that fail a test."""

    count: int = 0
    first: str = ""

    def add(self, failing: Tensor, found: Values, expected: Tensor, top: int, left: int) -> None:
        if (count := int(failing.count_nonzero())) and not self.count:
            row, column = divmod(int(failing.flatten().byte().argmax()), failing.shape[1])
            ours, theirs = (float(value) for value in (found.real()[row, column], expected[row, column]))
            place = f"[{top + row}]" if failing.shape[1] == 1 else f"[{top + row}, {left + column}]"
            self.first = f"{place} is {ours + found.offset:.9g} in place of {theirs + found.offset:.9g}"
        self.count += count


@dataclass
class WeightComparison:
    """One weight of the model beside the original's."""

    key: WeightKey
    model: Weight
    original: Weight
    leeway: Leeway
    identical: bool = True
    looks_finer: bool = False  # most of some row has digits that the original's dtype cannot hold
    problem: str | None = None  # that kept the values from being compared
    wrong: dict[Piece, _Tally] = field(default_factory=dict)
    finer: dict[Piece, _Tally] = field(default_factory=dict)  # right only if the original is a rounding of the model
    padding: dict[Piece, _Tally] = field(default_factory=dict)
    squares: Tensor = field(default_factory=lambda: torch.zeros(3, dtype=torch.float64))  # see _add_squares

    @property
    def height(self) -> int:
        return min(self.model.height, self.original.height)

    @property
    def is_fp8(self) -> bool:
        return any(piece.tensor.scale is not None for piece in self.model.pieces)

    @property
    def is_transposed(self) -> bool:
        return any(piece.transposed_columns for piece in (*self.model.pieces, *self.original.pieces))

    @property
    def wrong_share(self) -> float:
        return sum(tally.count for tally in self.wrong.values()) / (self.height * self.model.width)

    def has_problem(self) -> bool:
        model, original = self.model, self.original
        if model.width != original.width or (model.height != original.height and not model.is_table):
            self.problem = (
                f"has the shape {[model.height, model.width]}, and the original's {[original.height, original.width]}"
            )
        return bool(self.problem)

    def run(self) -> None:
        if self.has_problem():
            return
        model, original = self.model, self.original
        rows = range(self.height)
        for block in [rows] if self.is_transposed else row_blocks(rows, model.width):
            held = [(it, common) for it in original.pieces if (common := overlap(block, it.weight_rows))]
            expected = [(piece, common, read_piece(piece, common)) for piece, common in held]
            for piece in model.pieces:
                if common := overlap(block, piece.weight_rows):
                    self._compare_piece(piece, common, expected)
        for piece in model.pieces:
            if beyond := piece.weight_rows[max(model.height - piece.top, 0) :]:
                found = Values(read_piece(piece, beyond), piece.tensor, 0.0)
                tally = self.padding.setdefault(piece, _Tally())
                tally.add(found.real() != 0, found, torch.zeros(found.stored.shape), beyond.start, piece.left)

    def _compare_piece(self, piece: Piece, rows: range, originals: list[tuple[Piece, range, Tensor]]) -> None:
        stored = read_piece(piece, rows)
        for other, other_rows, other_stored in originals:
            common, columns = overlap(rows, other_rows), overlap(piece.weight_columns, other.weight_columns)
            if common and columns:
                ours = stored[as_slice(common, rows.start), as_slice(columns, piece.left)]
                theirs = other_stored[as_slice(common, other_rows.start), as_slice(columns, other.left)]
                found = Values(ours, piece.tensor, self.model.offset)
                expected = Values(theirs, other.tensor, self.original.offset)
                if not identical(found, expected):
                    self._compare_values(piece, found, expected, common.start, columns.start)

    def _compare_values(self, piece: Piece, found: Values, expected: Values, top: int, left: int) -> None:
        self.identical = False
        right = is_rounding_of(found, expected, self.leeway)
        if bool(right.all()) and not self.is_fp8:
            return
        wanted = expected.real() + (expected.offset - found.offset)
        self._add_squares(found.real(), wanted)
        if bool(right.all()):
            return
        reverse = is_rounding_of(expected, found, self.leeway)
        if found.tensor.computed or (self.model.is_norm and was_shifted(found, expected)):
            # The model's values have not been rounded as they stand, so either side may be the coarser.
            right = best_fit([right, reverse])
        elif (finer := reverse & ~right).any():
            self.looks_finer |= bool(finer.float().mean(1 if finer.shape[1] > 1 else 0).max() > 0.5)
            self.finer.setdefault(piece, _Tally()).add(finer, found, wanted, top, left)
            right |= finer
        self.wrong.setdefault(piece, _Tally()).add(~right, found, wanted, top, left)

    def _add_squares(self, found: Tensor, expected: Tensor) -> None:
        norms = [
            torch.linalg.vector_norm(values, dtype=torch.float64) for values in (found, expected, found - expected)
        ]
        self.squares = self.squares + torch.stack(norms).square()

    def _relative(self, squares: Tensor) -> float:
        ratio = (squares / self.squares[1]).sqrt().item()
        return math.inf if math.isnan(ratio) else ratio

    @property
    def scale_error(self) -> float:
        """How far the norm of FP8 values is from the original's."""
        return abs(self._relative(self.squares[0]) - 1) if self.is_fp8 and self.squares[1] else 0.0

    def faults(self, layer: str, accept_finer: bool) -> list[WeightFault]:
        first = (self.model.pieces[0] if self.model.pieces[0].tensor.name else self.original.pieces[0]).tensor
        error = self._relative(self.squares[2])
        fault = WeightFault(layer, self.model.part, first.name, None, self.key.expert, self.problem or "", error)
        if self.problem:
            return [fault]
        faults = []
        for piece in dict.fromkeys(self.model.pieces):
            tallies = [self.wrong.get(piece), None if accept_finer else self.finer.get(piece)]
            problems = [self._describe(piece, [it for it in tallies if it and it.count])]
            if (padding := self.padding.get(piece)) and padding.count:
                problems.append(f"has padding that is not zero: {padding.first}")
            where = replace(fault, tensor=piece.tensor.name or first.name, rank=piece.tensor.rank)
            faults += [replace(where, problem=problem) for problem in problems if problem]
        if not faults and self.is_fp8 and self.squares[1] and error > roundoff(FP8):
            return [replace(fault, problem=f"has so large a scale that FP8 loses {error:.0%} of it")]
        return faults

    def _describe(self, piece: Piece, tallies: list[_Tally]) -> str | None:
        if not tallies:
            return None
        if not piece.tensor.name:
            return "is not zero in the original, and the model has no such bias"
        count = sum(tally.count for tally in tallies)
        values = f"{count:,} values" if count > 1 else "1 value"
        role = "" if piece.tensor.name.startswith(self.key.role) else self.key.role
        return f"differs from the original in {values}: {role}{tallies[0].first}"


def pair_weights(
    model: dict[WeightKey, Weight], original: dict[WeightKey, Weight], merged: bool
) -> list[WeightComparison]:
    """`merged`: a LoRA adapter has been added to the matrices."""
    dtypes = {piece.tensor.dtype for weights in (model, original) for it in weights.values() for piece in it.pieces}
    narrow = tuple(dtypes & {torch.bfloat16, torch.float16})
    comparisons = []
    for key in {**model, **original}:
        known = model.get(key) or original[key]
        leeway = Leeway(
            merged and not known.is_norm and key.parameter == "weight",
            (*narrow, torch.float32) if known.is_norm else (),
        )
        ours, theirs = (weights.get(key) or zeros_like(known) for weights in (model, original))
        comparisons.append(WeightComparison(key, ours, theirs, leeway))
        if key.parameter != "bias" and (key in model) != (key in original):
            comparisons[-1].problem = f"is only in the {'model' if key in model else 'original'}"
    return comparisons


def run_comparisons(comparisons: Sequence[WeightComparison]) -> Iterator[WeightComparison]:
    """Yields each once it has run, in their order."""
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS))
    try:
        for comparison, _ in zip(comparisons, pool.map(lambda it: it.run(), comparisons), strict=True):
            yield comparison
    finally:
        pool.shutdown(cancel_futures=True)
