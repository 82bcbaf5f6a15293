"""Telling a wrong quantised weight from a lossy one, where no single value need be the nearest to the original's.

A quantiser may clip, may move a value to make up for its neighbours' errors, and may scale a linear's columns if it
scales the rows of what feeds them the other way. What is left once those factors are taken out must be noise: small,
spread over all rows and columns, and not in proportion to the weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from trtllm_export.model.facts import facts_at
from trtllm_export.model.sites import channels_of_rows, feeder_of
from trtllm_export.model.spec import ModelSpec
from trtllm_export.runtime.tensors import as_slice, row_blocks
from trtllm_export.runtime.weights import Piece, WeightKey
from trtllm_export.storage.tensors import overlap
from trtllm_export.verification.pieces import assemble, read_piece
from trtllm_export.verification.results import WeightFault
from trtllm_export.verification.weights import WeightComparison


class Errors(NamedTuple):
    """Each relative to the size of the original's values."""

    scale: float  # the part that one factor for the whole matrix explains
    overall: float
    channels: float  # the further part that a factor for each row, or for each column, explains
    worst: float  # of one row or column


# By the bits of a code. About twice the most that ModelOpt and this package were seen to lose.
_LIMITS = {4: Errors(0.06, 0.4, 0.04, 0.8), 8: Errors(0.01, 0.08, 0.015, 0.2)}
_PROBLEMS = (
    "has a scale that is off by {:.1%}",
    "is {:.0%} away from the original",
    "has rows or columns whose scales are off by {:.0%}",
    "has a row or column that is {:.0%} away from the original's",
)


@dataclass(eq=False)
class LossyComparison(WeightComparison):
    bits: int = 4
    feeder: LossyComparison | None = None  # whose rows' factors divide its columns
    head_size: int = 1
    rows_like: LossyComparison | None = None  # whose factors its rows have: itself, or for a bias its weight
    errors: dict[Piece, Errors] = field(default_factory=dict)
    exceptions: dict[Piece, str] = field(default_factory=dict)  # finer faults, which later checks find

    @cached_property
    def column_factors(self) -> Tensor:
        """NaN where the feeder's row is zero. Any factor fits that, so nothing can be said of the column."""
        factors = torch.ones(self.model.width)
        if self.feeder:
            rows = self.feeder.row_factors
            factors[torch.tensor(channels_of_rows(len(rows), len(factors), self.head_size))] = 1 / rows
        return factors

    @cached_property
    def row_factors(self) -> Tensor:
        """Those that fit best, and NaN for a row that is zero in the original."""
        sums = torch.zeros(2, self.height)
        for piece in self.model.pieces:
            for rows, found, expected in self.blocks(piece):
                sums[:, rows] += torch.stack([(found * expected).sum(1), expected.square().sum(1)])
        factors = sums[0] / sums[1]
        return factors.where(factors.isfinite() & (factors > 0), 1.0).where(sums[1] > 0, torch.nan)[:, None]

    def blocks(self, piece: Piece, with_factors: bool = True) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The model's values and the original's, with the columns scaled as they were when they were rounded."""
        held, columns = overlap(piece.weight_rows, range(self.height)), as_slice(piece.weight_columns)
        pre_scales = piece.tensor.quantized.pre_scales if piece.tensor.quantized else None
        divisors = 1.0 if pre_scales is None else torch.from_numpy(pre_scales)
        factors = self.column_factors if with_factors else torch.ones(self.model.width)
        unknown = factors[columns].isnan()
        for rows in [held] if self.is_transposed else row_blocks(held, self.model.width):
            found = read_piece(piece, rows).float() + self.model.offset
            expected = (assemble(self.original, rows) + self.original.offset) * factors
            found, expected = ((it / divisors).masked_fill_(unknown, 0) for it in (found, expected[:, columns]))
            yield as_slice(rows), found, expected

    def run(self) -> None:
        self.identical = False
        related = (self, self.feeder, self.rows_like)
        if not any(comparison.has_problem() for comparison in related if comparison):
            self.errors = {piece: self._measure(piece) for piece in self.model.pieces}

    def _measure(self, piece: Piece) -> Errors:
        by_row, by_column = [], torch.zeros(3, len(piece.weight_columns))
        for place, found, expected in self.blocks(piece):
            if self.rows_like:
                factors = self.rows_like.row_factors[place]
                # A zero row must stay zero, but its bias may have been given any factor.
                expected = expected * factors.nan_to_num(1.0)
                expected = found.where(factors.isnan() & (expected != 0), expected)
            error = found - expected
            products = torch.stack([expected * expected, error * error, error * expected])
            by_row.append(products.sum(2))
            by_column += products.sum(1)
        size, error, along = by_column.sum(1)
        size = size.clamp_min(torch.finfo().tiny)
        channels = worst = torch.zeros(())
        if self.model.width > 1:
            rows = torch.cat(by_row, 1)
            explained = [(sums[2].square() / sums[0]).nan_to_num() for sums in (rows, by_column)]
            by_chance = error / by_column.shape[1], error / rows.shape[1]
            beyond = max(it.sum() - chance for it, chance in zip(explained, by_chance, strict=True))
            channels = (beyond / size - (along / size).square()).clamp_min(0)
            # A column whose input is quiet may rightly hold much of the others' errors, so only its scale is judged.
            worst = max(_largest_share(rows[1], rows[0]), _largest_share(explained[1], by_column[0]))
        figures = (along / size).square(), error / size, channels, worst
        return Errors(*(float(figure) ** 0.5 for figure in figures))

    @property
    def scale_error(self) -> float:
        largest = max((errors.scale for errors in self.errors.values()), default=0.0)
        return largest if largest > _LIMITS[self.bits].scale else 0.0

    def faults(self, layer: str, accept_finer: bool) -> list[WeightFault]:
        if self.problem:
            return super().faults(layer, accept_finer)
        faults = []
        for piece, errors in self.errors.items():
            if problem := self._excess(errors) or self.exceptions.get(piece):
                name, rank = piece.tensor.name, piece.tensor.rank
                faults.append(WeightFault(layer, self.model.part, name, rank, self.key.expert, problem, errors.overall))
        return faults

    def _excess(self, errors: Errors) -> str | None:
        beyond = [not found <= limit for found, limit in zip(errors, _LIMITS[self.bits], strict=True)]
        if not any(beyond):
            return None
        first = 1 if errors.scale < 0.9 * errors.overall and beyond[1] else beyond.index(True)
        problem = _PROBLEMS[first].format(errors[first]) + ", which is more than quantising loses"
        if self.feeder:
            problem += f", unless {self.feeder.model.pieces[0].tensor.name}, which feeds it, is wrong"
        return problem


def _largest_share(errors: Tensor, sizes: Tensor) -> Tensor:
    """What is small may be lost beside its neighbours, so it is measured against the mean."""
    return (errors / sizes.clamp_min(sizes.mean() + torch.finfo().tiny)).max()


def _bits(comparison: WeightComparison) -> int | None:
    quantized = comparison.model.pieces[0].tensor.quantized
    return quantized.scheme.grid.bits if quantized else None


def as_lossy(comparison: WeightComparison) -> LossyComparison:
    if isinstance(comparison, LossyComparison):
        return comparison
    key, model, original, leeway = comparison.key, comparison.model, comparison.original, comparison.leeway
    return LossyComparison(key, model, original, leeway, problem=comparison.problem, bits=_bits(comparison) or 4)


def allow_for_loss(comparisons: list[WeightComparison], spec: ModelSpec | None) -> list[WeightComparison]:
    """Only FP8 under one scale is still held to its nearest values. With `spec`, the keys are roles."""
    by_key = {it.key: as_lossy(it) if _bits(it) and not it.is_fp8 else it for it in comparisons}
    sites: dict[tuple[object, ...], list[WeightKey]] = {}
    for key, comparison in by_key.items():
        if comparison.model.site and _bits(comparison) == 4:
            sites.setdefault((key.layer, comparison.model.site, key.expert), []).append(key)

    def lossy(key: WeightKey) -> LossyComparison:
        by_key[key] = comparison = as_lossy(by_key[key])
        return comparison

    for keys in sites.values() if spec else ():
        assert spec is not None
        facts = facts_at(spec, keys[0].layer)
        fed = keys[0]._replace(role=feeder_of([key.role for key in keys], facts) or "")
        quantized = by_key[keys[0]].model.pieces[0].tensor.quantized
        has_own = quantized and quantized.pre_scale  # and then no linear is scaled for its sake
        if fed not in by_key or not (by_key[fed].model.is_norm or (_bits(by_key[fed]) == 4 and not has_own)):
            continue
        feeder = lossy(fed)
        for key in by_key.keys() & {fed, fed._replace(parameter="bias")}:
            lossy(key).rows_like = feeder
        for key in keys:
            lossy(key).feeder, lossy(key).head_size = feeder, facts["head_size"] or 1
    return list(by_key.values())
