"""A tar archive as a folder, read in place."""

from __future__ import annotations

import io
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

from isal import igzip_threaded
from isal.igzip_lib import IsalError

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError, damaged, format_bytes
from trtllm_export.base.options import PathArg
from trtllm_export.storage.blobs import DiskBlob, Spool, naming
from trtllm_export.storage.files import File, Folder, path_parts
from trtllm_export.storage.places import entry_at
from trtllm_export.storage.requests import StoreError
from trtllm_export.storage.tar_headers import Member, read_members

GZIP_MAGIC = b"\x1f\x8b"

Extent = tuple[int, int]  # the offset and size of a member's data
Tree = dict[str, "Tree | Extent"]


class ArchiveFolder(Folder):
    def __init__(self, label: str, archive: File, tree: Tree) -> None:
        self.label, self.archive, self.tree = label, archive, tree

    def names(self) -> list[str]:
        return sorted(self.tree)

    def _file(self, parts: list[str]) -> File | None:
        node = _find(self.tree, parts)
        return self.archive.member("/".join([self.label, *parts]), *node) if isinstance(node, tuple) else None

    def _folder(self, parts: list[str]) -> Folder | None:
        node = _find(self.tree, parts)
        return ArchiveFolder("/".join([self.label, *parts]), self.archive, node) if isinstance(node, dict) else None


def open_archive(file: File, scratch: Path | None = None) -> ArchiveFolder:
    """`scratch` is where a gzip archive may be expanded; the default is the system's temporary folder."""
    file.refuse_lfs_pointer()
    if file.peek(2) == GZIP_MAGIC:
        file = _expand(file, scratch)
    return ArchiveFolder(file.label, file, (_remote_tree if file.blob.is_remote else _tree)(file))


def _tree(file: File) -> Tree:
    index = _Index(file)
    links = []
    for member in _members(file):
        parts = path_parts(member.name)
        if not parts:
            continue
        if member.kind == "sparse file":
            label = "/".join([file.label, *parts])
            raise ExportError(f"{label} is stored as a sparse file", "Unpack the archive and pass the folder.")
        if member.kind == "file":
            index.insert(parts, (member.offset, member.size))
        elif member.kind != "other":
            beside = posixpath.dirname(member.name) if member.kind == "symbolic link" else ""
            links.append((member.name, posixpath.normpath(posixpath.join(beside, member.link))))
    for name, destination in links:
        if isinstance(linked := _find(index.root, path_parts(destination) or []), tuple):
            index.insert(path_parts(name) or [], linked)
    return index.root


_remote_tree = lru_cache(maxsize=2)(_tree)  # a command looks into its source more than once, and headers cost requests


def open_in_place(place: PathArg) -> Folder | None:
    """A folder or a plain tar archive. None for anything else, since a look inside gzip costs a whole expansion."""
    return plain_archive(entry) if isinstance(entry := entry_at(place), File) else entry


def plain_archive(file: File) -> Folder | None:
    try:
        return None if file.peek(2) == GZIP_MAGIC else open_archive(file)
    except StoreError:
        raise
    except ExportError:
        return None  # the reader of sources says what is wrong with it


def _find(root: Tree, parts: list[str]) -> Tree | Extent | None:
    node: Tree | Extent | None = root
    for part in parts:
        node = node.get(part) if isinstance(node, dict) else None
    return node


class _Index:
    """The tree of an archive's files, as it grows. One member's name can imply many folders, so they are counted."""

    def __init__(self, archive: File) -> None:
        self.archive, self.folders = archive, 0
        self.root: Tree = {}

    def insert(self, parts: list[str], extent: Extent) -> None:
        tree = self.root
        for part in parts[:-1]:
            if (child := tree.get(part)) is None:
                child = tree[part] = {}
                self.folders += 1
                limits.check_limit(self.archive, self.folders, limits.ARCHIVE_MEMBERS, "folders")
            if isinstance(child, tuple):
                raise damaged(self.archive, f"{part} is both a file and a folder")
            tree = child
        tree[parts[-1]] = extent


def _members(file: File) -> Iterator[Member]:
    member, characters = None, 0
    with naming(file.blob.origin), closing(file.open()) as handle:
        try:
            for count, member in enumerate(read_members(handle.read_header), 1):
                characters += len(member.name) + len(member.link)
                limits.check_limit(file, count, limits.ARCHIVE_MEMBERS, "members")
                limits.check_limit(file, characters, limits.ARCHIVE_NAME_CHARACTERS, "characters in members' names")
                if member.offset + member.size > file.size:
                    file.part(member.offset, member.size)  # refuses
                yield member
        except ValueError as error:
            if member:
                raise damaged(file, f"It is truncated or corrupt after {member.name[:200]}: {error}") from error
            raise ExportError(
                f"{file} is not a NeMo checkpoint",
                f"Expected a tar archive, but its {file.size:,} bytes begin with {file.peek(16)!r}.",
                "Pass a .nemo file, a Lightning .ckpt file or a checkpoint folder.",
            ) from error


class _Stream(io.RawIOBase):
    """A file from start to end."""

    def __init__(self, file: File) -> None:
        self._file, self._handle, self._position = file, file.open(), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = memoryview(buffer)[: self._file.size - self._position]
        self._file.read_into(self._handle, self._position, block)
        self._position += len(block)
        return len(block)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._handle.close()


def _expand(file: File, scratch: Path | None) -> File:
    """gzip allows no seeking, so expand it once, into a file without a name that cannot outlive the process."""
    place = scratch or Path(tempfile.gettempdir())
    free = shutil.disk_usage(place).free
    spool = tempfile.TemporaryFile(dir=place)  # noqa: SIM115 - the returned File owns it
    limit = max(file.size * limits.DECOMPRESSION_RATIO, 64 << 20)
    try:
        with _Stream(file) as packed, igzip_threaded.open(packed, "rb") as stream:  # type: ignore[no-untyped-call]
            while block := stream.read(1 << 20):
                limits.check_limit(file, spool.tell() + len(block), limit, "bytes when expanded")
                if max(file.size, spool.tell() + len(block)) > free:
                    raise ExportError(
                        f"{place} has too little room to expand {file}",
                        f"Only {format_bytes(free)} is free. Make room, or unpack it elsewhere and pass the folder.",
                    )
                with naming(place):
                    spool.write(block)
                    spool.flush()
    except (EOFError, IsalError, BadGzipFile) as error:  # type: ignore[misc]
        raise damaged(file, f"Its gzip stream is truncated or corrupt ({error})") from error
    return File(file.label, DiskBlob(f"/dev/fd/{spool.fileno()}", None, Spool(spool, file.blob.path)), 0, spool.tell())
