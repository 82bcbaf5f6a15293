"""The seam under `File`: one version of a file or object, and a handle that reads ranges of it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, ClassVar, NamedTuple

from trtllm_export.base.errors import ExportError


class FileChanged(ExportError):
    """A file is no longer the one that was first seen at its path."""


def changed_while_read(path: str) -> FileChanged:
    return FileChanged(
        f"{path} changed while it was being read",
        "It was written to, replaced or removed. Wait until nothing writes to it, then run the same command again.",
    )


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


class Version(NamedTuple):
    """Any write, rename or replacement alters it. The device is left out, since each NFS client numbers its own."""

    inode: int
    size: int
    modified: int
    changed: int  # unlike the time of modification, this one cannot be set back

    @staticmethod
    def of(file: int | str | os.PathLike[str]) -> Version:
        status = os.stat(file)
        return Version(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Handle(ABC):
    """An open blob, for one thread. If it gave bytes of another version, FileChanged is raised, by `close` at last."""

    __slots__ = ()

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes only at the blob's end."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview, horizon: int) -> bool:
        """Whether it filled `buffer`. It may read ahead as far as `horizon`."""

    def read_header(self, offset: int, size: int) -> bytes:
        """A `read` for hopping from one header of an archive to the next."""
        return self.read(offset, size)

    def read_scattered(self, offset: int, buffers: Sequence[bytearray | memoryview]) -> int:
        """How many bytes one step put into the buffers, each in turn. It may be none."""
        return 0

    @abstractmethod
    def close(self) -> None: ...


class Blob(ABC):
    """Equal blobs hold the same bytes."""

    __slots__ = ()
    path: str  # absolute, or a URL
    version: Version | str | None
    is_remote: ClassVar[bool] = False
    spool: Spool | None = None

    @property
    def origin(self) -> str:
        """The path or URL of the user's own file."""
        return self.spool.archive if self.spool else self.path

    @abstractmethod
    def open(self) -> Handle: ...

    @abstractmethod
    def is_unchanged(self) -> bool: ...


class Spool(NamedTuple):
    """The nameless scratch file into which an archive was expanded. It lasts as long as a File refers to it."""

    stream: IO[bytes]
    archive: str


@dataclass(frozen=True, slots=True)
class DiskBlob(Blob):
    path: str
    version: Version | None  # none for a spool, which is ours alone
    spool: Spool | None = field(default=None, repr=False)

    def open(self) -> Handle:
        try:
            return _Descriptor(self, os.open(self.path, os.O_RDONLY))
        except FileNotFoundError as error:
            raise changed_while_read(self.path) from error

    def is_unchanged(self) -> bool:
        return self.version is None or (os.path.exists(self.path) and Version.of(self.path) == self.version)


@dataclass(slots=True)
class _Descriptor(Handle):
    blob: DiskBlob
    number: int

    def read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self.number, size, offset)
        except OSError as error:
            raise named(error, self.blob.origin) from None

    def read_into(self, offset: int, buffer: memoryview, horizon: int) -> bool:
        try:
            while buffer and (count := os.preadv(self.number, [buffer], offset)):
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise named(error, self.blob.origin) from None
        return not buffer

    def read_scattered(self, offset: int, buffers: Sequence[bytearray | memoryview]) -> int:
        try:
            return os.preadv(self.number, buffers, offset)
        except OSError as error:
            raise named(error, self.blob.origin) from None

    def close(self) -> None:
        """One look after all the reads is enough, since a write marks the file before it alters a byte."""
        try:
            version = Version.of(self.number)
        except OSError as error:
            raise named(error, self.blob.origin) from None
        finally:
            os.close(self.number)
        if self.blob.version and version != self.blob.version:
            raise changed_while_read(self.blob.path)
