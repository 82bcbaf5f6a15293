"""CRC-32 of a file whose pieces pass by in any order, on any thread."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import NamedTuple

from isal.isal_zlib import crc32, crc32_combine

from trtllm_export.base.errors import damaged
from trtllm_export.storage.files import File
from trtllm_export.storage.tensors import Storage

_BLOCK = 1 << 20


class Span(NamedTuple):
    start: int
    size: int
    crc: int


def add_span(spans: list[Span], start: int, size: int, crc: int) -> None:
    if spans and (last := spans[-1]).start + last.size == start:
        spans[-1] = Span(last.start, last.size + size, crc32_combine(last.crc, crc, size))
    else:
        spans.append(Span(start, size, crc))


def merged_spans(spans: Iterable[Span]) -> list[Span]:
    """In order, with neighbours joined. Of two that overlap, the second is dropped."""
    merged: list[Span] = []
    for span in sorted(spans):
        if not merged or span.start >= merged[-1].start + merged[-1].size:
            add_span(merged, *span)
    return merged


def file_crc(file: File, known: Iterable[Span] = ()) -> int:
    """Only the bytes that no known span covers are read."""
    return _joined(file.size, known, lambda start, size, crc: _continue_crc(file.part(start, size), crc))


def sparse_crc(size: int, known: Iterable[Span]) -> int:
    """Of a file that holds zeros wherever no known span lies."""
    return _joined(size, known, _continue_with_zeros)


def _joined(size: int, known: Iterable[Span], over_gap: Callable[[int, int, int], int]) -> int:
    position = crc = 0
    for span in [*sorted(known), Span(size, 0, 0)]:
        if span.start >= position:
            if span.start > position:
                crc = over_gap(position, span.start - position, crc)
            crc, position = crc32_combine(crc, span.crc, span.size), span.start + span.size
    return crc


def _continue_with_zeros(start: int, size: int, crc: int) -> int:
    for done in range(0, size, _BLOCK):
        crc = crc32(bytes(min(_BLOCK, size - done)), crc)
    return crc


def _continue_crc(file: File, crc: int) -> int:
    buffer = memoryview(bytearray(min(_BLOCK, file.size)))
    with closing(file.open()) as handle:
        for start in range(0, file.size, _BLOCK):
            block = buffer[: file.size - start]
            file.read_into(handle, start, block)
            crc = crc32(block, crc)
    return crc


def verify_storage(storage: Storage, name: str, known: Iterable[Span] = ()) -> None:
    """Compare with the stored checksum, once. `name` is a tensor that lies in the storage."""
    if storage.crc is None or storage.verified:
        return
    found = file_crc(storage.file, known)
    if found != storage.crc:
        raise damaged(storage.file, f"The CRC-32 of {name} is {found:08x}, but {storage.crc:08x} was stored with it")
    storage.verified = True
