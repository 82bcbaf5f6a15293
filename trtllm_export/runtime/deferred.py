"""Parameters that stay on disk while a model runs, so that memory holds a block of one matrix at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from trtllm_export.runtime.tensors import LazyTensor, as_matrix, as_slice, row_blocks, shifted
from trtllm_export.storage.tensors import overlap

_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_meta", "is_cuda", "is_cpu", "requires_grad")
_METHODS = ("size", "dim", "numel", "is_floating_point", "untyped_storage", "__len__", "__hash__")
_NEEDS_NO_VALUES = [
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
]


class RowSpan(NamedTuple):
    tensor: LazyTensor
    rows: range


def for_products(inputs: Tensor) -> Tensor:
    """A matrix in the form in which `functional.linear` is quickest. Call `to_dense` on what that gives."""
    # oneDNN's float32 product is as quick as MKL's on Intel's processors, and three times as quick on AMD's.
    has_onednn = inputs.is_cpu and inputs.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    return inputs.contiguous().to_mkldnn() if has_onednn else inputs


def spans_within(spans: Sequence[RowSpan], rows: range) -> Iterator[RowSpan]:
    """A range of the rows that the spans make, one below the other."""
    top = 0
    for tensor, own in spans:
        if kept := overlap(rows, range(top, top + len(own))):
            yield RowSpan(tensor, shifted(kept, own.start - top))
        top += len(own)


class Deferred(Tensor):
    """Passes for a parameter in any model's code, and reads its values each time that an operation needs them.

    A linear reads them in blocks, an embedding reads the rows that it looks up, and picking an expert reads nothing.
    """

    _is_param = True  # torch's mark of a subclass that counts as an nn.Parameter
    spans: list[RowSpan]
    copies: list[LazyTensor]  # that other ranks hold, and compute with in its place
    expert_index: int | None = None  # if it is one matrix of a stack

    @staticmethod
    def of(tensors: Sequence[LazyTensor], shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> Deferred:
        """The tensors, one below the other."""
        placeholder = torch.full((), torch.nan if dtype.is_floating_point else 0, device=device, dtype=dtype)
        return Deferred._over(placeholder.expand(tuple(shape)), [RowSpan(tensor, tensor.rows) for tensor in tensors])

    @staticmethod
    def _over(placeholder: Tensor, spans: list[RowSpan]) -> Deferred:
        deferred = placeholder.as_subclass(Deferred)
        deferred.spans, deferred.copies = spans, []
        return deferred

    def _part(self, rows: range, *shape: int) -> Deferred:
        with torch._C.DisableTorchFunctionSubclass():
            placeholder = self.as_strided(shape, [0] * len(shape))  # of the same storage, by which probes know it
        return Deferred._over(placeholder, list(spans_within(self.spans, rows)))

    def take_rows(self, rows: range) -> Deferred:
        """Of a matrix or a vector."""
        return self._part(rows, len(rows), *self.shape[1:])

    def expert(self, index: int) -> Deferred:
        _, height, width = self.shape
        matrix = self._part(range(index * height, (index + 1) * height), height, width)
        matrix.expert_index = index
        return matrix

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Each with its place among the rows, and not yet cast."""
        top, width = 0, as_matrix(self.shape)[1]
        for tensor, rows in self.spans:
            for block in row_blocks(rows, width):
                yield as_slice(block, rows.start - top), tensor.values(block)
            top += len(rows)

    def load(self) -> Tensor:
        values = torch.empty(as_matrix(self.shape), device=self.device, dtype=self.dtype)
        for place, block in self.blocks():
            values[place] = block
        return values.view(self.shape)

    def look_up(self, ids: Tensor) -> Tensor:
        unique, places = ids.unique(return_inverse=True)
        spans = (span for row in unique.tolist() for span in spans_within(self.spans, range(row, row + 1)))
        return torch.cat([tensor.values(rows).to(self.device, self.dtype) for tensor, rows in spans])[places]

    def linear(self, values: Tensor, bias: Tensor | None = None) -> Tensor:
        """What `functional.linear` gives."""
        inputs = values.reshape(-1, values.shape[-1]).contiguous()
        outputs = inputs.new_empty(len(inputs), len(self))
        inputs = for_products(inputs)
        for place, block in self.blocks() if len(inputs) else ():  # an expert that no token chose is not read
            outputs[:, place] = functional.linear(inputs, block.to(self.device, self.dtype)).to_dense()
        outputs = outputs.view(*values.shape[:-1], len(self))
        return outputs if bias is None else outputs + bias

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        match args:
            case (values, Deferred(ndim=2) as weight, *bias) if func is functional.linear:
                return weight.linear(values, *bias, **(kwargs or {}))
            case (ids, Deferred() as table, *_) if func is functional.embedding:
                return table.look_up(ids)
            case (Deferred(ndim=3) as experts, int() | Tensor(ndim=0) as index) if func is Tensor.__getitem__:
                return experts.expert(int(index))
            case (batches, Deferred() as experts) if func is torch.bmm:
                return torch.stack([batch @ experts.expert(index) for index, batch in enumerate(batches)])
        args, kwargs = tree_map_only(Deferred, Deferred.load, (args, kwargs or {}))
        return func(*args, **kwargs)


def loaded(parameter: Tensor) -> Tensor:
    return parameter.load() if isinstance(parameter, Deferred) else parameter
