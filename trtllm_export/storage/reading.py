"""Read the rows of a tile into memory, as raw bits."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from trtllm_export.base.dtypes import bits_of, numpy_dtype
from trtllm_export.storage.blobs import Handle
from trtllm_export.storage.checksums import verify_storage
from trtllm_export.storage.files import File
from trtllm_export.storage.tensors import Storage, StoredTensor, Tile
from trtllm_export.storage.torch_dist import ChunkZip

Array = NDArray[Any]
AnyReader = TypeVar("AnyReader", bound="Reader")
_LONGEST_SPAN = 4 << 20  # of a strided view, per read


class Reader:
    """Holds files open, for one thread. What it read counts only if leaving it raises nothing."""

    def __init__(self) -> None:
        self._handles: dict[str, Handle] = {}

    def __enter__(self: AnyReader) -> AnyReader:
        return self

    def __exit__(self, *exception: object) -> None:
        with ExitStack() as stack:  # each is closed, though one may raise
            while self._handles:
                stack.callback(self._handles.popitem()[1].close)

    def read_tile(self, tile: Tile, first_row: int, out: Array) -> tuple[Storage, int | None]:
        """Fill the contiguous `out`. Also gives where in their storage the bytes begin, if they lie in one run."""
        source = tile.chunk.source
        if isinstance(source, ChunkZip) and (whole := source.read_whole(self._handle(source.file), out.data.cast("B"))):
            return whole, 0
        storage, start, (row_stride, column_stride) = locate_rows(tile, first_row)
        if storage.compute:
            storage.compute(start, (row_stride, column_stride), out)
            return storage, None
        if row_stride == out.shape[1] and column_stride == 1:
            self._read(storage.file, start, out)
            return storage, start * out.itemsize
        self._read_strided(storage.file, start, (row_stride, column_stride), out)
        return storage, None

    def _read_strided(self, file: File, start: int, strides: tuple[int, int], out: Array) -> None:
        reaches = [(size - 1) * stride for size, stride in zip(out.shape, strides, strict=True)]
        if sum(reaches) * out.itemsize > _LONGEST_SPAN:
            axis = reaches.index(max(reaches))
            first, second = np.array_split(out, 2, axis)
            self._read_strided(file, start, strides, first)
            self._read_strided(file, start + first.shape[axis] * strides[axis], strides, second)
            return
        span = np.empty(sum(reaches) + 1, out.dtype)
        self._read(file, start, span)
        out[...] = as_strided(span, out.shape, [stride * out.itemsize for stride in strides])

    def _read(self, file: File, start: int, out: Array) -> None:
        file.read_into(self._handle(file), start * out.itemsize, out.data.cast("B"))

    def _handle(self, file: File) -> Handle:
        if file.blob.path not in self._handles:
            if len(self._handles) >= 64:  # zarr has a file for every chunk
                self.__exit__()
            self._handles[file.blob.path] = file.open()
        return self._handles[file.blob.path]


def locate_rows(tile: Tile, first_row: int) -> tuple[Storage, int, tuple[int, int]]:
    """Where a row of the tile begins in its storage, and the strides of rows and columns, all in elements."""
    storage, start, strides = tile.chunk.source.locate()
    for index, stride in zip(tile.chunk.origin, strides, strict=True):
        start += index * stride
    row_stride, column_stride = (*strides[len(strides) - len(tile.chunk.sizes) :], 1, 1)[:2]
    return storage, start + (first_row - tile.rows.start) * row_stride, (row_stride, column_stride)


def read_tensor(tensor: StoredTensor) -> Array:
    """The whole tensor, in its own dtype, with its checksums verified."""
    return read_bits(tensor).view(numpy_dtype(tensor.dtype))


def read_bits(tensor: StoredTensor) -> Array:
    """The same as unsigned integers, which spares importing ml_dtypes."""
    bits = np.empty(tensor.shape, bits_of(tensor.dtype))
    with Reader() as reader:
        _fill(reader, tensor, bits)
    return bits


def _fill(reader: Reader, tensor: StoredTensor, bits: Array) -> None:
    if bits.ndim > 2:
        for index, piece in enumerate(tensor.unstack()):
            _fill(reader, piece, bits[index])
        return
    matrix = bits.reshape(tensor.matrix_shape)
    for rows, tiles in tensor.strips:
        for tile in tiles:
            place = matrix[rows.start : rows.stop, tile.columns.start : tile.columns.stop]
            block = place if place.flags.c_contiguous else np.empty(place.shape, place.dtype)
            storage, _ = reader.read_tile(tile, rows.start, block)
            verify_storage(storage, tensor.name)
            if block is not place:
                place[...] = block
