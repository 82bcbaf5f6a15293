"""Files and folders that read alike whether they lie on disk, in a store or inside an archive."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.base.limits import check_limit
from trtllm_export.storage.blobs import Blob, DiskBlob, Handle, Version
from trtllm_export.storage.requests import concurrently
from trtllm_export.storage.versions import watch

LFS_POINTER = b"version https://git-lfs.github.com/spec/"
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class File:
    """A range of bytes in a real file or an object."""

    label: str  # for messages
    blob: Blob
    offset: int
    size: int

    def __str__(self) -> str:
        return self.label

    @staticmethod
    def at(path: Path) -> File:
        version = Version.of(path)
        return File(str(path), DiskBlob(os.path.abspath(path), version), 0, version.size)

    def member(self, label: str, offset: int, size: int) -> File:
        """Another range of the same blob."""
        return File(label, self.blob, offset, size)

    def part(self, start: int, size: int) -> File:
        if start < 0 or size < 0 or start + size > self.size:
            self.refuse_lfs_pointer()
            raise damaged(self, f"It is truncated: bytes {start:,} to {start + size:,} are needed, of {self.size:,}")
        return self.member(self.label, self.offset + start, size)

    def open(self) -> Handle:
        """For `read_into`. The caller closes it."""
        watch(self.blob)
        return self.blob.open()

    def read_into(self, handle: Handle, start: int, buffer: memoryview) -> None:
        """Fill `buffer`, from the version of the file that was first seen."""
        if not handle.read_into(self.offset + start, buffer, self.offset + self.size):
            raise damaged(self, "It was truncated while being read")

    def peek(self, size: int) -> bytes:
        """Up to `size` bytes from the start."""
        return self.peek_at([0], min(size, self.size))[0]

    def peek_at(self, starts: Sequence[int], size: int) -> list[bytes]:
        handle = self.open()
        try:
            pieces = [handle.read(self.offset + start, size) for start in starts]
        finally:
            handle.close()
        if min(map(len, pieces)) < size:
            raise damaged(self, "It was truncated while being read")
        return pieces

    def read(self, limit: int) -> bytes:
        """The whole file, which must not be larger than `limit`."""
        check_limit(self, self.size, limit, "bytes")
        self.refuse_lfs_pointer()
        return self.peek(self.size)

    def refuse_lfs_pointer(self) -> None:
        if self.size < 1024 and self.peek(len(LFS_POINTER)) == LFS_POINTER:
            raise ExportError(
                f"{self} is a Git LFS pointer, not the file itself", "Run `git lfs pull` in its repository."
            )


def read_each(read: Callable[[File], Result], files: Sequence[File]) -> list[Result]:
    """Like `map`, but remote files are read side by side."""
    return concurrently(read, files) if any(file.blob.is_remote for file in files) else list(map(read, files))


class Folder(ABC):
    """Names are relative and use '/'. One that leads outside the folder names nothing."""

    label: str

    def __str__(self) -> str:
        return self.label

    @abstractmethod
    def names(self) -> list[str]:
        """The files and folders directly inside, sorted."""

    @abstractmethod
    def _file(self, parts: list[str]) -> File | None: ...

    @abstractmethod
    def _folder(self, parts: list[str]) -> Folder | None: ...

    def file(self, name: str) -> File | None:
        parts = path_parts(name)
        return self._file(parts) if parts else None

    def folder(self, name: str) -> Folder | None:
        parts = path_parts(name)
        return self._folder(parts) if parts else None

    def require(self, name: str, advice: str = "Copy or download the checkpoint again.") -> File:
        file = self.file(name)
        if file is None:
            raise ExportError(f"{self} lacks {name}", advice)
        return file


def path_parts(name: str) -> list[str] | None:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    return None if name.startswith("/") or ".." in parts or "\0" in name else parts


class DiskFolder(Folder):
    """Symbolic links are followed: the hub's cache is made of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.label = str(path)

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def _file(self, parts: list[str]) -> File | None:
        path = self.path.joinpath(*parts)
        return File.at(path) if os.path.isfile(path) else None

    def _folder(self, parts: list[str]) -> Folder | None:
        path = self.path.joinpath(*parts)
        return DiskFolder(path) if os.path.isdir(path) else None
