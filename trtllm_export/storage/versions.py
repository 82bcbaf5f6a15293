"""Tell when a file changes under us, so that a result never mixes two versions of its source."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from trtllm_export.storage.blobs import Blob, changed_while_read
from trtllm_export.storage.requests import StoreError, concurrently


class Versions:
    """The files that a command has read, each as it was at first."""

    def __init__(self) -> None:
        self._seen: set[Blob] = set()

    @contextmanager
    def watching(self) -> Iterator[Versions]:
        """Note each file that this thread reads in the block, and at its end refuse if one has changed."""
        token = _watchers.set((*_watchers.get(), self))
        try:
            yield self
        except StoreError:
            raise
        except Exception:
            self.check()  # a change is the likelier cause of whatever went wrong
            raise
        finally:
            _watchers.reset(token)
        self.check()

    def check(self) -> None:
        concurrently(_check, [blob for blob in self._seen if blob.is_remote])
        for blob in self._seen:
            if not blob.is_remote:
                _check(blob)


def _check(blob: Blob) -> None:
    if not blob.is_unchanged():
        raise changed_while_read(blob.path)


_watchers: ContextVar[tuple[Versions, ...]] = ContextVar("watchers", default=())


def watch(blob: Blob) -> None:
    """Count a blob as read. `File` does so itself; call this before another thread or library reads one."""
    if blob.version:
        for watcher in _watchers.get():
            watcher._seen.add(blob)
