"""Reading a weight out of the pieces in which a model holds it, and lending one model another's values."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trtllm_export.runtime.tensors import LazyTensor, as_slice, shifted
from trtllm_export.runtime.weights import Piece, Weight
from trtllm_export.storage.tensors import overlap


def read_piece(piece: Piece, rows: range, decoded: bool = False) -> Tensor:
    """Some of the weight's rows, which the piece must hold."""
    read = piece.tensor.own_values if decoded else piece.tensor.read
    if piece.transposed_columns:
        return read(piece.rows)[:, as_slice(piece.transposed_columns[as_slice(rows, piece.top)])].T
    return read(shifted(rows, piece.rows.start - piece.top))


def assemble(weight: Weight, rows: range) -> Tensor:
    """The values that the model computes with, before its offset."""
    values = torch.empty(len(rows), weight.width)
    for piece in weight.pieces:
        if held := overlap(rows, piece.weight_rows):
            place = values[as_slice(held, rows.start), as_slice(piece.weight_columns)]
            place.copy_(read_piece(piece, held, decoded=True)[:, : place.shape[1]])
    return values


def _of_one_tensor(like: Weight, tensor: LazyTensor) -> Weight:
    return replace(like, pieces=[Piece(tensor, tensor.rows)])


def zeros_like(weight: Weight) -> Weight:
    """What a bias is in a model that has none."""
    shape = weight.height, weight.width
    zeros = LazyTensor("", shape, torch.float32, lambda rows: torch.zeros(len(rows), weight.width))
    return _of_one_tensor(weight, zeros)


def reordered(weight: Weight, order: Tensor) -> Weight:
    """With the rows in another order."""
    first = weight.pieces[0].tensor
    dtype = torch.float32 if first.decode else first.dtype

    def read(rows: range) -> Tensor:
        wanted = order[as_slice(rows)]
        around = range(int(wanted.min()), int(wanted.max()) + 1)
        return assemble(weight, around)[wanted - around.start].to(dtype)

    shape = weight.height, weight.width
    return _of_one_tensor(weight, LazyTensor(first.name, shape, dtype, read, computed=first.computed))


class Loan:
    """The original's values, in the model's layout, for the model to compute with in place of its own."""

    def __init__(self, pairs: Iterable[tuple[Weight, Weight]]) -> None:
        self._by_tensor: dict[LazyTensor, list[tuple[Piece, Weight, float]]] = defaultdict(list)
        for weight, original in pairs:
            for piece in weight.pieces:
                self._by_tensor[piece.tensor].append((piece, original, original.offset - weight.offset))

    def __bool__(self) -> bool:
        return bool(self._by_tensor)

    @contextmanager
    def lent(self) -> Iterator[None]:
        for tensor in self._by_tensor:
            tensor.stand_in = partial(self._read, tensor)
        try:
            yield
        finally:
            for tensor in self._by_tensor:
                tensor.stand_in = None

    def _read(self, tensor: LazyTensor, rows: range) -> Tensor:
        values = tensor.own_values(rows).to(torch.float32, copy=True)
        for piece, original, shift in self._by_tensor[tensor]:
            if not (stored_rows := overlap(rows, piece.rows)):
                continue
            place = values[as_slice(stored_rows, rows.start)]
            if piece.transposed_columns:
                place, wanted = place[:, as_slice(piece.transposed_columns)].T, piece.weight_rows
                left = piece.left + stored_rows.start - piece.rows.start
            else:
                wanted, left = shifted(stored_rows, piece.top - piece.rows.start), piece.left
            if wanted := overlap(wanted, range(original.height)):
                lent = assemble(original, wanted)[:, left : left + place.shape[1]]
                place[: len(wanted), : lent.shape[1]] = lent + shift if shift else lent
        return values
