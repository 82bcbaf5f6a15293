"""Write a .nemo archive: a plain tar around a torch_dist checkpoint, one chunk in memory at a time."""

import io
import json
import pickle
import re
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from isal.isal_zlib import crc32
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from trtllm_export.base.options import Progress
from trtllm_export.stream.bands import cut
from trtllm_export.stream.memory import read_planned_bits
from trtllm_export.targets.plan import WeightFile

_CHUNK_BYTES = 64 << 20
_DATA = "__0_0.distcp"
_BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_NUMBERED = re.compile(r"(?<=\blayers\.)\d+\.|(?<=\bexperts\.)\d+\.")


def write_nemo(
    path: Path,
    weights: WeightFile,
    small_files: dict[str, bytes],
    describe: Callable[[dict[str, tuple[int, int]]], dict[str, bytes]],
    progress: Progress | None,
) -> None:
    """`describe` gets the size and CRC-32 of every member, and gives the members to add last."""
    folder = weights.path
    with open(path, "wb") as archive:
        archive.write(_header(".", 0, tarfile.DIRTYPE) + _header(f"./{folder}", 0, tarfile.DIRTYPE))
        with _member_of_unknown_size(archive, f"{folder}/{_DATA}"):
            index, record = _write_chunks(archive, weights, progress)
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
    return member.tobuf(tarfile.GNU_FORMAT)  # whose length does not depend on the size


@contextmanager
def _member_of_unknown_size(archive: BinaryIO, name: str) -> Iterator[None]:
    place = archive.tell()
    start = place + archive.write(_header(f"./{name}", 0))
    yield
    size = archive.tell() - start
    archive.write(bytes(-size % tarfile.BLOCKSIZE))
    archive.seek(place)
    archive.write(_header(f"./{name}", size))
    archive.seek(0, io.SEEK_END)


def _saved(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _write_chunks(
    archive: BinaryIO, weights: WeightFile, progress: Progress | None
) -> tuple[metadata.Metadata, tuple[int, int]]:
    """Layers, and then experts, are stacked along leading axes."""
    entries: dict[str, metadata.TensorStorageMetadata] = {}
    places = {}
    position = crc = 0
    for name, tensor in weights.tensors.items():
        numbers = [int(number[:-1]) for number in _NUMBERED.findall(name)]
        key = "model." + _NUMBERED.sub("", name).replace("experts.", "experts.experts.")
        dtype = getattr(torch, tensor.dtype)
        entry = entries.setdefault(
            key, metadata.TensorStorageMetadata(metadata.TensorProperties(dtype), torch.Size(), [])
        )
        entry.size = torch.Size([*(number + 1 for number in numbers), *tensor.shape])  # the last of them settles it
        for rows in cut(range(tensor.shape[0]), max(1, _CHUNK_BYTES * tensor.shape[0] // tensor.size)):
            offsets = torch.Size([*numbers, rows.start, *(0 for _ in tensor.shape[1:])])
            sizes = torch.Size([*(1 for _ in numbers), len(rows), *tensor.shape[1:]])
            blob = _saved(torch.frombuffer(read_planned_bits(tensor, rows).data.cast("B"), dtype=dtype).view(sizes))
            places[metadata.MetadataIndex(key, offsets, len(entry.chunks))] = _StorageInfo(_DATA, position, len(blob))
            entry.chunks.append(metadata.ChunkStorageMetadata(offsets, sizes))
            if progress:
                progress(min(position, weights.size), weights.size)
            position, crc = position + archive.write(blob), crc32(blob, crc)
    index = metadata.Metadata(dict(entries), planner_data={key: (key,) for key in entries}, storage_data=places)
    return index, (position, crc)
