"""A model's weights in neutral terms, each with the stored tensors that the code which runs it takes it from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from trtllm_export.runtime.deferred import Deferred, spans_within
from trtllm_export.runtime.tensors import LazyTensor, as_matrix, shifted

_PARTS_BY_ROLE = {
    "embedding": "tokens",
    "positions": "positions",
    "attn.norm": "attention input norm",
    "mamba.norm": "Mamba input norm",
    "delta.norm": "linear attention input norm",
    "linear_mixer.norm": "attention input norm",
    "linear_mlp.norm": "MLP input norm",
    "attn.post_norm": "attention output norm",
    "cross.norm": "cross-attention input norm",
    "mlp.norm": "MLP input norm",
    "mlp.post_norm": "MLP output norm",
    "final_norm": "final norm",
    "head": "logits",
}
_PARTS_BY_BLOCK = {"attn": "attention", "cross": "cross-attention", "mlp": "MLP", "moe": "MLP", "shared": "MLP"}
_PARTS_BY_BLOCK |= {"latent": "attention", "mamba": "Mamba", "delta": "linear attention"}
_PARTS_BY_BLOCK |= {"linear_mixer": "attention", "linear_mlp": "MLP"}


def part_of(role: str) -> str:
    """What reports call the part of the model to which a role belongs."""
    return _PARTS_BY_ROLE.get(role) or _PARTS_BY_BLOCK.get(role.partition(".")[0], role)


class WeightKey(NamedTuple):
    """Equal for the same weight in any two forms of a model."""

    role: str  # as in the mapping tables; between folders of one class, transformers' name for the module
    parameter: str = "weight"
    layer: int | None = None
    expert: int | None = None


class Piece(NamedTuple):
    """Rows of a stored tensor, and where they lie in a weight."""

    tensor: LazyTensor
    rows: range
    top: int = 0
    left: int = 0
    transposed_columns: range | None = None  # if set, these columns of all its rows are the weight's rows

    @property
    def weight_rows(self) -> range:
        return range(self.top, self.top + len(self.transposed_columns or self.rows))

    @property
    def weight_columns(self) -> range:
        width = len(self.rows) if self.transposed_columns else as_matrix(self.tensor.shape)[1]
        return range(self.left, self.left + width)


@dataclass
class Weight:
    """A matrix, or a vector as one column. Pieces overlap where ranks hold copies, and padding lies outside it."""

    height: int
    width: int
    part: str
    pieces: list[Piece] = field(default_factory=list)
    site: str | None = None  # of a linear
    is_table: bool = False  # a row for each token or position, of which two models may keep different numbers
    is_norm: bool = False
    offset: float = 0.0  # what the model adds to the stored values
    before_layers: bool = False

    def place(self, parameter: Tensor, rows: range | None = None, top: int = 0, left: int = 0) -> None:
        """Note that the rows of a parameter, or all of them, lie here."""
        assert isinstance(parameter, Deferred)
        rows = range(as_matrix(parameter.shape)[0]) if rows is None else rows
        self.pieces += [Piece(copy, rows, top, left) for copy in parameter.copies]
        for tensor, stored_rows in spans_within(parameter.spans, rows):
            self.pieces.append(Piece(tensor, stored_rows, top, left))
            top += len(stored_rows)

    def place_transposed(self, parameter: Deferred, rows: range, columns: range) -> None:
        left = 0
        for tensor, stored_rows in spans_within(parameter.spans, rows):
            self.pieces.append(Piece(tensor, stored_rows, 0, left, columns))
            left += len(stored_rows)


def whole_weight(parameter: Tensor, part: str) -> Weight:
    weight = Weight(*as_matrix(parameter.shape), part)
    weight.place(parameter)
    return weight


def consecutive(heights: list[int], top: int = 0) -> list[range]:
    """The rows of matrices that lie one below the other."""
    return [shifted(range(height), top + sum(heights[:index])) for index, height in enumerate(heights)]


WeightsByKey = dict[WeightKey, Weight]
