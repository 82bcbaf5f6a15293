"""Write a .nemo archive: a plain tar around a torch_dist checkpoint, from start to end."""

import json
import re
import tarfile
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Protocol

from isal.isal_zlib import crc32, crc32_combine

from trtllm_export.base.options import Progress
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


class Stream(Protocol):
    def write(self, data: Any, /) -> int: ...


def write_nemo(
    archive: Stream,
    weights: WeightFile,
    small_files: dict[str, bytes],
    describe: Callable[[dict[str, tuple[int, int]]], dict[str, bytes]],
    progress: Progress | None,
) -> None:
    """`describe` gets the size and CRC-32 of every member, and gives the members to add last."""
    folder, chunks = weights.path, list(_chunks(weights))
    size, saved = sum(chunk.length for chunk, _ in chunks), [chunk for chunk, _ in chunks]
    archive.write(_header(".", 0, tarfile.DIRTYPE) + _header(f"./{folder}", 0, tarfile.DIRTYPE))
    archive.write(_header(f"./{folder}/{_DATA}", size))
    data_file = _DataFile(archive, [framing for _, framing in chunks])
    write_weights([weights], [data_file], lambda *_: None, progress)
    archive.write(bytes(-size % tarfile.BLOCKSIZE))
    small_files = small_files | {
        f"{folder}/.metadata": torch_dist_index(saved, _DATA),
        f"{folder}/common.pt": TorchZip().head + TorchZip().tail(0),
        f"{folder}/metadata.json": json.dumps(_BACKENDS).encode(),
    }
    records = {name: (len(data), crc32(data)) for name, data in small_files.items()}
    for name, data in (small_files | describe({f"{folder}/{_DATA}": (size, data_file.crc)} | records)).items():
        archive.write(_header(f"./{name}", len(data)) + data + bytes(-len(data) % tarfile.BLOCKSIZE))
    archive.write(bytes(2 * tarfile.BLOCKSIZE))


def _header(name: str, size: int, kind: bytes = tarfile.REGTYPE) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.type, member.mode = size, kind, 0o755 if kind == tarfile.DIRTYPE else 0o644
    return member.tobuf(tarfile.GNU_FORMAT)


def _chunks(weights: WeightFile) -> Iterator[tuple[SavedChunk, TorchZip]]:
    """In the order in which the writer gives their bytes. Layers, and then experts, are stacked along leading axes."""
    position, framing_of, offsets = 0, cache(TorchZip), weights.layout[1]
    for name in sorted(weights.tensors, key=offsets.__getitem__):
        tensor, numbers = weights.tensors[name], [int(number[:-1]) for number in _NUMBERED.findall(name)]
        key = "model." + _NUMBERED.sub("", name).replace("experts.", "experts.experts.")
        height, *inner = tensor.shape
        for rows in cut(range(height), max(1, _CHUNK_BYTES * height // tensor.size)):
            corner, sizes = (*numbers, rows.start, *(0 for _ in inner)), (*(1 for _ in numbers), len(rows), *inner)
            framing = framing_of(sizes, tensor.dtype)
            yield SavedChunk(key, tensor.dtype, corner, sizes, position, framing.size), framing
            position += framing.size


class _DataFile(Sink):
    """Takes the bytes of a safetensors file, drops its header, and puts a zip around each chunk of the rest."""

    is_sequential = True

    def __init__(self, archive: Stream, chunks: list[TorchZip]) -> None:
        self.archive, self.chunks = archive, deque(chunks)
        self.crc = 0  # of all that is written
        self._done = self._chunk_crc = 0  # of the first chunk's data

    def write(self, offset: int, block: bytes | Array) -> None:
        rest = memoryview(block if offset else b"").cast("B")  # type: ignore[arg-type]
        while rest:
            chunk = self.chunks[0]
            if not self._done:
                self._frame(chunk.head)
            piece, rest = rest[: chunk.data_size - self._done], rest[chunk.data_size - self._done :]
            self.archive.write(piece)
            self._done, self._chunk_crc = self._done + len(piece), crc32(piece, self._chunk_crc)
            if self._done == chunk.data_size:
                self.crc = crc32_combine(self.crc, self._chunk_crc, chunk.data_size)
                self._frame(self.chunks.popleft().tail(self._chunk_crc))
                self._done = self._chunk_crc = 0

    def _frame(self, data: bytes) -> None:
        self.archive.write(data)
        self.crc = crc32(data, self.crc)
