"""An output appears whole or not at all, and replaces only an earlier output of ours.

Work goes on in a hidden folder beside the output, and ends with a rename. Where the output cannot be renamed (a mount
point, the working directory, a folder that jobs share), the hidden folder lies inside it and the files are moved up,
config.json last. Either way a complete result is first marked as ready, so that a later run can finish the move.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trtllm_export.errors import ExportError, format_bytes, listing
from trtllm_export.options import PathArg

Owned = Callable[[Path], Collection[str] | None]  # the files of an earlier output of ours; None for anything else
WORK_INSIDE = ".trtllm-export.partial"
_UNSEEN = {WORK_INSIDE, ".DS_Store", "lost+found"}
_LOCK_PATIENCE = 2.0  # seconds; a job that is leaving holds the lock for a moment


class Staging:
    """Build the output in `folder`, then `publish`. An output that is one file is built as `folder / out.name`."""

    def __init__(
        self, out: PathArg, overwrite: bool, owned: Owned, shared: bool = False, is_file: bool = False
    ) -> None:
        self.label = os.fspath(out)
        self.out = Path(os.path.realpath(os.path.expanduser(out)))
        self.overwrite, self.owned, self.shared, self.is_file = overwrite, owned, shared, is_file
        fixed = os.path.ismount(self.out) or self.out == Path.cwd() or not os.access(self.out.parent, os.W_OK)
        self.inside = not is_file and (shared or (self.out.is_dir() and (fixed or (self.out / WORK_INSIDE).is_dir())))
        self.work = self.out / WORK_INSIDE if self.inside else self.out.with_name(f".{self.out.name}{WORK_INSIDE}")
        self.folder = self.work / "new"
        self.keep: Callable[[], bool] = lambda: False  # whether the work is worth resuming
        self._created = [folder for folder in self.work.parents if not folder.exists()]

    def check_destination(self) -> None:
        out = self.out
        if not out.exists() or (out.is_dir() and not self.is_file and _is_empty(out)):
            return
        ours = self.owned(out) if out.is_dir() != self.is_file else None
        if ours is None:
            raise ExportError(
                f"{self.label} already exists, and is not this command's output",
                "It is never replaced, even with --overwrite. Choose another -o, or remove it yourself.",
            )
        if not self.overwrite:
            raise ExportError(f"{self.label} already exists", "Pass --overwrite to replace it, or choose another -o.")
        if strangers := sorted(set(_files_in(out)) - set(ours)):
            raise ExportError(
                f"{self.label} holds files that are not ours to replace: {listing(strangers, 'and', 5)}",
                "Move them away, or choose another -o.",
            )

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(folder for folder in self.work.parents if folder.exists())).free

    def require_room(self, needed: int) -> None:
        if needed > (free := self.free_bytes()):
            raise ExportError(
                f"there is not enough disk space for {self.label}",
                f"It needs {format_bytes(needed)}, and {format_bytes(free)} is free. Make room, or choose another -o.",
            )

    def __enter__(self) -> Staging:
        if not self.work.exists() and not self.shared:
            self.check_destination()  # before anything is created in or beside a stranger's folder
        try:
            self._lock = self._acquire()
        except OSError as error:
            self._remove_created()
            raise ExportError(f"{self.label} cannot be written", f"{error}. Choose another -o.") from error
        try:
            with self.turn():
                pass
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        is_last = try_lock(self._lock, fcntl.LOCK_EX) and _is_at(self._lock, self.work / "lock")
        if is_last and not self.keep() and not any((self.work / name).exists() for name in ("ready", "moving")):
            self.clear()
            for name in ("turn", "lock"):
                (self.work / name).unlink(missing_ok=True)
        os.close(self._lock)
        with suppress(OSError):
            self.work.rmdir()
        self._remove_created()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ExportError(
                f"the disk is full: {self.label} could not be written",
                f"{error.strerror}. Make room and run the same command again.",
            ) from error

    def clear(self) -> None:
        for entry in self.work.iterdir():
            if entry.name not in ("lock", "turn"):
                shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Jobs that share the output change its state one at a time, each first finishing a killed one's move."""
        with open(self.work / "turn", "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._finish_publishing()
            yield

    def publish(self) -> None:
        if not self.inside:
            self.check_destination()  # it may have appeared meanwhile
        self.folder.rename(self.work / "ready")
        self._finish_publishing()

    def _finish_publishing(self) -> None:
        ready, moving, old = (self.work / name for name in ("ready", "moving", "old"))
        if ready.exists():
            shutil.rmtree(old, ignore_errors=True)
            if self.inside:
                old.mkdir()
                for name in self.owned(self.out) or ():
                    with suppress(FileNotFoundError):
                        os.renames(self.out / name, old / name)  # which also removes the folders that it empties
                ready.rename(moving)
            elif self.is_file:
                with suppress(FileNotFoundError):
                    (ready / self.out.name).replace(self.out)
                ready.rmdir()
            else:
                if self.out.is_dir() and (self.owned(self.out) is not None or _is_empty(self.out)):
                    self.out.rename(old)
                ready.rename(self.out)
        if moving.exists():
            for folder in moving.rglob("*"):
                if folder.is_dir():
                    (self.out / folder.relative_to(moving)).mkdir(parents=True, exist_ok=True)
            for name in sorted(_files_in(moving), key=is_config):
                (moving / name).replace(self.out / name)
            shutil.rmtree(moving)
        shutil.rmtree(old, ignore_errors=True)

    def _acquire(self) -> int:
        deadline = time.monotonic() + _LOCK_PATIENCE
        while True:
            # A job that is leaving may remove the folder at any moment.
            with suppress(FileNotFoundError):
                self.work.mkdir(parents=True, exist_ok=True)
                lock = os.open(self.work / "lock", os.O_RDWR | os.O_CREAT, 0o666)
                if try_lock(lock, fcntl.LOCK_SH if self.shared else fcntl.LOCK_EX) and _is_at(lock, self.work / "lock"):
                    return lock
                os.close(lock)
            if time.monotonic() > deadline:
                raise ExportError(f"another job is writing {self.label}", "Wait for it to end, or choose another -o.")
            time.sleep(0.02)

    def _remove_created(self) -> None:
        with suppress(OSError):  # only empty ones
            for folder in self._created:
                folder.rmdir()


def try_lock(descriptor: int, mode: int) -> bool:
    """The kernel lets go of a lock when its process dies, however it dies."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())


def _is_empty(folder: Path) -> bool:
    return set(os.listdir(folder)) <= _UNSEEN


def _files_in(folder: Path) -> Iterator[str]:
    """Relative paths. A link to a folder counts as a file."""
    for entry in folder.iterdir() if folder.is_dir() else ():
        if entry.name not in _UNSEEN:
            is_folder = entry.is_dir() and not entry.is_symlink()
            yield from (f"{entry.name}/{path}" for path in _files_in(entry)) if is_folder else [entry.name]


def is_config(path: str) -> bool:
    """The file that makes a folder look complete, and so comes last and goes first."""
    return path.rpartition("/")[2] == "config.json"


def marked_by(marker: str) -> Owned:
    """A folder is ours, with all that is in it, if it holds the file `marker`."""

    def owned(folder: Path) -> list[str] | None:
        names = sorted(_files_in(folder), key=lambda name: name == marker)
        return names if marker in names else None

    return owned


@contextmanager
def published(out: PathArg, overwrite: bool, owned: Owned, is_file: bool = False) -> Iterator[Path]:
    """Yield an empty folder, or the path of a file, that becomes `out` if the block ends without an error."""
    with Staging(out, overwrite, owned, is_file=is_file) as staging:
        staging.check_destination()
        staging.clear()
        staging.folder.mkdir()
        yield staging.folder / staging.out.name if is_file else staging.folder
        staging.publish()
