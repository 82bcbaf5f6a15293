"""The zip files that torch.save writes, anywhere within a larger file.

A distributed checkpoint holds one per chunk, so the framing is read here in three small reads instead of by `zipfile`.
"""

from __future__ import annotations

import struct
from functools import lru_cache
from typing import Any, NamedTuple

from isal.isal_zlib import crc32

from trtllm_export.base import limits
from trtllm_export.base.dtypes import DTYPES, dtype_called
from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.storage.blobs import Handle
from trtllm_export.storage.files import File
from trtllm_export.storage.pickles import Inert, is_inert, load_pickle, parsing
from trtllm_export.storage.tensors import Placement, Shape, Storage, StoredTensor, as_shape

ZIP_MAGIC = b"PK\x03\x04"
_LOCAL = struct.Struct("<4s22xHH")
_CENTRAL = struct.Struct("<4s6xH4xIIIHHH8xI")
_END = struct.Struct("<4s8xII2x")
_END64 = struct.Struct("<4s36xQQ4s16x")  # with the locator that follows it
_IN_EXTRA = 0xFFFFFFFF
_WINDOW = 1024  # a chunk's framing fits in this much at either end
_EXPECTED = "a file written by torch.save"
_SMALL = 256
_load_small = lru_cache(maxsize=64)(load_pickle)  # chunks of one shape have the same pickle


class _Member(NamedTuple):
    header: int
    size: int
    crc: int


def ends_of(file: File) -> list[File]:
    """All that opening a chunk's zip reads."""
    size = min(_WINDOW, file.size)
    return [file.part(0, size), file.part(file.size - size, size)]


def _read_ends(file: File) -> list[bytes]:
    size = min(_WINDOW, file.size)
    return file.peek_at([0, file.size - size], size)


class Framing(NamedTuple):
    """What zips of one length have in common if they begin alike. It spares parsing thousands of equal chunks."""

    head: bytes  # all that comes before the tensor's bytes
    size: int
    tail_size: int  # of all that comes after them
    crc_at: int  # from the zip's end, so below zero
    start: int
    strides: Shape

    def locate(self, file: File, offset: int) -> Placement | None:
        """Of the zip at `offset`, if it is one of these."""
        head, tail = _read_ends(file.part(offset, len(self.head) + self.size + self.tail_size))
        return self._placement(file, offset, head, tail)

    def read(self, file: File, offset: int, handle: Handle, out: memoryview) -> Placement | None:
        """Like `locate`, but the same system call fills `out` with the whole storage."""
        head, tail = bytearray(len(self.head)), bytearray(self.tail_size)
        count = handle.read_scattered(file.offset + offset, (head, out, tail))
        return self._placement(file, offset, head, tail) if count == len(head) + self.size + len(tail) else None

    def _placement(self, file: File, offset: int, head: bytes | bytearray, tail: bytes | bytearray) -> Placement | None:
        if not head.startswith(self.head):
            return None
        crc = int.from_bytes(tail[self.crc_at : self.crc_at + 4], "little")
        return Placement(Storage(file.part(offset + len(self.head), self.size), crc), self.start, self.strides)


class TorchFile:
    """`value` is what was saved, with each tensor left as a record that `tensor` turns into a lazy one."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._storages: dict[str, Storage] = {}
        self._head, self._tail = _read_ends(file)
        if not self._head.startswith(ZIP_MAGIC):
            file.refuse_lfs_pointer()
            raise damaged(file, f"It is not {_EXPECTED} since torch 1.6: it begins with {self._head[:8]!r}")
        with parsing(file, _EXPECTED):
            self._members = self._directory()
            # torch can be told to skip checksums, and then stores zeros.
            self._checksummed = self._members["data.pkl"].crc != 0
            if "byteorder" in self._members and self._members["byteorder"].size != len("little"):
                raise ExportError(f"{file} is big-endian", "Save it again on a little-endian machine.")
            pickled = self.read("data.pkl")
            self.value: Any = (_load_small if len(pickled) < _SMALL else load_pickle)(pickled)[0]

    def read(self, name: str) -> bytes:
        member = self._members[name]
        limits.check_limit(self.file, member.size, limits.INDEX_BYTES, f"bytes in {name}")
        data = self._bytes(self._data_start(member), member.size)
        if self._checksummed and crc32(data) != member.crc:
            raise damaged(self.file, f"The CRC-32 of its {name} is wrong")
        return data

    def tensor(self, record: Any, name: str) -> StoredTensor:
        with parsing(self.file, _EXPECTED):
            if is_inert(record, "_rebuild_parameter"):
                record = record.args[0]
            if not is_tensor(record):
                raise TypeError(f"{name} is no plain tensor")
            (_, storage_class, key, *_), start, shape, strides = record.args[:4]
            typed = record.name == "_rebuild_tensor_v2"
            spelling = storage_class.name if typed else record.args[6].name
            dtype = dtype_called("torch_storage", spelling) if typed else spelling
            if dtype is None or dtype not in DTYPES:
                raise ExportError(f"{name} in {self.file} has the unsupported type {spelling}")
            shape, (start, *strides) = as_shape(shape), as_shape((start, *strides))
            storage = self._storage(key)
            last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if all(shape) and (last + 1) * DTYPES[dtype].size > storage.file.size:
                raise damaged(self.file, f"{name} reaches beyond its {storage.file.size:,} stored bytes")
        return StoredTensor.whole(name, shape, dtype, Placement(storage, start, tuple(strides)), self.file)

    def framing(self, placement: Placement) -> Framing | None:
        """Of a zip that holds this one tensor. None unless its checksum can be found without doubt."""
        data, crc = placement.storage.file, placement.storage.crc
        start, spelled = data.offset - self.file.offset, (crc or 0).to_bytes(4, "little")
        crc_at = self._tail.rfind(spelled + data.size.to_bytes(8, "little")[:4] * 2)
        if not crc or crc_at < 0 or start > len(self._head) or self.file.size < 2 * _WINDOW:
            return None
        tail_size, crc_at = self.file.size - start - data.size, crc_at - len(self._tail)
        return Framing(self._head[:start], data.size, tail_size, crc_at, placement.start, placement.strides)

    def _storage(self, key: str) -> Storage:
        if key not in self._storages:
            member = self._members[f"data/{key}"]
            data = self.file.part(self._data_start(member), member.size)
            self._storages[key] = Storage(data, member.crc if self._checksummed else None)
        return self._storages[key]

    def _bytes(self, start: int, size: int) -> bytes:
        part = self.file.part(start, size)
        in_tail = start - (self.file.size - len(self._tail))
        if start + size <= len(self._head):
            return self._head[start : start + size]
        return self._tail[in_tail : in_tail + size] if in_tail >= 0 else part.peek(size)

    def _data_start(self, member: _Member) -> int:
        magic, name_length, extra_length = _LOCAL.unpack(self._bytes(member.header, _LOCAL.size))
        if magic != ZIP_MAGIC:
            raise ValueError("a member's header is missing")
        return int(member.header + _LOCAL.size + name_length + extra_length)

    def _directory(self) -> dict[str, _Member]:
        tail = self._tail
        if len(tail) < _END.size or not tail[-_END.size :].startswith(b"PK\x05\x06"):
            raise damaged(self.file, "It is truncated: its zip directory is missing")
        _, size, start = _END.unpack(tail[-_END.size :])
        if len(tail) >= _END.size + _END64.size:
            magic, size64, start64, locator = _END64.unpack(tail[-_END.size - _END64.size : -_END.size])
            if (magic, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
                size, start = size64, start64
        limits.check_limit(self.file, size, limits.INDEX_BYTES, "bytes in its zip directory")
        try:
            return _parse_directory(self._bytes(start, size))
        except struct.error as error:
            raise ValueError("its zip directory is cut short") from error


def _parse_directory(directory: bytes) -> dict[str, _Member]:
    members = {}
    position = 0
    while position < len(directory):
        magic, method, crc, packed, size, name_length, extra_length, comment_length, header = _CENTRAL.unpack_from(
            directory, position
        )
        if magic != b"PK\x01\x02" or method != 0:
            raise ValueError("a member is compressed, or the zip directory is corrupt")
        extra = position + _CENTRAL.size + name_length
        name = directory[position + _CENTRAL.size : extra].partition(b"/")[2].decode()
        if _IN_EXTRA in (size, packed, header):
            size, packed, header = _widen(directory[extra : extra + extra_length], (size, packed, header))
        members[name] = _Member(header, size, crc)
        position = extra + extra_length + comment_length
    return members


def _widen(extra: bytes, numbers: tuple[int, ...]) -> list[int]:
    """Numbers of 4 GiB and more stand in the zip64 extra field, in order."""
    kind, length = struct.unpack_from("<HH", extra)
    if kind != 1:
        return _widen(extra[4 + length :], numbers)
    wide = list(struct.unpack_from(f"<{numbers.count(_IN_EXTRA)}Q", extra, 4))
    return [wide.pop(0) if number == _IN_EXTRA else number for number in numbers]


def is_tensor(value: object) -> bool:
    return isinstance(value, Inert) and value.name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
