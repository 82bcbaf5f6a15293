"""Lazy tensors: where each box of a tensor lies on disk, whichever format put it there."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, Protocol

from trtllm_export.base.dtypes import DTYPES, FLOATS
from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.storage.files import File

Shape = tuple[int, ...]
SMALL_CHUNK = 256 << 10  # bytes that cost less to fetch than another request does


@dataclass(eq=False, slots=True)
class Storage:
    """The bytes that one stored checksum covers. Several tensors may be views of them."""

    file: File
    crc: int | None = None
    verified: bool = False
    # If set, the values are not the file's bytes. It fills a matrix, given the first element and the two strides.
    compute: Callable[[int, tuple[int, int], Any], None] | None = None


class Placement(NamedTuple):
    storage: Storage
    start: int  # this and the strides count elements
    strides: Shape

    @property
    def unit(self) -> Locator:
        return Placement(self.storage, 0, ())

    @property
    def file(self) -> File:
        return self.storage.file

    def framing(self) -> list[File]:
        return [self.file] if self.storage.crc is not None and self.file.size <= SMALL_CHUNK else []

    def locate(self) -> Placement:
        return self


class Locator(Protocol):
    """Finding a placement may cost a read, which planning must not pay for every chunk."""

    @property
    def unit(self) -> Locator:
        """Locates the same storage, and is equal for all locators that share it."""

    @property
    def file(self) -> File:
        """One that holds the storage."""

    def framing(self) -> list[File]:
        """What `locate` reads. All of a small chunk, since its checksum needs that."""

    def locate(self) -> Placement: ...


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    source: Locator
    origin: Shape  # the index in `source` of the chunk's first element; it may have more axes than the chunk


class Tile(NamedTuple):
    """A chunk of a tensor that is seen as a matrix. A vector is one column."""

    rows: range
    columns: range
    chunk: Chunk


class Strip(NamedTuple):
    """Rows within which the same tiles lie side by side."""

    rows: range
    tiles: list[Tile]


@dataclass(eq=False)
class StoredTensor:
    name: str
    shape: Shape
    dtype: str
    chunks: list[Chunk] = field(repr=False)
    home: str  # the checkpoint or file, for messages

    def __str__(self) -> str:
        return f"{self.name} in {self.home}"

    @staticmethod
    def whole(name: str, shape: Shape, dtype: str, source: Locator, home: object) -> StoredTensor:
        zeros = (0,) * len(shape)
        return StoredTensor(name, shape, dtype, [Chunk(zeros, shape, source, zeros)], str(home))

    @property
    def size(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].size

    @property
    def is_remote(self) -> bool:
        return bool(self.chunks) and self.chunks[0].source.file.blob.is_remote

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows, columns = (*self.shape, 1, 1)[:2]
        return rows, columns

    def unstack(self) -> list[StoredTensor]:
        """The slices along the first axis."""
        shape = self.shape[1:]
        slices = [StoredTensor(f"{self.name}[{i}]", shape, self.dtype, [], self.home) for i in range(self.shape[0])]
        for chunk in self.chunks:
            offsets, sizes = chunk.offsets[1:], chunk.sizes[1:]
            for step in range(chunk.sizes[0]):
                slices[chunk.offsets[0] + step].chunks.append(Chunk(offsets, sizes, chunk.source, _skip(chunk, step)))
        return slices

    def take(self, rows: range) -> StoredTensor:
        chunks = []
        for chunk in self.chunks:
            top = chunk.offsets[0]
            if kept := overlap(rows, range(top, top + chunk.sizes[0])):
                offsets, sizes = (kept.start - rows.start, *chunk.offsets[1:]), (len(kept), *chunk.sizes[1:])
                chunks.append(Chunk(offsets, sizes, chunk.source, _skip(chunk, kept.start - top)))
        return StoredTensor(self.name, (len(rows), *self.shape[1:]), self.dtype, chunks, self.home)

    @cached_property
    def strips(self) -> list[Strip]:
        """The tensor, of two axes at most, from top to bottom. Refuses chunks that leave a gap or overlap."""
        height, width = self.matrix_shape
        tiles = []
        for chunk in self.chunks:
            top, left = (*chunk.offsets, 0, 0)[:2]
            rows, columns = (*chunk.sizes, 1, 1)[:2]
            if rows and columns:
                tiles.append(Tile(range(top, top + rows), range(left, left + columns), chunk))
        tiles.sort(key=lambda tile: tile.columns.start)
        edges = sorted({0, height, *(tile.rows.start for tile in tiles), *(tile.rows.stop for tile in tiles)})
        strips = [Strip(range(*bounds), []) for bounds in pairwise(edges)]
        filled = [0] * len(strips)
        for tile in tiles:
            for index in range(bisect_left(edges, tile.rows.start), bisect_left(edges, tile.rows.stop)):
                if filled[index] != tile.columns.start:
                    raise self._badly_tiled(strips[index])
                filled[index] = tile.columns.stop
                strips[index].tiles.append(tile)
        for strip, columns in zip(strips, filled, strict=True):
            if columns != width:
                raise self._badly_tiled(strip)
        return strips

    def _badly_tiled(self, strip: Strip) -> ExportError:
        return damaged(self, f"Its chunks leave a gap or overlap in rows {strip.rows.start} to {strip.rows.stop - 1}")


def _skip(chunk: Chunk, steps: int) -> Shape:
    """The chunk's origin, moved along its first axis."""
    if not steps:
        return chunk.origin
    origin = list(chunk.origin)
    origin[-len(chunk.sizes)] += steps
    return tuple(origin)


def join(tensors: Sequence[StoredTensor], axis: int) -> StoredTensor:
    """Tensors of one shape and dtype, end to end."""
    first = tensors[0]
    chunks = []
    for index, tensor in enumerate(tensors):
        if (tensor.shape, tensor.dtype) != (first.shape, first.dtype) or axis >= len(first.shape):
            raise damaged(tensor, f"It is {tensor.dtype} {list(tensor.shape)}, which does not join with {first}")
        for chunk in tensor.chunks:
            offsets = list(chunk.offsets)
            offsets[axis] += index * first.shape[axis]
            chunks.append(chunk._replace(offsets=tuple(offsets)))
    shape = tuple(size * len(tensors) if index == axis else size for index, size in enumerate(first.shape))
    return StoredTensor(first.name, shape, first.dtype, chunks, first.home)


@dataclass
class Weights:
    """All that a checkpoint stores, under the names that it stores them by."""

    storage: str
    tensors: dict[str, StoredTensor]
    files: list[File]
    extra_state: dict[str, File] = field(default_factory=dict)  # each a torch.save file
    ignored: dict[str, str] = field(default_factory=dict)  # name: reason
    quantization: str | None = None

    @property
    def main_dtype(self) -> str:
        """The floating-point type in which most of the bytes are stored."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if tensor.dtype in FLOATS:
                sizes[tensor.dtype] += tensor.size
        return max(sizes, key=sizes.__getitem__, default="float32")


def overlap(a: range, b: range) -> range:
    return range(
        a.start if a.start > b.start else b.start, a.stop if a.stop < b.stop else b.stop
    )  # max and min are slower


@lru_cache(maxsize=256)
def dense_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def as_shape(value: object) -> Shape:
    """Sizes, offsets or strides from a stranger's file."""
    if isinstance(value, tuple | list) and len(value) <= 8:
        for number in value:
            if type(number) is not int or not 0 <= number < 1 << 48:
                break
        else:
            return tuple(value)
    raise ValueError("a shape is not a short list of whole numbers")
