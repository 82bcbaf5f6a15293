"""Whether what lies at an output's place is still what we wrote there, and so ours to replace."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.output.places import write_whole
from trtllm_export.output.records import Checksums, FileRecord, is_cut, records_of, walk
from trtllm_export.storage.archive import open_in_place
from trtllm_export.storage.documents import json_bytes, read_json
from trtllm_export.storage.files import DiskFolder, File
from trtllm_export.storage.places import Place

WORK_INSIDE = ".trtllm-export.partial"
_UNSEEN = {WORK_INSIDE, ".DS_Store", "lost+found", "__pycache__"}  # the last is left by a Triton server


class Inventory(NamedTuple):
    """What an earlier output says of itself."""

    record: str  # the name of the file that says so
    files: Mapping[str, FileRecord | None] | None  # None if the record is cut; a file's, if it holds no checksums


Owned = Callable[[Path], Inventory | None]  # None for anything but an earlier output of the same command


def files_in(folder: Path) -> Iterator[str]:
    """Relative paths. A link to a folder counts as a file."""
    for entry in folder.iterdir() if folder.is_dir() else ():
        if entry.name not in _UNSEEN:
            is_folder = entry.is_dir() and not entry.is_symlink()
            yield from (f"{entry.name}/{path}" for path in files_in(entry)) if is_folder else [entry.name]


def is_vacant(place: Path) -> bool:
    return not place.exists() or (place.is_dir() and all(entry.name in _UNSEEN for entry in place.iterdir()))


def is_config(path: str) -> bool:
    """The file that makes a folder look complete, and so comes last and goes first."""
    return path.rpartition("/")[2] in ("config.json", "adapter_config.json")


def not_our_output(label: str) -> ExportError:
    return ExportError(
        f"{label} already exists, and is not this command's output",
        "It is never replaced, even with --overwrite. Choose another -o, or remove it yourself.",
    )


def already_exists(label: str) -> ExportError:
    return ExportError(f"{label} already exists", "Pass --overwrite to replace it, or choose another -o.")


def foreign_files(label: str, names: list[str]) -> ExportError:
    return ExportError(
        f"{label} holds files that are not ours to replace: {listing(names, 'and', 5)}",
        "Move them away, or choose another -o.",
    )


def changed_files(label: object, problems: list[str]) -> ExportError:
    others = [f"{len(problems) - 5} more files differ."] if len(problems) > 5 else []
    return ExportError(
        f"{label} has changed since it was written",
        *(f"{problem}." for problem in problems[:5]),
        *others,
        "What may be your own work is never replaced, even with --overwrite. Move it away, or delete it if it is "
        "damaged, and run the same command again.",
    )


def check_unchanged(label: str, out: Place, inventory: Inventory, checksums: Checksums | None) -> list[str]:
    """Refuse a file that was added or altered; one that is missing cannot be lost. Returns the names of the rest.

    Without `checksums`, only names are compared.
    """
    assert inventory.files is not None
    root = open_in_place(out)
    assert root is not None
    names = sorted(files_in(root.path)) if isinstance(root, DiskFolder) else [name for name, _ in walk(root)]
    if strangers := [name for name in names if name not in inventory.files and name != inventory.record]:
        raise foreign_files(label, strangers)
    problems = []
    for name in names:
        record = inventory.files.get(name)
        if checksums and record and (difference := checksums.difference(root.file(name), record)):
            problems.append(f"{name} {difference}")
    if problems:
        raise changed_files(label, problems)
    return names


def check_duplicated(label: str, out: Path, record: str, new: Path, checksums: Checksums) -> list[str]:
    """With its record cut, a file may still be replaced by the same bytes. Returns the names of all."""
    names = sorted(files_in(out))
    if unknown := [name for name in names if name != record and not is_same(out / name, new / name, checksums)]:
        raise ExportError(
            f"{label}/{record} is empty or cut, so these files cannot be told from your own: "
            + listing(unknown, "and", 5),
            "Move them away or delete them, and run the same command again.",
        )
    return names


def is_same(first: Path, second: Path, checksums: Checksums) -> bool:
    if not (first.is_file() and second.is_file()):
        return False
    return not checksums.difference(File.at(first), checksums.of(File.at(second)))


class _Listed(msgspec.Struct):
    format_version: int
    files: dict[str, FileRecord] | None = None


@dataclass(frozen=True)
class RecordedFolder:
    """A kind of output that other programs help to fill, and whose JSON record lists the files afterwards."""

    record: str
    contents: str  # a pattern of top-level names, for the records of 0.1.0, which list no files
    witness: str | None = None  # a file that shows the folder to be ours even if its record is cut

    def __call__(self, folder: Path) -> Inventory | None:
        path = folder / self.record
        if not path.is_file():
            return None
        if is_cut(path):
            is_ours = self.witness and (folder / self.witness).is_file()
            return self._by_name(folder) if is_ours else Inventory(self.record, None)
        try:
            files = msgspec.convert(read_json(File.at(path)), _Listed).files
        except (ExportError, msgspec.ValidationError):
            return None  # another program's file of the same name
        return self._by_name(folder) if files is None else Inventory(self.record, files)

    def _by_name(self, folder: Path) -> Inventory:
        names = (name for name in files_in(folder) if re.fullmatch(self.contents, name.partition("/")[0]))
        return Inventory(self.record, dict.fromkeys(names))

    def seal(self, folder: Path) -> None:
        """Add the checksums of a finished folder's files to its record."""
        root = DiskFolder(folder)
        files = {name: file for name in sorted(files_in(folder)) if name != self.record and (file := root.file(name))}
        records = dict(zip(files, records_of(list(files.values())), strict=True))
        document = read_json(root.require(self.record)) | {"files": msgspec.to_builtins(records)}
        write_whole(folder / self.record, json_bytes(document))
