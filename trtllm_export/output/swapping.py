"""Put a finished folder in the place of an earlier one, in steps that a later run can safely undo or complete.

The work folder tells how far it got. While `new` is still there, the earlier output in `old` is put back. Once `new`
has become the output or `moving`, the swap is completed. Neither direction ever writes over a file.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.output.ownership import files_in, is_config, is_same, is_vacant
from trtllm_export.output.places import copy_access
from trtllm_export.output.records import Checksums


@dataclass(frozen=True)
class Swap:
    work: Path
    out: Path

    @property
    def new(self) -> Path:
        return self.work / "new"

    @property
    def _old(self) -> Path:
        return self.work / "old"

    @property
    def _moving(self) -> Path:
        return self.work / "moving"

    @property
    def is_interrupted(self) -> bool:
        return self._old.exists() or self._moving.exists()

    def by_renaming(self, check: Callable[[Path], object]) -> None:
        """`check` has a last look at the earlier output, once nobody can reach it by its path."""
        try:
            if self.out.exists():
                self.out.rename(self._old)
                check(self._old)
            self.new.rename(self.out)
        finally:
            self.settle()

    def file_by_file(self, earlier: list[str]) -> None:
        try:
            for name in sorted(earlier, key=lambda name: not is_config(name)):
                os.renames(self.out / name, self._old / name)  # which also removes the folders that it empties
            self.new.rename(self._moving)
        finally:
            self.settle()

    def settle(self) -> None:
        is_undone = self.new.exists() or (self.work / "ready").exists()  # the second is 0.1.0's name for it
        if self._moving.exists():
            move_files(self._moving, self.out)
        elif self._old.exists() and is_undone:
            self._put_back()
        for folder in (self._old, self._moving):
            shutil.rmtree(folder, ignore_errors=True)

    def _put_back(self) -> None:
        if self.work.parent == self.out:
            move_files(self._old, self.out)
        elif is_vacant(self.out):
            self._old.rename(self.out)
        else:
            raise ExportError(
                f"an interrupted run left the earlier {self.out.name} in {self._old}",
                f"It cannot be put back, because {self.out} exists again. Move or delete one of them.",
            )


def move_files(folder: Path, out: Path) -> None:
    """config.json goes last. Nothing but an identical file is replaced."""
    names, checksums = sorted(files_in(folder), key=is_config), Checksums()
    taken = (name for name in names if os.path.lexists(out / name))
    if others := [name for name in taken if not is_same(out / name, folder / name, checksums)]:
        raise in_the_way(out, others)
    for inner in sorted(folder.rglob("*")):
        if inner.is_dir() and not (copy := out / inner.relative_to(folder)).exists():
            copy.mkdir()
            copy_access(inner, copy)
    for name in names:
        (folder / name).replace(out / name)


def in_the_way(out: object, names: list[str]) -> ExportError:
    return ExportError(
        f"{out} holds files that are not the ones that we wrote: {listing(names, 'and', 5)}",
        "Move them away, or delete them if they are damaged, and run the same command again.",
    )


def inherit_access(old: Path, new: Path) -> None:
    """Each file and folder that takes the place of another is as private as that was."""
    for path in [*(new.rglob("*") if new.is_dir() else ()), new]:
        earlier = old / path.relative_to(new)
        if earlier.exists() and not earlier.is_symlink() and earlier.is_dir() == path.is_dir():
            copy_access(earlier, path)
