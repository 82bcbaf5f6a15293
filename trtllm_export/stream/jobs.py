"""The jobs that write weight files.

Nearly all are led by the source: a job reads some rows of one stored tensor once, and writes them to every file that
wants them. Only a transposed or alternating tensor is led by the target, and assembled in memory a piece at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from isal.isal_zlib import crc32
from msgspec.structs import replace

from trtllm_export.model.views import Part, View, one_below_another
from trtllm_export.storage.checksums import Span, add_span
from trtllm_export.storage.tensors import Locator, Storage, StoredTensor, overlap
from trtllm_export.stream.bands import BAND_BYTES, BandReader, assemble
from trtllm_export.stream.buffers import buffer
from trtllm_export.stream.sinks import Sink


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

    @property
    def size(self) -> int:
        return len(self.rows) * self.tensor.size // self.tensor.matrix_shape[0]

    def run(self, reader: BandReader, sinks: Sequence[Sink]) -> Outcome:
        outcome = Outcome()
        copies: dict[tuple[Part, str], list[tuple[Sink, int, list[Span]]]] = defaultdict(list)
        for file, offset, dtype, part in self.routes:  # what many ranks hold alike is cast only once
            spans: list[Span] = []
            outcome.written.append((file, spans))
            copies[replace(part, top=0), dtype].append((sinks[file], offset, spans))
        for band in reader.bands(self.tensor, [part for part, _ in copies], self.rows):
            for (part, dtype), places in copies.items():
                if rows := overlap(band.rows, part.rows):
                    block, crc = reader.render(band, part, rows, dtype)
                    crc = crc32(block.data) if crc is None else crc
                    skipped = (rows.start - part.rows.start) * block.shape[1] * block.itemsize
                    for sink, offset, spans in places:
                        add_span(spans, offset + skipped, block.nbytes, crc)
                        sink.write(offset + skipped, block)
        outcome.seen = dict(reader.seen)
        reader.seen.clear()
        return outcome


class Piece(NamedTuple):
    """Rows of a planned tensor, and their place."""

    file: int
    offset: int
    content: View
    size: int


class Assembly(NamedTuple):
    """Pieces of one width. They are made together, so that ranks which share a source tensor read it once."""

    pieces: list[Piece]
    dtype: str

    @property
    def files(self) -> frozenset[int]:
        return frozenset(piece.file for piece in self.pieces)

    @property
    def units(self) -> tuple[Locator, ...]:
        return ()  # it verifies its own

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def run(self, reader: BandReader, sinks: Sequence[Sink]) -> Outcome:
        view, outcome = one_below_another([piece.content for piece in self.pieces]), Outcome()
        rest = assemble(view, self.dtype, buffer("assembled", (view.height, view.width), self.dtype))
        rest = rest.reshape(-1).view("u1")
        for file, offset, _, size in self.pieces:
            data, rest, spans = rest[:size], rest[size:], list[Span]()
            for start in range(0, size, BAND_BYTES):  # each is fetched into the cache once for both
                band = data[start : start + BAND_BYTES]
                add_span(spans, offset + start, len(band), crc32(band.data))
                sinks[file].write(offset + start, band)
            outcome.written.append((file, spans))
        return outcome


Job = Scatter | Assembly


def run_jobs(jobs: Iterable[Job], sinks: Sequence[Sink]) -> list[Outcome]:
    with BandReader() as reader:
        return [job.run(reader, sinks) for job in jobs]
