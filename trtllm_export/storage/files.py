"""Files and folders that read alike whether they lie on disk or inside an archive."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.base.limits import check_limit
from trtllm_export.storage.versions import Version, changed_while_read, watch

LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def named(error: OSError, path: str | os.PathLike[str]) -> OSError:
    """The system names no file in an error from a descriptor."""
    if error.errno is not None and not isinstance(error.filename, str | bytes | os.PathLike):
        error.filename = os.fspath(path)
    return error


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """A system error in the block that names no file is about `path`."""
    try:
        yield
    except OSError as error:
        named(error, path)
        raise


class Spool(NamedTuple):
    """The nameless scratch file into which an archive was expanded. It lasts as long as a File refers to it."""

    stream: IO[bytes]
    archive: str


@dataclass(frozen=True, slots=True)
class File:
    """A range of bytes in a real file."""

    label: str  # for messages
    path: str
    offset: int
    size: int
    spool: Spool | None = field(default=None, compare=False, repr=False)
    version: Version | None = field(default=None, compare=False, repr=False)  # none for a spool, which is ours alone

    def __str__(self) -> str:
        return self.label

    @property
    def origin(self) -> str:
        """The path of the user's own file."""
        return self.spool.archive if self.spool else self.path

    @staticmethod
    def at(path: Path) -> File:
        version = Version.of(path)
        return File(str(path), os.path.abspath(path), 0, version.size, None, version)

    def member(self, label: str, offset: int, size: int) -> File:
        """Another range of the same real file."""
        return File(label, self.path, offset, size, self.spool, self.version)

    def part(self, start: int, size: int) -> File:
        if start < 0 or size < 0 or start + size > self.size:
            self.refuse_lfs_pointer()
            raise damaged(self, f"It is truncated: bytes {start:,} to {start + size:,} are needed, of {self.size:,}")
        return self.member(self.label, self.offset + start, size)

    def watch(self) -> None:
        if self.version:
            watch(self.path, self.version)

    def open(self) -> int:
        """A descriptor for `read_into`, which the caller closes."""
        self.watch()
        try:
            return os.open(self.path, os.O_RDONLY)
        except FileNotFoundError as error:
            raise changed_while_read(self.path) from error

    def read_into(self, descriptor: int, start: int, buffer: memoryview) -> None:
        """Fill `buffer`, from the version of the file that was first seen."""
        try:
            while buffer and (count := os.preadv(descriptor, [buffer], self.offset + start)):
                buffer, start = buffer[count:], start + count
            self._check_read(descriptor, is_whole=not buffer)
        except OSError as error:
            raise named(error, self.origin) from None

    def peek(self, size: int) -> bytes:
        """Up to `size` bytes from the start."""
        wanted, descriptor = min(size, self.size), self.open()
        try:
            data = os.pread(descriptor, wanted, self.offset)
            self._check_read(descriptor, is_whole=len(data) == wanted)
        except OSError as error:
            raise named(error, self.origin) from None
        finally:
            os.close(descriptor)
        return data

    def _check_read(self, descriptor: int, is_whole: bool) -> None:
        """After the read, since a write marks the file before it alters a byte."""
        if self.version and Version.of(descriptor) != self.version:
            raise changed_while_read(self.path)
        if not is_whole:
            raise damaged(self, "It was truncated while being read")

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
