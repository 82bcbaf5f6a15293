"""A stored tensor seen in another shape, without reading it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from trtllm_export.base.errors import ExportError
from trtllm_export.storage.files import File
from trtllm_export.storage.tensors import Chunk, Locator, Placement, Shape, StoredTensor, dense_strides, overlap


@dataclass(frozen=True, eq=False)
class _Reshaped:
    """Locates a chunk's first element, and gives strides for the chunk's own axes only."""

    chunk: Chunk

    @property
    def unit(self) -> Locator:
        return self.chunk.source.unit

    @property
    def file(self) -> File:
        return self.chunk.source.file

    def framing(self) -> list[File]:
        return self.chunk.source.framing()

    def corner(self) -> Placement:
        storage, start, strides = self.chunk.source.locate()
        start += sum(index * stride for index, stride in zip(self.chunk.origin, strides, strict=True))
        return Placement(storage, start, strides[len(strides) - len(self.chunk.sizes) :])


@dataclass(frozen=True, eq=False)
class _Flattened(_Reshaped):
    label: str

    def locate(self) -> Placement:
        storage, start, strides = self.corner()
        sizes = self.chunk.sizes[1:]
        axes = zip(sizes, strides[1:], dense_strides(sizes), strict=True)
        if any(size > 1 and stride != dense for size, stride, dense in axes):
            raise _not_a_matrix(self.label)
        return Placement(storage, start, (strides[0], 1))


@dataclass(frozen=True, eq=False)
class _Stepped(_Reshaped):
    axis: int
    first: int
    step: int

    def locate(self) -> Placement:
        storage, start, strides = self.corner()
        along = strides[self.axis]
        return Placement(storage, start + self.first * along, _with(strides, self.axis, along * self.step))


def _with(numbers: Shape, axis: int, number: int) -> Shape:
    return (*numbers[:axis], number, *numbers[axis + 1 :])


def _not_a_matrix(tensor: object) -> ExportError:
    return ExportError(f"{tensor} is stored in pieces along its inner axes", "Save it again as one contiguous tensor.")


def as_matrix(tensor: StoredTensor) -> StoredTensor:
    """All axes but the first become one."""
    if len(tensor.shape) <= 2:
        return tensor
    if any(chunk.sizes[2:] != tensor.shape[2:] for chunk in tensor.chunks):
        raise _not_a_matrix(tensor)
    inner = prod(tensor.shape[2:])
    chunks = [
        Chunk(
            (chunk.offsets[0], chunk.offsets[1] * inner),
            (chunk.sizes[0], chunk.sizes[1] * inner),
            _Flattened(chunk, str(tensor)),
            (0, 0),
        )
        for chunk in tensor.chunks
    ]
    return StoredTensor(tensor.name, (tensor.shape[0], tensor.shape[1] * inner), tensor.dtype, chunks, tensor.home)


def every_nth(tensor: StoredTensor, axis: int, start: int, step: int) -> StoredTensor:
    """Like `[start::step]` along one axis."""
    chunks = []
    for chunk in tensor.chunks:
        first = (start - chunk.offsets[axis]) % step
        offsets = _with(chunk.offsets, axis, (chunk.offsets[axis] + first) // step)
        sizes = _with(chunk.sizes, axis, len(range(first, chunk.sizes[axis], step)))
        chunks.append(Chunk(offsets, sizes, _Stepped(chunk, axis, first, step), (0,) * len(sizes)))
    shape = _with(tensor.shape, axis, len(range(start, tensor.shape[axis], step)))
    return StoredTensor(tensor.name, shape, tensor.dtype, chunks, tensor.home)


def take_along(tensor: StoredTensor, axis: int, wanted: range) -> StoredTensor:
    """A slice along any axis."""
    chunks = []
    for chunk in tensor.chunks:
        start = chunk.offsets[axis]
        if kept := overlap(wanted, range(start, start + chunk.sizes[axis])):
            at = len(chunk.origin) - len(chunk.sizes) + axis
            origin = _with(chunk.origin, at, chunk.origin[at] + kept.start - start)
            offsets = _with(chunk.offsets, axis, kept.start - wanted.start)
            chunks.append(Chunk(offsets, _with(chunk.sizes, axis, len(kept)), chunk.source, origin))
    return StoredTensor(tensor.name, _with(tensor.shape, axis, len(wanted)), tensor.dtype, chunks, tensor.home)


def concatenate(tensors: Sequence[StoredTensor], axis: int) -> StoredTensor:
    """Tensors that differ only in their length along `axis`, end to end."""
    first, chunks, length = tensors[0], [], 0
    for tensor in tensors:
        for chunk in tensor.chunks:
            chunks.append(chunk._replace(offsets=_with(chunk.offsets, axis, chunk.offsets[axis] + length)))
        length += tensor.shape[axis]
    return StoredTensor(first.name, _with(first.shape, axis, length), first.dtype, chunks, first.home)
