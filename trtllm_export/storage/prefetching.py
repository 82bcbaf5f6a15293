"""Fetch the rows of remote tensors that a piece of work will read, in two rounds of requests instead of hundreds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trtllm_export.base.dtypes import DTYPES
from trtllm_export.storage.files import File
from trtllm_export.storage.reading import locate_rows
from trtllm_export.storage.remote import prefetched
from trtllm_export.storage.tensors import StoredTensor, Tile, overlap

WantedRows = tuple[Tile, range, int]  # some of a tile's rows, and the bytes of one element


def wanted_rows(tensor: StoredTensor, rows: range, columns: range) -> Iterator[WantedRows]:
    """What a reader reads of that rectangle: it takes each tile at its whole width."""
    for strip in tensor.strips:
        if shared := overlap(strip.rows, rows):
            tiles = (tile for tile in strip.tiles if overlap(tile.columns, columns))
            yield from ((tile, shared, DTYPES[tensor.dtype].size) for tile in tiles)


@contextmanager
def prefetched_rows(wanted: Sequence[WantedRows], limit: int) -> Iterator[None]:
    """First what tells where the chunks' data lies, then the data. What is over `limit` is fetched as it is read."""
    framing = (file for tile, _, _ in wanted for file in tile.chunk.source.framing())
    with prefetched(framing, limit), prefetched(filter(None, (_extent(*it) for it in wanted)), limit):
        yield


def _extent(tile: Tile, rows: range, itemsize: int) -> File | None:
    storage, start, (row_stride, column_stride) = locate_rows(tile, rows.start)
    if storage.compute:
        return None
    count = (len(rows) - 1) * row_stride + (len(tile.columns) - 1) * column_stride + 1
    return storage.file.part(start * itemsize, count * itemsize)
