"""Divide weight files into windows: the next few megabytes of each rank's file, made in memory from one fetch.

An upload takes its bytes in order, and a remote source is best asked for many ranges at once. Windows give both.
Within one, the usual jobs do the work, so what several ranks share is still read once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from trtllm_export.model.views import Part
from trtllm_export.storage.checksums import Span, verify_storage
from trtllm_export.storage.prefetching import WantedRows, prefetched_rows, wanted_rows
from trtllm_export.storage.reading import Array
from trtllm_export.storage.tensors import SMALL_CHUNK, Storage
from trtllm_export.stream.dividing import Placed, divide_tensors
from trtllm_export.stream.jobs import Scatter, run_jobs
from trtllm_export.stream.sinks import Sink
from trtllm_export.targets.plan import PlannedTensor, WeightFile, stored_parts

WINDOW_BYTES = 8 << 20  # of the source, and of all its files together
SINK_BYTES = 160 << 20  # that all sinks together may hold


def parts_of(tensor: PlannedTensor) -> Sequence[Part]:
    """The stored rectangles that it is made of."""
    return [stored for part in tensor.content.parts for stored in stored_parts(part)]


def written_together(files: Sequence[WeightFile], sinks: Sequence[Sink]) -> Iterator[list[int]]:
    """The indices of a stage's ranks, which share their sources. If their sinks need too much memory, fewer at once."""

    def stage(index: int) -> object:
        tensors = files[index].tensors
        first = next((part.tensor for tensor in tensors.values() for part in parts_of(tensor)), None)
        return first, [(name, tensor.dtype) for name, tensor in tensors.items()]

    for _, group in groupby(range(len(files)), stage):
        indices = list(group)
        most = max(1, SINK_BYTES // max(1, *(sinks[index].least_memory for index in indices)))
        count = -(-len(indices) // most)
        yield from (indices[rows.start : rows.stop] for rows in _shares(len(indices), count))


class _Piece(NamedTuple):
    """Rows of a tensor."""

    file: int
    tensor: PlannedTensor
    rows: range

    @property
    def size(self) -> int:
        return self.tensor.size // self.tensor.shape[0] * len(self.rows)


class Filled(NamedTuple):
    blocks: list[tuple[Array, int]]  # each file's next bytes, and their CRC-32
    seen: dict[tuple[Storage, str], list[Span]]  # what was read of storages that are not yet verified, with a name


@dataclass
class _Block(Sink):
    data: Array

    def write(self, offset: int, block: bytes | Array) -> None:
        bits = np.frombuffer(block, np.uint8)
        self.data[offset : offset + len(bits)] = bits


def windows(files: Sequence[WeightFile]) -> Iterator[list[_Piece]]:
    """Of files with the same tensors, from their headers on. A window holds many small tensors, or part of a large."""
    window: list[_Piece] = []
    load, offsets = 0, files[0].layout[1]
    for name in sorted(offsets, key=offsets.__getitem__):
        tensors = [_as_rows(file.tensors[name]) for file in files]
        # A transposed tensor's rows each need all of the source's, so cutting it finer would save nothing.
        parts = (part for tensor in tensors for part in parts_of(tensor) if not part.transposed)
        read = sum(len(rows) * len(tile.columns) * itemsize for tile, rows, itemsize in _wanted(parts))
        size = max(read, sum(tensor.size for tensor in tensors))
        count = -(-size // WINDOW_BYTES)
        for shares in zip(*(_shares(tensor.shape[0], count) for tensor in tensors), strict=True):
            if window and load + size // count > WINDOW_BYTES:
                yield window
                window, load = [], 0
            window += [_Piece(file, tensors[file], rows) for file, rows in enumerate(shares) if rows]
            load += size // count
    yield window


def _as_rows(tensor: PlannedTensor) -> PlannedTensor:
    """Stacked experts become one matrix, since a single expert may be larger than a window."""
    return tensor._replace(shape=(tensor.content.height, tensor.content.width))


def _shares(length: int, count: int) -> Iterator[range]:
    return (range(*bounds) for bounds in pairwise(length * share // max(count, 1) for share in range(count + 1)))


def _wanted(parts: Iterable[Part]) -> list[WantedRows]:
    wanted = {}
    for part in parts:
        for tile, rows, itemsize in wanted_rows(part.tensor, part.rows, part.columns):
            wanted[id(tile), rows] = tile, rows, itemsize
    return list(wanted.values())


def _with_factors(parts: list[Part]) -> list[Part]:
    updates = {part.update.low_rank for part in parts if part.update}
    views = [view for update in updates for view in (update.left, update.right)]
    views += [it.lengths for it in {part.update.magnitudes for part in parts if part.update} if it]
    return [*parts, *(part for view in views for part in view.parts)]


def fill(window: list[_Piece], files: int) -> Filled:
    sizes, placed = [0] * files, []
    for piece in window:
        rows = piece.tensor.content.take_rows(piece.rows)
        tensor = piece.tensor._replace(shape=(rows.height, rows.width), content=rows)
        placed.append(Placed(piece.file, sizes[piece.file], tensor))
        sizes[piece.file] += piece.size
    seen: dict[tuple[Storage, str], list[Span]] = defaultdict(list)
    parts = _with_factors([part for it in placed for part in parts_of(it.tensor)])
    with prefetched_rows(_wanted(parts), 2 * WINDOW_BYTES):
        blocks = [_Block(np.zeros(size, np.uint8)) for size in sizes]
        jobs = list(divide_tensors(placed))
        for job, outcome in zip(jobs, run_jobs(jobs, blocks), strict=True):
            for storage, spans in outcome.seen.items():
                assert isinstance(job, Scatter)
                seen[storage, job.tensor.name] += spans
        for (storage, name), spans in seen.items():
            if storage.file.size <= SMALL_CHUNK:  # now, while all of it is here
                verify_storage(storage, name, spans)
    return Filled([(block.data, crc32(block.data.data)) for block in blocks], seen)
