"""Finding the one wrong block or code in a matrix whose blocks have scales, which no statistic of its noise shows.

A quantiser is free in its choice of scales and codes, but it chooses alike throughout. So where a model shows a rule,
each exception to it is a fault. Two rules are known: every code is the nearest that its block's scale allows, and
INT4's scales are among those that `--method gptq` tries.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from trtllm_export.quant.schemes import INT4_TRIAL_STEP, Int4, Scheme
from trtllm_export.runtime.rounding import nearest_
from trtllm_export.runtime.weights import Piece
from trtllm_export.storage.reading import read_tensor
from trtllm_export.verification.exactness import roundoff, step_at
from trtllm_export.verification.lossy import LossyComparison
from trtllm_export.verification.pieces import assemble

_ROUNDING = roundoff(torch.bfloat16)
# These are shares of a weight's value: how far it may have been moved before it was rounded to its code.
_LEAST_NOISE = 2**-12
_MOST_NOISE = 8 * _ROUNDING  # a quantiser that works in 16 bits rounds several times; GPTQ moves values far more
_NOISE_MARGIN = 3
_SUSPECTS = 2  # matrices that may break a rule. If more do, it is not this quantiser's rule
_SMALLEST_HALF = torch.finfo(torch.float16).smallest_normal
_TRIED_SHARE = 0.98  # of a matrix's blocks, which shows that it did. Chance gives half of that at most


@dataclass
class _Rows:
    """Some rows of one piece, in units of their blocks' scales."""

    top: int
    steps: Tensor  # each value's scale
    codes: Tensor  # the model's values, which lie on the grid
    exact: Tensor  # the original's
    doubt: Tensor  # for each column, the share by which the original's may be off


@dataclass
class _Worst:
    """The largest of the figures that one piece's elements or blocks were given."""

    figure: float = 0.0
    place: tuple[int, int] = (0, 0)
    judged: int = 0
    nonzero: int = 0

    def add(self, figures: Tensor, top: int) -> None:
        """NaN stands for what cannot be judged, such as the scale of a block of zeros."""
        self.judged += int((~figures.isnan()).count_nonzero())
        figures = figures.nan_to_num(0.0).clamp_min_(0)
        self.nonzero += int(figures.count_nonzero())
        if (largest := float(figures.max())) > self.figure:
            row, column = divmod(int(figures.argmax()), figures.shape[1])
            self.figure, self.place = largest, (top + row, column)


def find_exceptions(comparisons: list[LossyComparison], method: str | None, is_export: bool) -> None:
    """Adds to their `exceptions`. `method` is export.json's, and `is_export` says that this original is its source."""
    smoothed = any(it.rows_like is it and it.model.is_norm and _is_scaled(it) for it in comparisons)
    alike: dict[tuple[type[Scheme], bool], list[LossyComparison]] = defaultdict(list)
    for comparison in comparisons:
        # A factor that is fitted to a quantised matrix's rows is too rough for this.
        fitted = comparison.rows_like or (comparison.feeder and not comparison.feeder.model.is_norm)
        if comparison.errors and not (smoothed and fitted) and (scheme := _scheme_of(comparison)):
            alike[type(scheme), _has_factors(comparison)].append(comparison)  # each product is one more rounding
    for (kind, _), matrices in alike.items():
        is_nearest = method != "gptq" and _hold_to_nearest_codes(matrices, smoothed, is_export)
        if kind is Int4 and not is_nearest and not _is_its_own_original(matrices):
            # Another copy of the original may be a rounding of the one that was quantised.
            _hold_to_tried_scales(matrices, smoothed, _ROUNDING if is_export else 2 * _ROUNDING)


def _is_its_own_original(matrices: list[LossyComparison]) -> bool:
    """As when it is compared with itself, or with its conversion back to 16 bits. That shows nothing of the scales."""
    return any(errors.overall < _MOST_NOISE for it in matrices for errors in it.errors.values())


def _is_scaled(norm: LossyComparison) -> bool:
    return bool(norm.errors) and bool(((norm.row_factors - 1).abs() > _column_doubt(norm) + _ROUNDING).any())


def _has_factors(comparison: LossyComparison) -> bool:
    weight, feeder = comparison.model.pieces[0].tensor.quantized, comparison.feeder
    has_own = weight is not None and weight.pre_scales is not None and bool((weight.pre_scales != 1).any())
    return has_own or bool(feeder and feeder.model.is_norm and _is_scaled(feeder))


def _scheme_of(comparison: LossyComparison) -> Scheme | None:
    """If its blocks have scales, and its pieces are plain rows of matrices, which stacked experts' are not."""
    tensors = [piece.tensor for piece in comparison.model.pieces]
    plain = all(it.quantized and len(it.shape) == 2 and it.shape == it.quantized.shape for it in tensors)
    quantized = tensors[0].quantized
    return quantized.scheme if plain and quantized and quantized.scales and not comparison.is_transposed else None


def _column_doubt(norm: LossyComparison) -> Tensor:
    """A factor that went into a norm is known only as well as the norm's dtype holds it, and not at all from a 0."""
    stored, dtype = assemble(norm.model, range(norm.height)), norm.model.pieces[0].tensor.dtype
    return step_at(stored, dtype) / 2 / (stored + norm.model.offset).abs()


def _rows_of(comparison: LossyComparison, piece: Piece, smoothed: bool) -> Iterator[_Rows]:
    weight, norm = piece.tensor.quantized, comparison.feeder if smoothed else None
    assert weight is not None
    stored, (height, width) = read_tensor(weight.scales[0]), weight.scheme.block
    stored = stored if stored.dtype == "uint8" else stored.astype("float32")
    scales = torch.from_numpy(weight.scheme.decode_scales(stored)) * float(weight.tensor_scales[0])
    doubt = _column_doubt(norm).T if norm else torch.zeros(1, weight.shape[1])
    for rows, found, expected in comparison.blocks(piece, with_factors=smoothed):
        top = rows.start - piece.top + piece.rows.start
        steps = scales[torch.arange(top, top + len(found)) // height].repeat_interleave(width, 1)[:, : found.shape[1]]
        yield _Rows(top, steps, found / steps, expected / steps, doubt)


def _survey(
    comparison: LossyComparison, smoothed: bool, measure: Callable[[_Rows, Scheme], Tensor]
) -> dict[Piece, _Worst]:
    scheme, worst = _scheme_of(comparison), defaultdict[Piece, _Worst](_Worst)
    assert scheme is not None
    for piece in dict.fromkeys(comparison.model.pieces):
        for rows in _rows_of(comparison, piece, smoothed):
            worst[piece].add(measure(rows, scheme), rows.top)
    return worst


def _needed_move(rows: _Rows, scheme: Scheme) -> Tensor:
    """By what share each of the original's values must change for the model's code to be its nearest."""
    nearest = nearest_(rows.exact.clone(), scheme.grid)
    return ((rows.codes - rows.exact).abs() - (nearest - rows.exact).abs()) / 2 / rows.exact.abs() - rows.doubt


def _hold_to_nearest_codes(matrices: list[LossyComparison], smoothed: bool, is_known: bool) -> bool:
    """Returns whether that is the rule. The other matrices show how precisely the quantiser kept it."""
    surveys, moves = [], []
    for comparison in matrices:
        surveys.append(_survey(comparison, smoothed, _needed_move))
        moves.append(max(worst.figure for worst in surveys[-1].values()))
        if not is_known and sum(move > _MOST_NOISE for move in moves) > _SUSPECTS:
            return False
    if not is_known and len(moves) <= 2 * _SUSPECTS:
        return False
    noise = 0.0 if is_known else sorted(moves)[-1 - _SUSPECTS]
    for comparison, survey in zip(matrices, surveys, strict=True):
        for piece, worst in survey.items():
            if worst.figure > max(_NOISE_MARGIN * noise, _LEAST_NOISE):
                comparison.exceptions[piece] = (
                    f"has a wrong value or block scale at {list(worst.place)}: its quantiser takes the nearest "
                    "value that a block's scale allows, and this is another"
                )
    return True


def _hold_to_tried_scales(matrices: list[LossyComparison], smoothed: bool, noise: float) -> None:
    def distance(rows: _Rows, scheme: Scheme) -> Tensor:
        """From each block's scale to the nearest that could have been tried, beyond what rounding explains."""
        grid = scheme.grid
        shares = torch.maximum(rows.exact / grid.highest, rows.exact / grid.lowest)  # of the scale, to hold each value
        doubt = rows.doubt + noise + _LEAST_NOISE
        least, most = ((shares * it).unflatten(1, (-1, scheme.block[1])).amax(-1) for it in (1 - doubt, 1 + doubt))
        # The scale is between 1 / most and 1 / least of the one that just holds the block. Is a trial between those?
        largest_trial = (1 / least / INT4_TRIAL_STEP).floor().mul_(INT4_TRIAL_STEP).clamp_max_(1)
        # float16 holds a scale only roughly where it is tiny, and such a block is lost beside the others anyway.
        return torch.where(rows.steps[:, :: scheme.block[1]] > _SMALLEST_HALF, 1 / most - largest_trial, torch.nan)

    for comparison in matrices:
        survey = _survey(comparison, smoothed, distance)
        if sum(it.nonzero for it in survey.values()) > (1 - _TRIED_SHARE) * sum(it.judged for it in survey.values()):
            continue
        for piece, worst in survey.items():
            if worst.nonzero:
                comparison.exceptions[piece] = (
                    f"has a wrong scale for the block {list(worst.place)}: it is none of those that --method gptq "
                    "tries, as the others are"
                )
