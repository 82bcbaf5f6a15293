"""Divide the writing of weight files into independent jobs, and put those in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from trtllm_export.base.dtypes import DTYPES
from trtllm_export.model.views import Part
from trtllm_export.storage.tensors import Locator, StoredTensor, overlap
from trtllm_export.stream.bands import cut
from trtllm_export.stream.jobs import Assembly, Job, Piece, Route, Scatter
from trtllm_export.stream.threads import thread_count
from trtllm_export.targets.plan import EncodedTensor, PlannedTensor, WeightFile, stored_parts

JOB_BYTES = 32 << 20
_MOST_IN_A_BATCH = 16
ASSEMBLY_BYTES = 96 << 20  # for all threads together
_SMALL_ASSEMBLY = 4 << 20
_THREADS_FOR_A_FILE = 4


class Placed(NamedTuple):
    file: int
    offset: int
    tensor: PlannedTensor


class _Alike(NamedTuple):
    """What the pieces of one assembly have in common."""

    source: StoredTensor | None
    width: int
    dtype: str


def divide(files: Sequence[WeightFile]) -> Iterator[Job]:
    """In the order of the files, so that pipeline stages and shards are finished one after another."""
    return divide_tensors(
        Placed(index, file.layout[1][name], tensor)
        for index, file in enumerate(files)
        for name, tensor in sorted(file.tensors.items(), key=lambda item: _is_scales(item[1]))
    )


def _is_scales(tensor: PlannedTensor) -> bool:
    """Those go last, since finding the codes finds them too."""
    return any(isinstance(part.tensor, EncodedTensor) and part.tensor.of_scales for part in tensor.content.parts[:1])


def divide_tensors(tensors: Iterable[Placed]) -> Iterator[Job]:
    routes: dict[StoredTensor, list[Route]] = defaultdict(list)
    pieces: dict[_Alike, list[Piece]] = defaultdict(list)
    order: dict[StoredTensor | _Alike, None] = {}
    most_bytes = ASSEMBLY_BYTES // thread_count()
    for placed in tensors:
        index, offset, (_, dtype, view) = placed
        if any(part.transposed or part.spacing != (1, 1) or len(part.columns) != view.width for part in view.parts):
            for piece in _pieces(placed, most_bytes):
                alike = _Alike(next((part.tensor for part in piece.content.parts), None), view.width, dtype)
                order[alike] = None
                pieces[alike].append(piece)
            continue
        row_bytes = view.width * DTYPES[dtype].size
        for part in view.parts:
            order[part.tensor] = None
            routes[part.tensor].append(Route(index, offset + part.top * row_bytes, dtype, part))
    for item in order:
        if isinstance(item, _Alike):
            yield from _assemblies(pieces.pop(item), item.dtype, most_bytes)
        else:
            yield from _scatters(item, routes.pop(item))


def _scatters(tensor: StoredTensor, routes: list[Route]) -> Iterator[Scatter]:
    height = tensor.matrix_shape[0]
    for rows in cut(range(height), max(1, JOB_BYTES * height // tensor.size)):
        if wanted := [route for route in routes if overlap(route.part.rows, rows)]:
            yield Scatter(tensor, rows, wanted, _units(tensor, rows, wanted))


def _pieces(placed: Placed, most_bytes: int) -> Iterator[Piece]:
    """Each piece of a transposed matrix reads all of its source, so a matrix is cut only if it must be."""
    shape, dtype, view = placed.tensor
    row_bytes = view.width * DTYPES[dtype].size
    height = view.height // shape[0] if len(shape) > 2 else view.height  # of one matrix, as experts may be stacked
    height *= max(1, min(_SMALL_ASSEMBLY, most_bytes) // (height * row_bytes))
    for whole in cut(range(view.height), height):
        count = -(-len(whole) // max(1, most_bytes // row_bytes))
        for rows in cut(whole, -(-len(whole) // count)):
            offset = placed.offset + rows.start * row_bytes
            yield Piece(placed.file, offset, view.take_rows(rows), len(rows) * row_bytes)


def _assemblies(pieces: list[Piece], dtype: str, most_bytes: int) -> Iterator[Assembly]:
    job = Assembly([], dtype)
    for piece in pieces:
        if job.pieces and job.size + piece.size > most_bytes:
            yield job
            job = Assembly([], dtype)
        job.pieces.append(piece)
    yield job


def in_batches(jobs: Iterable[Job]) -> list[list[Job]]:
    """What a thread takes at once, in the order of taking.

    Handing a job to a thread costs as much as copying a small expert, so small ones go together. A file takes one
    write at a time, so many threads work in several lanes, far enough apart to be in different shards or stages.
    """
    batches: list[list[Job]] = [[]]
    size = 0
    for job in jobs:
        if size >= JOB_BYTES // 2 or len(batches[-1]) == _MOST_IN_A_BATCH:
            batches.append([])
            size = 0
        batches[-1].append(job)
        size += job.size
    length = -(-len(batches) // max(1, thread_count() // _THREADS_FOR_A_FILE))
    lanes = (batches[start : start + length] for start in range(0, len(batches), length))
    return [batch for abreast in zip_longest(*lanes) for batch in abreast if batch]


def _units(tensor: StoredTensor, rows: range, routes: list[Route]) -> tuple[Locator, ...]:
    wanted = {(overlap(route.part.rows, rows), route.part.columns) for route in routes}
    if isinstance(tensor, EncodedTensor):
        parts = (part for area in wanted for part in stored_parts(Part(tensor, *area)))
        return tuple({unit for it in parts for unit in _units_within(it.tensor, it.rows, {(it.rows, it.columns)})})
    return tuple(_units_within(tensor, rows, wanted))


def _units_within(tensor: StoredTensor, rows: range, wanted: set[tuple[range, range]]) -> set[Locator]:
    tiles = (tile for strip in tensor.strips if overlap(strip.rows, rows) for tile in strip.tiles)
    needed = (tile for tile in tiles if any(overlap(tile.rows, r) and overlap(tile.columns, c) for r, c in wanted))
    return {tile.chunk.source.unit for tile in needed}
