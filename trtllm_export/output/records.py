"""Know files by their content: checksums, digests, and the records that hold them."""

import hashlib
import json
from collections.abc import Iterator, Sequence

import msgspec
from isal.isal_zlib import crc32

from trtllm_export.base import limits
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.places import Place, entry_at
from trtllm_export.stream.checking import file_checksums

_RECORD_START = b'{"format_version":'
_DEEPEST = 6  # folders; links may form a loop


class FileRecord(msgspec.Struct):
    size: int
    crc32: str  # eight hexadecimal digits

    @staticmethod
    def of(size: int, crc: int) -> "FileRecord":
        return FileRecord(size, f"{crc:08x}")


def record_of(data: bytes) -> FileRecord:
    return FileRecord.of(len(data), crc32(data))


def records_of(files: Sequence[File]) -> list[FileRecord]:
    return [FileRecord.of(file.size, crc) for file, crc in zip(files, file_checksums(files), strict=True)]


class Checksums:
    """Compares files with their records, and reads each version of a file only once."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, int], FileRecord] = {}

    def of(self, file: File) -> FileRecord:
        blob = file.blob
        key = blob if blob.is_remote else blob.version, file.offset  # on disk, it may have moved with its folder
        if blob.version is None or key not in self._known:
            (self._known[key],) = records_of([file])
        return self._known[key]

    def difference(self, file: File | None, record: FileRecord) -> str | None:
        """The rest of a sentence about the file, or None if it is as it was written."""
        if file is None:
            return "is missing"
        if file.size != record.size:
            return f"has {file.size:,} bytes, but was written with {record.size:,}"
        found = self.of(file).crc32
        return f"has the CRC-32 {found}, but was written with {record.crc32}" if found != record.crc32 else None


def is_cut(record: File | Place) -> bool:
    """Whether this is what a crash or a full disk leaves of one of our JSON records: nothing, zeros, or its start.

    An empty object counts too, since it holds nothing that could be lost.
    """
    file = record if isinstance(record, File) else entry_at(record)
    if not isinstance(file, File):
        return False
    data = file.peek(limits.CONFIG_BYTES)
    start = b"".join(data[:64].split()).rstrip(b"\0")
    if not start.startswith(_RECORD_START):
        return _RECORD_START.startswith(start) or data.strip() == b"{}"
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return True
    return False


def fingerprint(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def walk(folder: Folder, depth: int = _DEEPEST) -> Iterator[tuple[str, File]]:
    """Every file, by its relative path. Hidden folders, such as .git and .cache, are no part of a model."""
    for name in folder.names():
        if file := folder.file(name):
            yield name, file
        elif depth and not name.startswith(".") and (inner := folder.folder(name)):
            yield from ((f"{name}/{path}", file) for path, file in walk(inner, depth - 1))
