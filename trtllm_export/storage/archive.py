"""A tar archive as a folder, read in place."""

from __future__ import annotations

import posixpath
import shutil
import tarfile
import tempfile
from gzip import BadGzipFile
from pathlib import Path

from isal import igzip_threaded
from isal.igzip_lib import IsalError

from trtllm_export import limits
from trtllm_export.errors import ExportError, damaged, format_bytes
from trtllm_export.storage.files import DiskFolder, File, Folder, Spool, path_parts

Tree = dict[str, "Tree | File"]
GZIP_MAGIC = b"\x1f\x8b"


class ArchiveFolder(Folder):
    def __init__(self, label: str, tree: Tree) -> None:
        self.label = label
        self.tree = tree

    def names(self) -> list[str]:
        return sorted(self.tree)

    def _find(self, parts: list[str]) -> Tree | File | None:
        node: Tree | File | None = self.tree
        for part in parts:
            node = node.get(part) if isinstance(node, dict) else None
        return node

    def _file(self, parts: list[str]) -> File | None:
        node = self._find(parts)
        return node if isinstance(node, File) else None

    def _folder(self, parts: list[str]) -> Folder | None:
        node = self._find(parts)
        return ArchiveFolder("/".join([self.label, *parts]), node) if isinstance(node, dict) else None


def open_archive(file: File, scratch: Path | None = None) -> ArchiveFolder:
    """`scratch` is where a gzip archive may be expanded; the default is the system's temporary folder."""
    file.refuse_lfs_pointer()
    if file.peek(2) == GZIP_MAGIC:
        file = _expand(file, scratch)
    root = ArchiveFolder(file.label, {})
    links = []
    for member in _members(file):
        parts = path_parts(member.name)
        if not parts:
            continue
        label = "/".join([file.label, *parts])
        if member.issparse():
            raise ExportError(f"{label} is stored as a sparse file", "Unpack the archive and pass the folder.")
        if member.isfile():
            _insert(root, parts, File(label, file.path, member.offset_data, member.size, file.spool))
        elif member.islnk() or member.issym():
            beside = posixpath.dirname(member.name) if member.issym() else ""
            links.append((parts, posixpath.normpath(posixpath.join(beside, member.linkname))))
    for parts, destination in links:
        if linked := root.file(destination):
            _insert(root, parts, linked)
    return root


def open_in_place(path: Path) -> Folder | None:
    """A folder or a plain tar archive. None for anything else, since a look inside gzip costs a whole expansion."""
    if path.is_dir():
        return DiskFolder(path)
    if not path.is_file() or (file := File.at(path)).peek(2) == GZIP_MAGIC:
        return None
    try:
        return open_archive(file)
    except ExportError:
        return None  # the reader of sources says what is wrong with it


def _insert(root: ArchiveFolder, parts: list[str], file: File) -> None:
    tree = root.tree
    for part in parts[:-1]:
        child = tree.setdefault(part, {})
        if isinstance(child, File):
            raise damaged(root, f"{child} is both a file and a folder")
        tree = child
    tree[parts[-1]] = file


def _members(file: File) -> list[tarfile.TarInfo]:
    members: list[tarfile.TarInfo] = []
    with open(file.path, "rb") as stream:
        stream.seek(0)
        try:
            archive = tarfile.TarFile(fileobj=stream)
            while (member := archive.next()) is not None:
                members.append(member)
                limits.check_limit(file, len(members), limits.ARCHIVE_MEMBERS, "members")
                if member.size < 0 or archive.offset < member.offset_data:
                    raise tarfile.ReadError("a negative size")
                if member.isfile() and not member.issparse():
                    file.part(member.offset_data, member.size)
        except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError) as error:
            if members:
                raise damaged(file, f"It is truncated or corrupt after {members[-1].name} ({error})") from error
            raise ExportError(
                f"{file} is not a NeMo checkpoint",
                f"Expected a tar archive, but its {file.size:,} bytes begin with {file.peek(16)!r}.",
                "Pass a .nemo file, a Lightning .ckpt file or a checkpoint folder.",
            ) from error
        # tarfile takes a cut or garbled header for the end of the archive, which is really a block of zeros.
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise damaged(file, f"It is truncated or corrupt at byte {archive.offset:,}")
    return members


def _expand(file: File, scratch: Path | None) -> File:
    """gzip allows no seeking, so expand it once, into a file without a name that cannot outlive the process."""
    place = scratch or Path(tempfile.gettempdir())
    free = shutil.disk_usage(place).free
    spool = tempfile.TemporaryFile(dir=place)  # noqa: SIM115 - the returned File owns it
    limit = max(file.size * limits.DECOMPRESSION_RATIO, 64 << 20)
    try:
        with igzip_threaded.open(file.path, "rb") as stream:  # type: ignore[no-untyped-call]
            while block := stream.read(1 << 20):
                limits.check_limit(file, spool.tell() + len(block), limit, "bytes when expanded")
                if max(file.size, spool.tell() + len(block)) > free:
                    raise ExportError(
                        f"{place} has too little room to expand {file}",
                        f"Only {format_bytes(free)} is free. Make room, or unpack it elsewhere and pass the folder.",
                    )
                spool.write(block)
    except (EOFError, IsalError, BadGzipFile) as error:  # type: ignore[misc]
        raise damaged(file, f"Its gzip stream is truncated or corrupt ({error})") from error
    spool.flush()
    return File(file.label, f"/dev/fd/{spool.fileno()}", 0, spool.tell(), Spool(spool, file.path))
