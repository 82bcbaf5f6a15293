"""An output appears whole or not at all, and replaces only an earlier output of ours.

Work goes on in a hidden folder beside the output, and ends with a rename. Where the output cannot be renamed (a mount
point, the working directory, a folder that jobs share), the hidden folder lies inside it and the files are moved up,
config.json last.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path

from trtllm_export.base.errors import ExportError, TransientError, format_bytes
from trtllm_export.base.options import PathArg
from trtllm_export.output.ownership import (
    WORK_INSIDE,
    Owned,
    RecordedFolder,
    already_exists,
    check_duplicated,
    check_unchanged,
    is_vacant,
    not_our_output,
)
from trtllm_export.output.places import copy_access, local_output
from trtllm_export.output.records import Checksums
from trtllm_export.output.swapping import Swap, inherit_access
from trtllm_export.storage.blobs import named
from trtllm_export.stream.disk import DiskSink
from trtllm_export.stream.sinks import Sink

_LOCK_PATIENCE = 2.0  # seconds; a job that is leaving holds the lock for a moment


class Staging:
    """Build the output in `folder`, then `publish`. An output that is one file is built as `folder / out.name`."""

    def __init__(
        self, out: PathArg, overwrite: bool, owned: Owned, shared: bool = False, is_file: bool = False
    ) -> None:
        self.label = os.fspath(out)
        self.out = Path(os.path.realpath(local_output(out)))
        self.overwrite, self.owned, self.shared, self.is_file = overwrite, owned, shared, is_file
        fixed = os.path.ismount(self.out) or self.out == Path.cwd() or not os.access(self.out.parent, os.W_OK)
        self.inside = not is_file and (shared or (self.out.is_dir() and (fixed or (self.out / WORK_INSIDE).is_dir())))
        self.work = self.out / WORK_INSIDE if self.inside else self.out.with_name(f".{self.out.name}{WORK_INSIDE}")
        self._swap = Swap(self.work, self.out)
        self.folder = self._swap.new
        self.store = self.work / "calibration"  # it outlasts `clear`, and any interruption
        self.checksums = Checksums()
        self.keep: Callable[[], bool] = lambda: shared and self.folder.exists()  # whether the work is worth resuming
        self._created = [folder for folder in self.work.parents if not folder.exists()]

    @property
    def is_interrupted(self) -> bool:
        """Whether a run died while it published. Entering the staging puts that right."""
        return self._swap.is_interrupted

    @property
    def has_work(self) -> bool:
        return self.work.exists()

    @property
    def scratch(self) -> Path | None:
        """A folder on the output's disk, if one can be written."""
        nearby = next(folder for folder in self.work.parents if folder.is_dir())
        return nearby if os.access(nearby, os.W_OK) else None

    def check_destination(self, by_checksum: bool = True) -> None:
        """Refuse now what `publish` would. Files that are read now are read again then only if they were touched."""
        if not self.is_interrupted:
            self._replaceable(self.out, by_checksum)

    def _replaceable(self, place: Path, by_checksum: bool = True, new: Path | None = None) -> list[str]:
        """The files at `place`, if all of them may be replaced."""
        if not place.exists() or (not self.is_file and is_vacant(place)):
            return []
        inventory = self.owned(place) if place.is_dir() != self.is_file else None
        if inventory is None:
            raise not_our_output(self.label)
        if not self.overwrite:
            raise already_exists(self.label)
        if place.is_dir() and not os.access(place, os.W_OK):
            raise ExportError(f"{self.label} is read-only", "Make it writable, or choose another -o.")
        if inventory.files is not None:
            return check_unchanged(self.label, place, inventory, self.checksums if by_checksum else None)
        return check_duplicated(self.label, place, inventory.record, new, self.checksums) if new else []

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(folder for folder in self.work.parents if folder.exists())).free

    def require_room(self, needed: int) -> None:
        if needed > (free := self.free_bytes()):
            raise TransientError(
                f"there is not enough disk space for {self.label}",
                f"It needs {format_bytes(needed)}, and {format_bytes(free)} is free. Make room, or choose another -o.",
            )

    def __enter__(self) -> Staging:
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
        is_refusal = isinstance(error, ExportError) and not isinstance(error, TransientError)
        resumes_store = error is not None and not is_refusal and self.store.exists()
        if is_last and not self.keep() and not self.is_interrupted and not resumes_store:
            shutil.rmtree(self.store, ignore_errors=True)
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
        if isinstance(error, OSError):
            named(error, self.label)

    def clear(self) -> None:
        for entry in self.work.iterdir():
            if entry.name not in ("lock", "turn", self.store.name):
                shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Jobs that share the output change its state one at a time, each first settling a killed one's swap."""
        with open(self.work / "turn", "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._swap.settle()
            yield

    @contextmanager
    def afresh(self) -> Iterator[Path]:
        """Yield an empty folder, or the path of a file, that becomes the output if the block ends without an error."""
        self.check_destination()  # before anything is created in or beside a stranger's folder
        with self:
            self.check_destination()
            self.clear()
            self.folder.mkdir()
            yield self.folder / self.out.name if self.is_file else self.folder
            self.publish()

    @contextmanager
    def new_file(self, size: int) -> Iterator[Sink]:
        """For an output that is one file of a little more than `size` bytes."""
        with self.afresh() as path:
            self.require_room(size)
            path.touch()
            with closing(DiskSink(path, size)) as sink:
                yield sink
                sink.finish(crc=0)  # a disk has no use for it

    def publish(self) -> None:
        def check(place: Path) -> list[str]:
            return self._replaceable(place, new=self.folder)

        if isinstance(self.owned, RecordedFolder):
            self.owned.seal(self.folder)
        check(self.out)  # may take long, so each way of swapping looks again
        new = self.folder / self.out.name if self.is_file else self.folder
        inherit_access(self.out, new)
        if self.is_file:
            check(self.out)
            new.replace(self.out)
        elif self.inside:
            self._swap.file_by_file(check(self.out))
        else:
            self._swap.by_renaming(check)

    def add_to_output(self) -> None:
        """In place of `publish`, where jobs have put their files straight into the output. Replaces nothing."""
        self._swap.file_by_file([])

    def _make_work(self) -> None:
        """Beside an earlier output, the work is no more open than that is."""
        is_beside = not self.inside and self.out.exists()
        self.work.mkdir(0o700 if is_beside else 0o777, parents=True, exist_ok=True)
        if is_beside and self.out.is_dir() and os.access(self.out, os.W_OK):
            copy_access(self.out, self.work)
        elif is_beside:
            self.work.chmod(0o700)

    def _acquire(self) -> int:
        deadline = time.monotonic() + _LOCK_PATIENCE
        while True:
            try:
                self._make_work()
                lock = os.open(self.work / "lock", os.O_RDWR | os.O_CREAT, 0o666)
                if try_lock(lock, fcntl.LOCK_SH if self.shared else fcntl.LOCK_EX) and _is_at(lock, self.work / "lock"):
                    return lock
                os.close(lock)
                if time.monotonic() > deadline:
                    advice = "Wait for it to end, or choose another -o."
                    raise ExportError(f"another job is writing {self.label}", advice)
            except FileNotFoundError:  # a job that is leaving may remove the folder at any moment
                if time.monotonic() > deadline:
                    raise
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


def published(out: PathArg, overwrite: bool, owned: Owned) -> AbstractContextManager[Path]:
    return Staging(out, overwrite, owned).afresh()
