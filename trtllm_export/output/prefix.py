"""An output in an object store: what lies there, and whether it is ours to replace.

A store has neither locks nor renames. Each upload is announced in a journal under the hidden work prefix instead, so
that whatever a killed run leaves is known by its checksum. Entries are only ever added, until the export is whole.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.output.manifest import MANIFEST_NAME, Manifest, inventory_of_export, manifest_in
from trtllm_export.output.ownership import (
    WORK_INSIDE,
    already_exists,
    changed_files,
    check_unchanged,
    foreign_files,
    is_config,
    not_our_output,
)
from trtllm_export.output.records import Checksums, FileRecord, fingerprint, is_cut, walk
from trtllm_export.storage.blobs import FileChanged
from trtllm_export.storage.buckets import Upload, bucket_and_key, part_bytes
from trtllm_export.storage.documents import json_bytes, read_json, typed
from trtllm_export.storage.files import File, read_each
from trtllm_export.storage.reading import Array
from trtllm_export.storage.requests import StoreError, concurrently
from trtllm_export.stream.sinks import Sink

Result = TypeVar("Result")
_LOOKS = 8  # at a prefix that other jobs keep changing


class ObjectRecord(msgspec.Struct, frozen=True):
    """An upload is announced three times: as it begins, with `record` before it shows, and with `version` after."""

    upload: str  # a random name
    path: str
    fingerprint: str
    source: str
    source_stamp: str
    shared: bool
    record: FileRecord | None = None
    version: str | None = None

    @property
    def name(self) -> str:
        return f"{self.upload}.{'finished' if self.version else 'written' if self.record else 'begun'}.json"


@dataclass
class Survey:
    """One look at the prefix."""

    objects: dict[str, File]
    journal: list[ObjectRecord]
    manifest: Manifest | None
    is_manifest_cut: bool

    @property
    def configs(self) -> list[str]:
        return [name for name in self.objects if is_config(name)]

    @property
    def exported(self) -> dict[str, FileRecord]:
        return self.manifest.files if self.manifest else {}

    def records(self, name: str) -> list[FileRecord]:
        """All that we may have written under that name."""
        written = (entry.record for entry in self.journal if entry.path == name)
        return [record for record in (*written, self.exported.get(name)) if record]

    def version(self, name: str) -> object:
        return self.objects[name].blob.version if name in self.objects else None

    def unfinished(self) -> set[str]:
        """The paths of uploads that were begun, and have not ended."""
        ended = {entry.upload for entry in self.journal if entry.version}
        return {entry.path for entry in self.journal if entry.upload not in ended}


@dataclass
class _ObjectSink(Sink):
    upload: Upload
    is_sequential = True

    def write(self, offset: int, block: bytes | Array) -> None:
        self.upload.write(block if isinstance(block, bytes) else block.data)


class Prefix:
    """To a store what Staging is to a disk."""

    is_interrupted = False  # whatever a killed run leaves is settled by finishing the export
    scratch = None  # for expanding a gzip archive

    def __init__(self, url: str, overwrite: bool, shared: bool, is_file: bool) -> None:
        self.label, self.overwrite, self.shared, self.is_file = url, overwrite, shared, is_file
        self.bucket, self._key = bucket_and_key(url)
        self.out, self.checksums = url.rstrip("/"), Checksums()
        self._entries: dict[str, ObjectRecord] = {}  # by URL. None ever changes

    @property
    def store(self) -> Path:
        """Where calibration works. It needs a disk, at a path that a later run finds again."""
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return Path(cache, "trtllm-export", f"calibration-{fingerprint(self.out)}")

    def __enter__(self) -> Prefix:
        return self

    def __exit__(self, *exception: object) -> None:
        """Each upload tidies up after itself."""

    def free_bytes(self) -> None:
        """A store is never full."""

    def require_room(self, needed: int) -> None:
        """A store is never full."""

    def key(self, name: str) -> str:
        return f"{self._key}/{name}".lstrip("/")

    @property
    def has_work(self) -> bool:
        return not self.is_file and bool(self.bucket.folder(self.key(WORK_INSIDE)).names())

    def announce(self, entry: ObjectRecord) -> None:
        self.bucket.overwrite(self.key(f"{WORK_INSIDE}/{entry.name}"), json_bytes(msgspec.to_builtins(entry)))

    def forget(self, entries: Iterable[ObjectRecord]) -> None:
        concurrently(self.bucket.delete, [self.key(f"{WORK_INSIDE}/{entry.name}") for entry in entries])

    def survey(self) -> Survey:
        """The objects are listed before the journal, which therefore has the entry of each one that is ours."""
        root = self.bucket.folder(self._key)
        objects = dict(islice(walk(root), limits.ARCHIVE_MEMBERS))
        journal = [file for _, file in walk(self.bucket.folder(self.key(WORK_INSIDE)), depth=0)]
        cut = MANIFEST_NAME in objects and is_cut(objects[MANIFEST_NAME])
        return Survey(objects, read_each(self._entry, journal), None if cut else manifest_in(root), cut)

    def _entry(self, file: File) -> ObjectRecord:
        if file.label not in self._entries:
            self._entries[file.label] = typed(read_json(file), ObjectRecord, f"{file} is damaged", "Delete it.")
        return self._entries[file.label]

    def settled(self, step: Callable[[Survey], Result]) -> Result:
        """Take a step that may be repeated. Another job may upset it, so it fails only if nothing has moved since."""
        for look in range(1, _LOOKS):
            survey = None
            try:
                return step(survey := self.survey())
            except ExportError as error:
                if not (isinstance(error, FileChanged) or self._has_moved(survey, error)):
                    raise
            time.sleep(0.02 * look)
        return step(self.survey())

    def _has_moved(self, survey: Survey | None, error: ExportError) -> bool:
        if survey is None or isinstance(error, StoreError):
            return False
        return survey.objects != dict(islice(walk(self.bucket.folder(self._key)), limits.ARCHIVE_MEMBERS))

    def check_destination(self, by_checksum: bool = True) -> None:
        """Refuse now what would be refused later. An object that is read now is not read again."""
        if self.is_file:
            self._check_file(by_checksum)
        else:
            self.settled(lambda survey: self.check(survey, survey.objects if by_checksum else ()))

    def check(self, survey: Survey, by_checksum: Iterable[str]) -> None:
        has_export = survey.manifest or survey.is_manifest_cut
        is_object = self._key and (file := self.bucket.file(self._key)) and file.size
        if is_object or (survey.objects and not has_export and not survey.journal):
            raise not_our_output(self.label)
        # A run that was killed while it published has left its export.json, and its journal vouches for the weights.
        finished = {entry.path: entry.record for entry in survey.journal if entry.version}
        weights = {name: record for name, record in survey.exported.items() if name.endswith(".safetensors")}
        is_half_published = weights and all(finished.get(name) == record for name, record in weights.items())
        if has_export and not self.overwrite and not is_half_published:
            raise already_exists(self.label)
        if not survey.is_manifest_cut:  # then an object may still be replaced by the same bytes
            self.require_ours(survey, by_checksum, {})

    def content(self, survey: Survey, name: str) -> FileRecord:
        """The store's word that an upload of ours is untouched saves reading it."""
        for entry in survey.journal:
            if entry.record and (entry.path, entry.version) == (name, survey.version(name)):
                return entry.record
        return self.checksums.of(survey.objects[name])

    def require_ours(self, survey: Survey, by_checksum: Iterable[str], new: dict[str, FileRecord]) -> None:
        """Refuse an object that was added, and any of `by_checksum` that is neither as it was written nor `new`."""
        record = MANIFEST_NAME if survey.manifest or survey.is_manifest_cut else None
        known = {record, *survey.exported, *new, *(entry.path for entry in survey.journal if entry.record)}
        if not survey.is_manifest_cut and (strangers := sorted(survey.objects.keys() - known)):
            raise foreign_files(self.label, strangers)
        problems = []
        for name in sorted((survey.objects.keys() - {MANIFEST_NAME}).intersection(by_checksum)):
            if (found := self.content(survey, name)) != new.get(name) and found not in survey.records(name):
                if not (records := survey.records(name)):
                    raise foreign_files(self.label, [name])
                problems.append(f"{name} {self.checksums.difference(survey.objects[name], records[-1])}")
        if problems:
            raise changed_files(self.label, problems)

    def remove(self, survey: Survey, names: Iterable[str]) -> None:
        """config.json goes first. No store deletes on a condition, so each object gets a last look."""
        for name in sorted(names, key=lambda name: not is_config(name)):
            if not survey.objects[name].blob.is_unchanged():
                raise FileChanged(f"{survey.objects[name]} was written by something else meanwhile")
            self.bucket.delete(self.key(name))
            del survey.objects[name]

    def _check_file(self, by_checksum: bool) -> None:
        if (found := self.bucket.entry(self._key)) is None and self._key:
            return
        if not isinstance(found, File) or (inventory := inventory_of_export(self.out)) is None:
            raise not_our_output(self.label)
        if not self.overwrite:
            raise already_exists(self.label)
        check_unchanged(self.label, self.out, inventory, self.checksums if by_checksum else None)

    @contextmanager
    def new_file(self, size: int) -> Iterator[Sink]:
        """For an output that is one object of about `size` bytes. It shows if the block ends without an error."""
        self._check_file(by_checksum=True)
        self.bucket.abort_uploads(self._key)  # a killed run's
        upload = self.bucket.upload(self._key, part_bytes(size + size // 8), parts_at_once=4)
        try:
            yield _ObjectSink(upload)
            self._check_file(by_checksum=True)
            upload.complete()
        except BaseException:
            upload.abort()
            raise
