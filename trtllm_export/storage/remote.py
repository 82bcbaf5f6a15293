"""Objects in a store as blobs and folders. Each read is a request for a range of one pinned version."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import attrgetter
from typing import ClassVar, NamedTuple, Protocol

from trtllm_export.storage.blobs import Blob, Handle
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.requests import StoreError, concurrently

LONGEST_REQUEST = 8 << 20
_FRAMING = 2048  # the most that lies between two members of a tar. No wider gap is fetched, so no tensor that is unused
_MOST_GUESSES = 1024
_SHORT_READS = 5


class Store(Protocol):
    def fetch(self, blob: RemoteBlob, start: int, stop: int) -> memoryview:
        """One request, whose answer may be short. Raises FileChanged if that version is gone."""

    def is_current(self, blob: RemoteBlob) -> bool: ...

    def children(self, prefix: str) -> dict[str, File | None]:
        """What lies directly under a prefix that is empty or ends in '/'. None stands for a folder."""


@dataclass(frozen=True, slots=True)
class RemoteBlob(Blob):
    path: str
    version: str  # the ETag, or the commit
    size: int
    store: Store = field(compare=False, repr=False)
    key: str = field(compare=False, repr=False)
    is_remote: ClassVar[bool] = True

    def open(self) -> Handle:
        return _RemoteHandle(self)

    def is_unchanged(self) -> bool:
        return self.store.is_current(self)

    def as_file(self) -> File:
        return File(self.path, self, 0, self.size)


class _Piece(NamedTuple):
    start: int
    data: memoryview


_Pieces = list[_Piece]  # in order
_prefetched: ContextVar[tuple[dict[Blob, _Pieces], ...]] = ContextVar("prefetched", default=())


def _fetch_piece(request: tuple[RemoteBlob, range]) -> _Piece:
    blob, wanted = request
    for _ in range(_SHORT_READS):
        if len(data := blob.store.fetch(blob, wanted.start, wanted.stop)) == len(wanted):
            return _Piece(wanted.start, data)
    raise StoreError(
        f"{blob.path} could not be read",
        f"{len(wanted):,} bytes were asked for {_SHORT_READS} times, and {len(data):,} came. Check any proxy between.",
    )


def _coalesced(ranges: Iterable[range]) -> Iterator[range]:
    runs: list[range] = []
    for wanted in sorted(filter(None, ranges), key=attrgetter("start")):
        if runs and wanted.start <= runs[-1].stop + _FRAMING:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, wanted.stop))
        else:
            runs.append(wanted)
    return (run[start : start + LONGEST_REQUEST] for run in runs for start in range(0, len(run), LONGEST_REQUEST))


def _fetch(wanted: dict[RemoteBlob, list[range]]) -> dict[Blob, _Pieces]:
    requests = [(blob, run) for blob, ranges in wanted.items() for run in _coalesced(ranges)]
    pieces: dict[Blob, _Pieces] = defaultdict(list)
    for (blob, _), piece in zip(requests, concurrently(_fetch_piece, requests), strict=True):
        pieces[blob].append(piece)
    return pieces


def _held(blob: Blob, offset: int, size: int, own: _Pieces) -> list[memoryview] | None:
    """Those bytes, if all of them have been fetched already."""
    for pieces in (own, *(layer.get(blob, []) for layer in _prefetched.get())):
        found, position = [], offset
        for index in range(max(0, bisect_right(pieces, offset, key=attrgetter("start")) - 1), len(pieces)):
            start, data = pieces[index]
            if not start <= position < start + len(data):
                break
            found.append(data[position - start : offset + size - start])
            position += len(found[-1])
            if position == offset + size:
                return found
    return None


@contextmanager
def prefetched(files: Iterable[File], limit: int) -> Iterator[None]:
    """Fetch the remote ones among `files` at once, up to `limit` bytes, for this thread's reads in the block."""
    wanted: dict[RemoteBlob, list[range]] = defaultdict(list)
    for file in dict.fromkeys(files):
        blob = file.blob
        if isinstance(blob, RemoteBlob) and file.size <= limit and not _held(blob, file.offset, file.size, []):
            wanted[blob].append(range(file.offset, file.offset + file.size))
            limit -= file.size
    token = _prefetched.set((*_prefetched.get(), _fetch(wanted)))
    try:
        yield
    finally:
        _prefetched.reset(token)


class _RemoteHandle(Handle):
    def __init__(self, blob: RemoteBlob) -> None:
        self._blob = blob
        self._pieces: _Pieces = []  # of the last fetch
        self._position = self._run = 0  # where the last read ended, and how many bytes in a row led up to there
        self._header = self._stride = 0  # the last header that was fetched, and its distance from the one before
        self._guesses = 1

    def _take(self, offset: int, size: int, ranges: Iterable[range]) -> list[memoryview]:
        """Fetches `ranges`, which cover those bytes, unless the bytes are here."""
        if not size:
            return []
        if found := _held(self._blob, offset, size, self._pieces):
            return found
        self._pieces = []  # before more memory is taken
        self._pieces = _fetch({self._blob: [run[: max(0, self._blob.size - run.start)] for run in ranges]})[self._blob]
        return _held(self._blob, offset, size, self._pieces) or []

    def read(self, offset: int, size: int) -> bytes:
        size = max(0, min(size, self._blob.size - offset))
        return b"".join(self._take(offset, size, [range(offset, offset + size)]))

    def read_into(self, offset: int, buffer: memoryview, horizon: int) -> bool:
        """The longer a run of reads, the further it reads ahead."""
        size = len(buffer)
        self._run = self._run if offset == self._position else 0
        ahead = range(offset, min(horizon, offset + max(size, min(4 * self._run, LONGEST_REQUEST))))
        self._position, self._run = offset + size, self._run + size
        for data in self._take(offset, size, [ahead]):
            buffer[: len(data)] = data
            buffer = buffer[len(data) :]
        return not buffer

    def read_header(self, offset: int, size: int) -> bytes:
        size = max(0, min(size, self._blob.size - offset))
        return b"".join(self._take(offset, size, self._likely_headers(offset, max(size, _FRAMING))))

    def _likely_headers(self, offset: int, size: int) -> Iterator[range]:
        """A tensor's chunks have one size, so after two equal hops the next ones are guessed, more each time."""
        stride = offset - self._header
        self._guesses = min(4 * self._guesses, _MOST_GUESSES) if stride == self._stride > 0 else 1
        self._stride = stride
        for guess in range(self._guesses):
            self._header = offset + guess * stride
            yield range(self._header, self._header + size)

    def close(self) -> None:
        self._pieces = []


class RemoteFolder(Folder):
    """Listed once, when it is first looked into. That pins the version of each object."""

    def __init__(self, label: str, store: Store, prefix: str) -> None:
        self.label, self.store, self.prefix = label, store, prefix
        self._listed: dict[str, File | RemoteFolder] | None = None

    @property
    def _children(self) -> dict[str, File | RemoteFolder]:
        if self._listed is None:  # before Python 3.12, cached_property would list only one folder at a time
            self._listed = {
                name: file or RemoteFolder(f"{self.label}/{name}", self.store, f"{self.prefix}{name}/")
                for name, file in self.store.children(self.prefix).items()
            }
        return self._listed

    def names(self) -> list[str]:
        return sorted(self._children)

    def _find(self, parts: list[str]) -> File | RemoteFolder | None:
        child = self._children.get(parts[0])
        if len(parts) == 1:
            return child
        return child._find(parts[1:]) if isinstance(child, RemoteFolder) else None

    def _file(self, parts: list[str]) -> File | None:
        return found if isinstance(found := self._find(parts), File) else None

    def _folder(self, parts: list[str]) -> Folder | None:
        return found if isinstance(found := self._find(parts), Folder) else None
