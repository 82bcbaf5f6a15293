"""Write a .nemo archive: a plain tar around a torch_dist checkpoint, one chunk in memory at a time."""

import io
import json
import pickle
import re
import tarfile
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from isal.isal_zlib import crc32
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from trtllm_export.base.options import Progress
from trtllm_export.stream.bands import cut
from trtllm_export.stream.memory import read_planned_bits
from trtllm_export.targets.plan import PlannedTensor, WeightFile

_CHUNK_BYTES = 64 << 20
_DATA = "__0_0.distcp"
_BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_NUMBERED = re.compile(r"(?<=\blayers\.)\d+\.|(?<=\bexperts\.)\d+\.")


class Stream(Protocol):
    def write(self, data: bytes, /) -> int: ...


def write_nemo(
    archive: Stream,
    weights: WeightFile,
    small_files: dict[str, bytes],
    describe: Callable[[dict[str, tuple[int, int]]], dict[str, bytes]],
    progress: Progress | None,
) -> None:
    """`describe` gets the size and CRC-32 of every member, and gives the members to add last."""
    folder = weights.path
    archive.write(_header(".", 0, tarfile.DIRTYPE) + _header(f"./{folder}", 0, tarfile.DIRTYPE))
    size = sum(_saved_size(chunk.sizes, chunk.tensor.dtype) for chunk in _chunks(weights))
    archive.write(_header(f"./{folder}/{_DATA}", size))
    index, record = _write_chunks(archive, weights, progress)
    assert record[0] == size
    archive.write(bytes(-size % tarfile.BLOCKSIZE))
    small_files = small_files | {
        f"{folder}/.metadata": pickle.dumps(index, protocol=4),
        f"{folder}/common.pt": _saved({}),
        f"{folder}/metadata.json": json.dumps(
            _BACKENDS | {"common_backend": "torch", "common_backend_version": 1}
        ).encode(),
    }
    records = {name: (len(data), crc32(data)) for name, data in small_files.items()}
    for name, data in (small_files | describe({f"{folder}/{_DATA}": record} | records)).items():
        archive.write(_header(f"./{name}", len(data)) + data + bytes(-len(data) % tarfile.BLOCKSIZE))
    archive.write(bytes(2 * tarfile.BLOCKSIZE))


def _header(name: str, size: int, kind: bytes = tarfile.REGTYPE) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.type, member.mode = size, kind, 0o755 if kind == tarfile.DIRTYPE else 0o644
    return member.tobuf(tarfile.GNU_FORMAT)


def _saved(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


@cache
def _saved_size(sizes: torch.Size, dtype: str) -> int:
    """A member's header comes before its data, and an upload cannot go back to it."""
    counter = _Counter()
    torch.save(torch.empty(sizes, dtype=getattr(torch, dtype)), counter)
    return counter.size


class _Counter(io.BytesIO):
    size = 0

    def write(self, data: Any) -> int:
        self.size += len(data)
        return len(data)


class _Chunk(NamedTuple):
    key: str
    tensor: PlannedTensor
    rows: range
    numbers: list[int]  # of its layer and expert

    @property
    def offsets(self) -> torch.Size:
        return torch.Size([*self.numbers, self.rows.start, *(0 for _ in self.tensor.shape[1:])])

    @property
    def sizes(self) -> torch.Size:
        return torch.Size([*(1 for _ in self.numbers), len(self.rows), *self.tensor.shape[1:]])


def _chunks(weights: WeightFile) -> Iterator[_Chunk]:
    """Layers, and then experts, are stacked along leading axes."""
    for name, tensor in weights.tensors.items():
        numbers = [int(number[:-1]) for number in _NUMBERED.findall(name)]
        key = "model." + _NUMBERED.sub("", name).replace("experts.", "experts.experts.")
        for rows in cut(range(tensor.shape[0]), max(1, _CHUNK_BYTES * tensor.shape[0] // tensor.size)):
            yield _Chunk(key, tensor, rows, numbers)


def _write_chunks(
    archive: Stream, weights: WeightFile, progress: Progress | None
) -> tuple[metadata.Metadata, tuple[int, int]]:
    entries: dict[str, metadata.TensorStorageMetadata] = {}
    places = {}
    position = crc = 0
    for chunk in _chunks(weights):
        key, tensor, rows, numbers = chunk
        offsets, sizes, dtype = chunk.offsets, chunk.sizes, getattr(torch, tensor.dtype)
        entry = entries.setdefault(
            key, metadata.TensorStorageMetadata(metadata.TensorProperties(dtype), torch.Size(), [])
        )
        entry.size = torch.Size([*(number + 1 for number in numbers), *tensor.shape])  # the last of them settles it
        blob = _saved(torch.frombuffer(read_planned_bits(tensor, rows).data.cast("B"), dtype=dtype).view(sizes))
        places[metadata.MetadataIndex(key, offsets, len(entry.chunks))] = _StorageInfo(_DATA, position, len(blob))
        entry.chunks.append(metadata.ChunkStorageMetadata(offsets, sizes))
        if progress:
            progress(min(position, weights.size), weights.size)
        position, crc = position + archive.write(blob), crc32(blob, crc)
    index = metadata.Metadata(dict(entries), planner_data={key: (key,) for key in entries}, storage_data=places)
    return index, (position, crc)
