"""Divide the writing of weight files into independent jobs.

Nearly all are led by the source: a job reads some rows of one stored tensor once, and writes them to every file that
wants them. Only a transposed or alternating tensor is led by the target, and assembled in memory a piece at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from isal.isal_zlib import crc32
from msgspec.structs import replace

from trtllm_export.base.dtypes import DTYPES
from trtllm_export.model.views import Part
from trtllm_export.storage.checksums import Span, add_span
from trtllm_export.storage.tensors import Locator, Storage, StoredTensor, overlap
from trtllm_export.stream.bands import BandReader, cut
from trtllm_export.stream.memory import read_planned_bits
from trtllm_export.stream.sinks import Sink
from trtllm_export.targets.plan import EncodedTensor, PlannedTensor, WeightFile, stored_parts

JOB_BYTES = 32 << 20
_MOST_IN_A_BATCH = 16
ASSEMBLY_BYTES = 16 << 20


@dataclass
class Outcome:
    written: list[tuple[int, list[Span]]] = field(default_factory=list)  # by the index of the file
    seen: dict[Storage, list[Span]] = field(default_factory=dict)


class Route(NamedTuple):
    file: int
    offset: int  # of the part's first row
    dtype: str
    part: Part


class Scatter(NamedTuple):
    tensor: StoredTensor
    rows: range
    routes: list[Route]
    units: tuple[Locator, ...]  # the storages that it reads a share of, which can be verified only after it

    @property
    def files(self) -> frozenset[int]:
        return frozenset(route.file for route in self.routes)

    def run(self, sinks: Sequence[Sink]) -> Outcome:
        written: dict[Route, list[Span]] = {route: [] for route in self.routes}
        copies: dict[tuple[Part, str], list[tuple[Sink, int, list[Span]]]] = defaultdict(list)
        for (file, offset, dtype, part), spans in written.items():  # what many ranks hold alike is cast only once
            copies[replace(part, top=0), dtype].append((sinks[file], offset, spans))
        with BandReader() as reader:
            for band in reader.bands(self.tensor, [part for part, _ in copies], self.rows):
                for (part, dtype), places in copies.items():
                    if rows := overlap(band.rows, part.rows):
                        block, crc = reader.render(band, part, rows, dtype)
                        crc = crc32(block.data) if crc is None else crc
                        skipped = (rows.start - part.rows.start) * block.shape[1] * block.itemsize
                        for sink, offset, spans in places:
                            add_span(spans, offset + skipped, block.nbytes, crc)
                            sink.write(offset + skipped, block)
        return Outcome([(route.file, spans) for route, spans in written.items()], reader.seen)


class Assembly(NamedTuple):
    file: int
    offset: int
    tensor: PlannedTensor
    rows: range

    @property
    def files(self) -> frozenset[int]:
        return frozenset([self.file])

    @property
    def units(self) -> tuple[Locator, ...]:
        return ()  # it verifies its own

    def run(self, sinks: Sequence[Sink]) -> Outcome:
        block = read_planned_bits(self.tensor, self.rows)
        sinks[self.file].write(self.offset, block)
        return Outcome([(self.file, [Span(self.offset, block.nbytes, crc32(block.data))])])


Job = Scatter | Assembly


class Placed(NamedTuple):
    file: int
    offset: int
    tensor: PlannedTensor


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
    order: list[StoredTensor | Assembly] = []
    for index, offset, tensor in tensors:
        view = tensor.content
        if any(part.transposed or part.spacing != (1, 1) or len(part.columns) != view.width for part in view.parts):
            row_bytes = tensor.size // tensor.shape[0]
            pieces = cut(range(tensor.shape[0]), max(1, ASSEMBLY_BYTES // row_bytes))
            order += [Assembly(index, offset + rows.start * row_bytes, tensor, rows) for rows in pieces]
            continue
        row_bytes = view.width * DTYPES[tensor.dtype].size
        for part in view.parts:
            if part.tensor not in routes:
                order.append(part.tensor)
            routes[part.tensor].append(Route(index, offset + part.top * row_bytes, tensor.dtype, part))
    for item in order:
        if isinstance(item, Assembly):
            yield item
            continue
        height = item.matrix_shape[0]
        for rows in cut(range(height), max(1, JOB_BYTES * height // item.size)):
            if wanted := [route for route in routes[item] if overlap(route.part.rows, rows)]:
                yield Scatter(item, rows, wanted, _units(item, rows, wanted))
        del routes[item]


def in_batches(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Handing a job to a thread costs as much as copying a small expert, so small ones go together."""
    batch: list[Job] = []
    size = 0
    for job in jobs:
        batch.append(job)
        size += len(job.rows) * job.tensor.size // max(job.tensor.shape[:1], default=1)
        if size >= JOB_BYTES // 2 or len(batch) == _MOST_IN_A_BATCH:
            yield batch
            batch, size = [], 0
    yield batch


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
