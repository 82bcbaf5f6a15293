"""Tell when a file changes under us, so that a result never mixes two versions of its source."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from trtllm_export.base.errors import ExportError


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


class FileChanged(ExportError):
    """A file is no longer the one that was first seen at its path."""


def changed_while_read(path: str) -> FileChanged:
    return FileChanged(
        f"{path} changed while it was being read",
        "It was written to, replaced or removed. Wait until nothing writes to it, then run the same command again.",
    )


class Versions:
    """The files that a command has read, each as it was at first."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, Version]] = set()

    @contextmanager
    def watching(self) -> Iterator[Versions]:
        """Note each file that this thread reads in the block, and at its end refuse if one has changed."""
        token = _watchers.set((*_watchers.get(), self))
        try:
            yield self
        except Exception:
            self.check()  # a change is the likelier cause of whatever went wrong
            raise
        finally:
            _watchers.reset(token)
        self.check()

    def check(self) -> None:
        for path, version in self._seen:
            if not os.path.exists(path) or Version.of(path) != version:
                raise changed_while_read(path)


_watchers: ContextVar[tuple[Versions, ...]] = ContextVar("watchers", default=())


def watch(path: str | os.PathLike[str], version: Version | None = None) -> None:
    """Count a file as read. `File` does so itself; call this before another library reads one by its path."""
    for watcher in _watchers.get():
        watcher._seen.add((os.path.abspath(path), version or Version.of(path)))
