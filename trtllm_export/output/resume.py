"""Keep count of an export's finished weight files, for the next run and for other jobs."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import Progress
from trtllm_export.output.manifest import MANIFEST_NAME, Manifest, encode_manifest
from trtllm_export.output.mending import EarlierExport
from trtllm_export.output.ownership import is_vacant
from trtllm_export.output.places import write_whole
from trtllm_export.output.provenance import Finished, Provenance, another_source
from trtllm_export.output.records import FileRecord, record_of
from trtllm_export.output.staging import Staging, try_lock
from trtllm_export.output.swapping import in_the_way, move_files
from trtllm_export.storage.blobs import Version
from trtllm_export.storage.documents import json_bytes
from trtllm_export.storage.files import DiskFolder
from trtllm_export.stream.writer import write_weights
from trtllm_export.targets.plan import WeightFile

Record = TypeVar("Record")


class _Identity(msgspec.Struct):
    fingerprint: str
    source: str
    shared: bool
    in_place: bool  # finished files go straight to the output, which holds no earlier export


class _Finished(msgspec.Struct):
    identity: _Identity  # again, in case job.json is lost
    record: FileRecord
    version: Version  # of the finished file
    source_stamp: str


class ExportJob:
    """One job's part in an export. Use it within the staging's `with`."""

    def __init__(self, staging: Staging, manifest: Manifest, files: Sequence[WeightFile], stamp: str) -> None:
        self.staging, self.manifest, self.files, self._stamp = staging, manifest, files, stamp
        self._identity = _Identity(manifest.fingerprint, manifest.source, staging.shared, in_place=False)
        self._identity_path = staging.work / "job.json"
        self._records, self._unfinished = staging.work / "finished", staging.work / "unfinished"
        self._provenance = Provenance(staging.label, stamp)
        staging.keep = lambda: any(self._records.glob("*.json"))

    @property
    def _home(self) -> Path:
        return self.staging.out if self._identity.in_place else self.staging.folder

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Yields whether work is under way. It is not before the first job joins, nor after the last has published."""
        with self.staging.turn():
            if not self.staging.folder.exists():  # published, perhaps by a job that was killed before it could tidy up
                self.staging.clear()
            yield self.staging.folder.exists()

    def join(self) -> None:
        """Take up the work under way, or begin it. Call it during a turn."""
        staging, identity = self.staging, self._read_identity()
        if identity and identity.fingerprint != self.manifest.fingerprint:
            if identity.shared and (staging.shared or staging.keep()):
                raise another_source(
                    staging.label, f"Its other ranks come from {identity.source}.", self._work(identity)
                )
            identity = None
        if identity:
            if not identity.in_place:
                staging.check_destination(by_checksum=not staging.shared)  # the first job and the last do read them
            self._identity = identity
            return
        lost_records = staging.inside and self._records.exists() and staging.owned(staging.out) is None
        self._identity.in_place = staging.shared and (lost_records or is_vacant(staging.out))
        if not self._identity.in_place:
            staging.check_destination()
        staging.clear()
        for folder in (self._records, self._unfinished, staging.folder):
            folder.mkdir()
        _write(self._identity_path, self._identity)

    def _work(self, identity: _Identity) -> object:
        return self.staging.label if identity.in_place else self.staging.work

    def _read_identity(self) -> _Identity | None:
        if identity := _read(self._identity_path, _Identity):
            return identity
        return next((finished.identity for finished in map(self._finished, self.files) if finished), None)

    def _record_path(self, file: WeightFile) -> Path:
        return self._records / f"{file.path.replace('/', '.')}.json"

    def _finished(self, file: WeightFile) -> _Finished | None:
        return _read(self._record_path(file), _Finished)

    def _whole(self, files: Sequence[WeightFile], trust_untouched: bool) -> dict[WeightFile, Finished]:
        """Those that are finished, and still as they were written."""
        whole, home = {}, DiskFolder(self._home)
        for file in files:
            finished, found = self._finished(file), home.file(file.path)
            if finished and found:
                is_trusted = trust_untouched and found.blob.version == finished.version
                if is_trusted or not self.staging.checksums.difference(found, finished.record):
                    whole[file] = Finished(finished.record, finished.source_stamp)
        return whole

    def _from_other_weights(self, whole: dict[WeightFile, Finished]) -> list[WeightFile]:
        return self._provenance.from_other_weights(whole, self._work(self._identity) if self._identity.shared else None)

    def _check_one_of(self, files: Sequence[WeightFile]) -> None:
        finished = {file: Finished(it.record, it.source_stamp) for file in files if (it := self._finished(file))}
        self._from_other_weights(self._provenance.sample(finished))

    def place(self, file: WeightFile) -> Path:
        return self._unfinished / file.path.replace("/", ".")

    @contextmanager
    def claim(self, mine: Sequence[WeightFile]) -> Iterator[list[WeightFile]]:
        """Those that are still to be written, each as an empty file at its place."""
        # Weights are not synced to disk, so a file that was finished before a power cut may not be whole.
        whole = self._whole(mine, trust_untouched=False)
        stale = self._from_other_weights(whole)
        self._check_one_of([file for file in self.files if file not in mine])
        wanted = [file for file in mine if file not in whole or file in stale]
        with ExitStack() as stack:
            with self.turn() as is_under_way:
                wanted = wanted if is_under_way else []
                for file in wanted:
                    lock = stack.enter_context(open(f"{self.place(file)}.lock", "ab"))
                    if not try_lock(lock.fileno(), fcntl.LOCK_EX):
                        raise ExportError(
                            f"another job is writing {file.path} of {self.staging.label}", "Give each rank to one job."
                        )
                    self._record_path(file).unlink(missing_ok=True)
                    self.place(file).unlink(missing_ok=True)
                    self.place(file).touch()
                    stack.callback(self.place(file).unlink, missing_ok=True)
            yield wanted

    def mark_finished(self, file: WeightFile, crc: int) -> None:
        destination, record = self._home / file.path, FileRecord.of(file.size, crc)
        found = DiskFolder(self._home).file(file.path)
        if self._identity.in_place and found and self.staging.checksums.difference(found, record):
            raise in_the_way(self.staging.label, [file.path])
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.place(file).replace(destination)
        _write(self._record_path(file), _Finished(self._identity, record, Version.of(destination), self._stamp))

    def discard(self) -> None:
        """The source is at fault, so there is nothing to resume. Other jobs' ranks are not ours to drop."""
        if not self._identity.shared:
            self.staging.keep = lambda: False

    def restore(self, earlier: EarlierExport, lost: list[str], progress: Progress | None) -> None:
        """Add the files that the very same export has lost. Call it during a turn."""
        out, scratch = self.staging.out, self.staging.work / "restored"
        weights = [file for file in self.files if file.path in lost]
        try:
            for path in earlier.expected.keys() & lost:
                (scratch / path).parent.mkdir(parents=True, exist_ok=True)
                (scratch / path).write_bytes(earlier.small_files.get(path, b""))
            write_weights(weights, [scratch / file.path for file in weights], lambda *_: None, progress)
            move_files(scratch, out)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        if MANIFEST_NAME in lost:
            write_whole(out / MANIFEST_NAME, encode_manifest(self.manifest, earlier.expected))

    def finish(self, small_files: dict[str, bytes]) -> list[int]:
        """Publish the export if every weight file is there. Otherwise, the ranks that it waits for."""
        staging = self.staging
        with self.turn() as is_under_way:
            if not is_under_way:  # another job was last
                return []
            whole = self._whole(self.files, trust_untouched=True)
            if missing := sorted({file.rank for file in self.files if file not in whole}):
                return missing
            self._from_other_weights(whole)
            records = {file.path: finished.record for file, finished in whole.items()}
            records |= {path: record_of(data) for path, data in small_files.items()}
            for path, data in (small_files | {MANIFEST_NAME: encode_manifest(self.manifest, records)}).items():
                (staging.folder / path).parent.mkdir(parents=True, exist_ok=True)
                (staging.folder / path).write_bytes(data)
            if self._identity.in_place:
                staging.add_to_output()
            else:
                staging.publish()
            staging.clear()
        return []


def _read(path: Path, kind: type[Record]) -> Record | None:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None


def _write(path: Path, record: msgspec.Struct) -> None:
    scratch = path.with_suffix(".tmp")
    scratch.write_bytes(json_bytes(msgspec.to_builtins(record)))  # msgspec cannot encode a path that is not UTF-8
    os.replace(scratch, path)
