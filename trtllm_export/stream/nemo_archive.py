"""Write a .nemo archive: a plain tar around a torch_dist checkpoint."""

import json
import re
import tarfile
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from isal.isal_zlib import crc32

from trtllm_export.base.options import Progress
from trtllm_export.storage.checksums import Span, sparse_crc
from trtllm_export.storage.reading import Array
from trtllm_export.storage.torch_writing import SavedChunk, TorchZip, torch_dist_index
from trtllm_export.stream.bands import cut
from trtllm_export.stream.sinks import Sink
from trtllm_export.stream.writer import write_weights
from trtllm_export.targets.plan import WeightFile

_CHUNK_BYTES = 64 << 20  # NeMo's loader holds one at a time
_DATA = "__0_0.distcp"
_BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_BACKENDS |= {"common_backend": "torch", "common_backend_version": 1}
_NUMBERED = re.compile(r"(?<=\blayers\.)\d+\.|(?<=\bexperts\.)\d+\.")


def write_nemo(
    archive: Sink,
    weights: WeightFile,
    small_files: dict[str, bytes],
    describe: Callable[[dict[str, tuple[int, int]]], dict[str, bytes]],
    progress: Progress | None,
) -> None:
    """`describe` gets the size and CRC-32 of every member, and gives the members to add last."""
    folder, chunks = weights.path, list(_chunks(weights))
    saved = [chunk.saved for chunk in chunks]
    size = sum(chunk.length for chunk in saved)
    headers = _header(".", 0, tarfile.DIRTYPE) + _header(f"./{folder}", 0, tarfile.DIRTYPE)
    headers += _header(f"./{folder}/{_DATA}", size)
    archive.write(0, headers)
    data_file = _DataFile(archive, len(headers), chunks)
    write_weights([weights], [data_file], lambda *_: None, progress)
    small_files = small_files | {
        f"{folder}/.metadata": torch_dist_index(saved, _DATA),
        f"{folder}/common.pt": TorchZip().head + TorchZip().tail(0),
        f"{folder}/metadata.json": json.dumps(_BACKENDS).encode(),
    }
    records = {name: (len(data), crc32(data)) for name, data in small_files.items()}
    ending = [bytes(-size % tarfile.BLOCKSIZE)]
    listed = describe({f"{folder}/{_DATA}": (size, sparse_crc(size, data_file.written))} | records)
    for name, data in (small_files | listed).items():
        ending += _header(f"./{name}", len(data)), data, bytes(-len(data) % tarfile.BLOCKSIZE)
    archive.write(len(headers) + size, b"".join([*ending, bytes(2 * tarfile.BLOCKSIZE)]))


def _header(name: str, size: int, kind: bytes = tarfile.REGTYPE) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.type, member.mode = size, kind, 0o755 if kind == tarfile.DIRTYPE else 0o644
    return member.tobuf(tarfile.GNU_FORMAT)


@dataclass
class _Chunk:
    saved: SavedChunk
    framing: TorchZip
    start: int  # of its data in the safetensors file
    written: list[Span] = field(default_factory=list)  # of its data

    @property
    def data_position(self) -> int:
        return self.saved.position + len(self.framing.head)


def _chunks(weights: WeightFile) -> Iterator[_Chunk]:
    """In the order in which the writer gives their bytes. Layers, and then experts, are stacked along leading axes."""
    position, framing_of, offsets = 0, cache(TorchZip), weights.layout[1]
    for name in sorted(weights.tensors, key=offsets.__getitem__):
        tensor, numbers = weights.tensors[name], [int(number[:-1]) for number in _NUMBERED.findall(name)]
        key = "model." + _NUMBERED.sub("", name).replace("experts.", "experts.experts.")
        height, *inner = tensor.shape
        for rows in cut(range(height), max(1, _CHUNK_BYTES * height // tensor.size)):
            corner, sizes = (*numbers, rows.start, *(0 for _ in inner)), (*(1 for _ in numbers), len(rows), *inner)
            framing = framing_of(sizes, tensor.dtype)
            saved = SavedChunk(key, tensor.dtype, corner, sizes, position, framing.size)
            yield _Chunk(saved, framing, offsets[name] + rows.start * tensor.size // height)
            position += framing.size


class _DataFile(Sink):
    """Takes the bytes of a safetensors file, drops its header, and puts a zip around each chunk of the rest."""

    def __init__(self, archive: Sink, start: int, chunks: list[_Chunk]) -> None:
        self.is_sequential = archive.is_sequential
        self.written: list[Span] = []
        self._archive, self._start, self._chunks = archive, start, chunks
        self._starts = [chunk.start for chunk in chunks]

    def write(self, offset: int, block: bytes | Array) -> None:
        rest = np.frombuffer(block if offset else b"", np.uint8)
        while len(rest):
            chunk = self._chunks[bisect_right(self._starts, offset) - 1]
            start = offset - chunk.start
            length = min(len(rest), chunk.framing.data_size - start)
            if self.is_sequential and not start:
                self._write_head(chunk)
            self._archive.write(self._start + chunk.data_position + start, rest[:length])
            chunk.written.append(Span(start, length, crc32(rest[:length].data)))
            if self.is_sequential and start + length == chunk.framing.data_size:
                self._write_tail(chunk)
            offset, rest = offset + length, rest[length:]

    def finish(self, crc: int) -> None:
        """Where pieces come in any order, a chunk's checksum is known only now."""
        if not self.is_sequential:
            for chunk in self._chunks:
                self._write_head(chunk)
                self._write_tail(chunk)

    def _write_head(self, chunk: _Chunk) -> None:
        self._write_framing(chunk.saved.position, chunk.framing.head)

    def _write_tail(self, chunk: _Chunk) -> None:
        size = chunk.framing.data_size
        data = Span(chunk.data_position, size, sparse_crc(size, chunk.written))
        self.written.append(data)
        self._write_framing(data.start + size, chunk.framing.tail(data.crc))
        chunk.written.clear()

    def _write_framing(self, position: int, data: bytes) -> None:
        self._archive.write(self._start + position, data)
        self.written.append(Span(position, len(data), crc32(data)))
