"""Keep count of an export's finished weight files, for the next run and for other jobs."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from trtllm_export.errors import ExportError
from trtllm_export.manifest import (
    MANIFEST_NAME,
    FileRecord,
    Manifest,
    encode_manifest,
    matches,
    read_manifest,
    record_of,
)
from trtllm_export.plan.plan import WeightFile
from trtllm_export.stream.staging import Staging, try_lock


class _Identity(msgspec.Struct):
    fingerprint: str
    source: str
    shared: bool
    in_place: bool  # finished files go straight to the output, which holds no earlier export


class ExportJob:
    """One job's part in an export. Use it within the staging's `with`."""

    def __init__(self, staging: Staging, manifest: Manifest, files: Sequence[WeightFile]) -> None:
        self.staging, self.manifest, self.files = staging, manifest, files
        self._identity_path = staging.work / "job.json"
        self._records, self._unfinished = staging.work / "finished", staging.work / "unfinished"
        self._home = staging.folder
        staging.keep = lambda: any(self._records.glob("*.json"))

    def join(self, mine: Sequence[WeightFile]) -> bool:
        """False if the jobs that share this export have finished it already."""
        staging = self.staging
        with self._turn() as identity:
            if staging.shared and identity is None and self._is_published(mine):
                return False
            if identity and identity.fingerprint != self.manifest.fingerprint:
                if staging.shared or (identity.shared and staging.keep()):
                    raise ExportError(
                        f"{staging.label} is being made from another source or with other options",
                        f"Its other ranks come from {identity.source}. Every job needs the same source, options and "
                        "release. To start afresh, remove the folder.",
                    )
                identity = None
            if identity is None or not identity.in_place:
                staging.check_destination()
            if identity is None:
                staging.clear()
                in_place = staging.shared and staging.owned(staging.out) is None
                identity = _Identity(self.manifest.fingerprint, self.manifest.source, staging.shared, in_place)
                for folder in (self._records, self._unfinished, staging.folder):
                    folder.mkdir()
                _write_whole(self._identity_path, msgspec.json.encode(identity))
            self._home = staging.out if identity.in_place else staging.folder
        return True

    @contextmanager
    def _turn(self) -> Iterator[_Identity | None]:
        """Yields the identity of the work under way, or None if there is none: not yet, or no longer."""
        with self.staging.turn():
            if not self.staging.folder.exists():  # published, perhaps by a job that was killed before it could tidy up
                self.staging.clear()
            yield self._read_identity()

    def _is_published(self, mine: Sequence[WeightFile]) -> bool:
        out = self.staging.out
        earlier = read_manifest(out) if self.staging.owned(out) else None
        if earlier is None or earlier.fingerprint != self.manifest.fingerprint:
            return False
        return all(matches(out / file.path, earlier.files.get(file.path)) for file in mine)

    def _read_identity(self) -> _Identity | None:
        try:
            return msgspec.json.decode(self._identity_path.read_bytes(), type=_Identity)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def _record_path(self, file: WeightFile) -> Path:
        return self._records / f"{file.path.replace('/', '.')}.json"

    def _record(self, file: WeightFile) -> FileRecord | None:
        try:
            record = msgspec.json.decode(self._record_path(file).read_bytes(), type=FileRecord)
            return record if (self._home / file.path).stat().st_size == record.size else None
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def scratch_path(self, file: WeightFile) -> Path:
        return self._unfinished / file.path.replace("/", ".")

    @contextmanager
    def claim(self, mine: Sequence[WeightFile]) -> Iterator[list[WeightFile]]:
        """Those that are still to be written, each as an empty file at its scratch path."""
        # Nothing is synced to disk, so a file that was finished before a power cut may not be whole.
        wanted = [file for file in mine if not matches(self._home / file.path, self._record(file))]
        with ExitStack() as stack:
            with self._turn() as identity:
                wanted = wanted if identity else []
                for file in wanted:
                    lock = stack.enter_context(open(f"{self.scratch_path(file)}.lock", "ab"))
                    if not try_lock(lock.fileno(), fcntl.LOCK_EX):
                        raise ExportError(
                            f"another job is writing {file.path} of {self.staging.label}", "Give each rank to one job."
                        )
                    self._record_path(file).unlink(missing_ok=True)
                    self.scratch_path(file).unlink(missing_ok=True)
                    self.scratch_path(file).touch()
                    stack.callback(self.scratch_path(file).unlink, missing_ok=True)
            yield wanted

    def mark_finished(self, file: WeightFile, crc: int) -> None:
        destination = self._home / file.path
        destination.parent.mkdir(exist_ok=True)
        self.scratch_path(file).replace(destination)
        _write_whole(self._record_path(file), msgspec.json.encode(FileRecord(file.size, f"{crc:08x}")))

    def discard(self) -> None:
        """The source is at fault, so there is nothing to resume. Other jobs' ranks are not ours to drop."""
        identity = self._read_identity()
        if identity and not identity.shared:
            self.staging.keep = lambda: False

    def finish(self, small_files: dict[str, bytes]) -> list[int]:
        """Publish the export if every weight file is there. Otherwise, the ranks that it waits for."""
        staging = self.staging
        with self._turn() as identity:
            if identity is None:  # another job was last
                return []
            records = {file.path: record for file in self.files if (record := self._record(file))}
            if missing := sorted({file.rank for file in self.files if file.path not in records}):
                return missing
            records |= {path: record_of(data) for path, data in small_files.items()}
            manifest = msgspec.structs.replace(self.manifest, files=dict(sorted(records.items())))
            for path, data in (small_files | {MANIFEST_NAME: encode_manifest(manifest)}).items():
                (staging.folder / path).parent.mkdir(parents=True, exist_ok=True)
                (staging.folder / path).write_bytes(data)
            staging.publish()
            staging.clear()
        return []


def _write_whole(path: Path, data: bytes) -> None:
    scratch = path.with_suffix(".tmp")
    scratch.write_bytes(data)
    os.replace(scratch, path)
