"""The headers of a tar archive, in its ustar, GNU and pax dialects.

`tarfile` is several times slower, and reads a header of any size. A zarr checkpoint has a member for each chunk.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from trtllm_export.base import limits

BLOCK = 512
_HEADER = struct.Struct("100s24x12s12x8sc100s6s82x155s12x")
_CHECKSUM = slice(148, 156)
_ADLER_MODULUS = 65521
_USTAR = b"ustar\0"
_END = bytes(BLOCK)
_PAX, _GLOBAL_PAX = (b"x", b"X"), b"g"
_GNU_ATTRIBUTES = {b"L": b"path", b"K": b"linkpath"}
_MOST_EXTENSIONS = 8  # before one member
_MOST_ATTRIBUTES = 256  # in one of them

Kind = Literal["file", "hard link", "symbolic link", "sparse file", "other"]
_KINDS: dict[bytes, Kind] = {b"1": "hard link", b"2": "symbolic link", b"S": "sparse file"}
_KINDS |= dict.fromkeys((b"0", b"\0", b"7"), "file")
_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")  # links, devices, folders and pipes


class Member(NamedTuple):
    name: str
    kind: Kind
    offset: int  # of its data
    size: int
    link: str


def read_members(read: Callable[[int, int], bytes]) -> Iterator[Member]:
    """`read` takes an offset and a size. Raises ValueError at a header that is cut or garbled."""
    position, extensions = 0, 0
    attributes: dict[bytes, bytes] = {}  # of the next member
    while (block := read(position, BLOCK)) != _END:
        if len(block) < BLOCK or not _checksum_holds(block):
            raise ValueError(f"there is no header at byte {position:,}")
        name, size_field, _, flag, link, magic, prefix = _HEADER.unpack(block)
        size, position = _number(size_field), position + BLOCK
        if flag in _PAX or flag in _GNU_ATTRIBUTES or flag == _GLOBAL_PAX:
            extensions += 1
            if size > limits.ARCHIVE_HEADER_BYTES or extensions > _MOST_EXTENSIONS:
                raise ValueError(f"the header before byte {position:,} is too long")
            data = read(position, size)
            if flag in _PAX:
                attributes |= _pax_attributes(data)
            elif flag in _GNU_ATTRIBUTES:
                attributes[_GNU_ATTRIBUTES[flag]] = data
        else:
            if magic == _USTAR and prefix[0]:
                name = prefix.partition(b"\0")[0] + b"/" + name
            path, kind = _text(attributes.get(b"path", name)), _KINDS.get(flag, "other")
            size = 0 if flag in _WITHOUT_DATA else int(attributes.get(b"size", size))
            if size < 0:
                raise ValueError(f"{path} has a negative size")
            if b"GNU.sparse.size" in attributes or b"GNU.sparse.realsize" in attributes:
                kind = "sparse file"
            elif path.endswith("/"):  # how the oldest archives mark a folder
                kind = "other"
            yield Member(path, kind, position, size, _text(attributes.get(b"linkpath", link)))
            attributes, extensions = {}, 0
        position += size + -size % BLOCK


def _checksum_holds(block: bytes) -> bool:
    """It is the sum of the header's bytes, with spaces in its own place. Adler-32 takes such a sum quickly."""
    field = block[_CHECKSUM]
    total = (zlib.adler32(block, 0) & 0xFFFF) - sum(field) + len(field) * ord(" ")
    return (total - _number(field)) % _ADLER_MODULUS == 0


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for 8 GiB and more
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip() or b"0"
    if not digits.isdigit():
        raise ValueError("a header is garbled")
    return int(digits, 8)


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])


def _pax_attributes(data: bytes) -> dict[bytes, bytes]:
    """Each is written as `LENGTH KEY=VALUE` and a newline, where LENGTH counts all of that."""
    attributes: dict[bytes, bytes] = {}
    position = 0
    for _ in range(_MOST_ATTRIBUTES):
        if position == len(data) or not data[position]:
            return attributes
        space = data.index(b" ", position)
        end = position + int(data[position:space])
        if not space < end <= len(data):
            raise ValueError("an extended header is garbled")
        key, _equals, value = data[space + 1 : end - 1].partition(b"=")
        attributes[key], position = value, end
    raise ValueError("an extended header is too long")
