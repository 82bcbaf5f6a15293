"""One job's part in an export to an object store.

Each weight file is one multipart upload to its final key, where it shows only when it is whole. The earlier export's
config.json is withdrawn just before the first of them replaces anything. Whichever job finds all of them finished
publishes, config.json last. Every step can be repeated, by a rerun or by several jobs at once.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from msgspec.structs import replace

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import Progress
from trtllm_export.output.manifest import MANIFEST_NAME, Manifest, encode_manifest
from trtllm_export.output.mending import EarlierExport
from trtllm_export.output.ownership import already_exists, is_config
from trtllm_export.output.prefix import ObjectRecord, Prefix, Survey
from trtllm_export.output.provenance import Finished, Provenance, another_source
from trtllm_export.output.records import FileRecord, record_of
from trtllm_export.storage.blobs import FileChanged
from trtllm_export.storage.buckets import Upload, part_bytes
from trtllm_export.storage.reading import Array
from trtllm_export.storage.requests import StoreError, concurrently
from trtllm_export.stream.sinks import Sink
from trtllm_export.stream.writer import write_weights
from trtllm_export.targets.plan import WeightFile

_MOST_PARTS_AT_ONCE = 8


class UploadSink(Sink):
    """It holds nothing until it starts, so it can be sent to a Ray worker, which then does all of this."""

    is_sequential = True

    def __init__(self, prefix: Prefix, entry: ObjectRecord, size: int, checked: set[str]) -> None:
        self._prefix, self._entry, self._checked = prefix, entry, checked
        self._key, self._part_bytes = prefix.key(entry.path), part_bytes(size)
        self.least_memory = 2 * self._part_bytes  # one part is filled while another is sent
        self._upload: Upload | None = None

    def start(self, memory: int) -> None:
        prefix, self._entry = self._prefix, replace(self._entry, upload=os.urandom(8).hex())
        if self._entry.path in prefix.settled(Survey.unfinished):
            prefix.bucket.abort_uploads(self._key)  # a killed job's
        prefix.announce(self._entry)
        at_once = max(1, min(memory // self._part_bytes - 1, _MOST_PARTS_AT_ONCE))
        self._upload = prefix.bucket.upload(self._key, self._part_bytes, at_once)

    def write(self, offset: int, block: bytes | Array) -> None:
        assert self._upload
        self._upload.write(block if isinstance(block, bytes) else block.data)

    def finish(self, crc: int) -> None:
        assert self._upload
        prefix, record = self._prefix, FileRecord.of(self._upload.size, crc)
        prefix.settled(lambda survey: self._make_way(survey, record))
        prefix.announce(written := replace(self._entry, record=record))
        version, self._upload = self._upload.complete(), None
        prefix.announce(replace(written, version=version))

    def _make_way(self, survey: Survey, record: FileRecord) -> None:
        prefix, path = self._prefix, self._entry.path
        spoils_export = (survey.manifest or survey.is_manifest_cut) and survey.exported.get(path) != record
        if spoils_export and not prefix.overwrite:
            raise already_exists(prefix.label)
        withdrawn = survey.configs if spoils_export and survey.manifest else []
        prefix.require_ours(survey, {path, *withdrawn, *(self._checked if withdrawn else ())}, {path: record})
        prefix.remove(survey, withdrawn)

    def close(self) -> None:
        upload, self._upload = self._upload, None
        if upload and upload.abort():  # or else the entry stays, and the next run tries again
            with suppress(StoreError):
                self._prefix.forget([self._entry])


class UploadJob:
    """To a Prefix what ExportJob is to a Staging."""

    def __init__(self, prefix: Prefix, manifest: Manifest, files: Sequence[WeightFile], stamp: str) -> None:
        self.prefix, self.manifest, self.files = prefix, manifest, files
        self._entry = ObjectRecord("", "", manifest.fingerprint, manifest.source, stamp, prefix.shared)
        self._provenance = Provenance(prefix.label, stamp)
        self._mine: dict[str, FileRecord] = {}
        self._checked: set[str] = set()  # the objects that this job reads before it touches an earlier export
        self._earlier_manifest: object = None  # the version of export.json when this job began

    def turn(self) -> AbstractContextManager[None]:
        return nullcontext()

    def join(self) -> None:
        self.prefix.settled(self._join)

    def _join(self, survey: Survey) -> None:
        published = survey.manifest.fingerprint if survey.manifest and survey.configs else None
        for entry in survey.journal:
            is_other = entry.shared and entry.fingerprint not in (self.manifest.fingerprint, published)
            if is_other and (self.prefix.shared or entry.record):
                raise another_source(self.prefix.label, f"Its other ranks come from {entry.source}.", self.prefix.label)
        self._earlier_manifest = survey.version(MANIFEST_NAME)
        self.prefix.check(survey, ())

    def _whole(self, survey: Survey, files: Sequence[WeightFile]) -> dict[WeightFile, Finished]:
        """Those that are finished, and still as they were written."""
        ours = [entry for entry in survey.journal if entry.version and entry.fingerprint == self.manifest.fingerprint]
        ours.sort(key=lambda entry: entry.source_stamp == self._entry.source_stamp)  # of two alike, the last is kept
        whole, by_path = {}, {file.path: file for file in files if file.path in survey.objects}
        for entry in ours:
            if entry.path in by_path and entry.record and entry.record == self.prefix.content(survey, entry.path):
                whole[by_path[entry.path]] = Finished(entry.record, entry.source_stamp)
        return whole

    def _from_other_weights(self, survey: Survey, whole: dict[WeightFile, Finished]) -> list[WeightFile]:
        is_shared = any(entry.shared for entry in survey.journal if entry.fingerprint == self.manifest.fingerprint)
        return self._provenance.from_other_weights(whole, self.prefix.label if is_shared else None)

    @contextmanager
    def claim(self, mine: Sequence[WeightFile]) -> Iterator[list[WeightFile]]:
        """Those that are still to be written."""
        yield self.prefix.settled(lambda survey: self._claim(survey, mine))

    def _claim(self, survey: Survey, mine: Sequence[WeightFile]) -> list[WeightFile]:
        whole = self._whole(survey, self.files)
        kept = {file: whole[file] for file in mine if file in whole}
        stale = self._from_other_weights(survey, kept)
        self._from_other_weights(survey, self._provenance.sample({it: whole[it] for it in whole if it not in kept}))
        self._mine = {file.path: finished.record for file, finished in kept.items()}
        # Weights that other jobs replace are theirs to read, and those that none replaces are the last job's.
        weights = {name for name in survey.objects if name.endswith(".safetensors") and self.prefix.shared}
        self._checked = survey.objects.keys() - (weights - {file.path for file in mine})
        if not survey.is_manifest_cut:
            self.prefix.require_ours(survey, self._checked, {})
        return [file for file in mine if file not in kept or file in stale]

    def place(self, file: WeightFile) -> Sink:
        return UploadSink(self.prefix, replace(self._entry, path=file.path), file.size, self._checked)

    def mark_finished(self, file: WeightFile, crc: int) -> None:
        self._mine[file.path] = FileRecord.of(file.size, crc)

    def discard(self) -> None:
        """Finished files stay, since they may have replaced others. A rerun keeps those that its source still gives."""

    def restore(self, earlier: EarlierExport, lost: list[str], progress: Progress | None) -> None:
        """Take the files of the very same export for finished, and complete it."""
        survey = self.prefix.settled(lambda survey: survey)
        if not lost and not survey.journal:
            return
        self._earlier_manifest = None  # so that it is kept
        kept = [
            replace(
                self._entry, upload=os.urandom(8).hex(), path=path, record=record, version=str(survey.version(path))
            )
            for path, record in earlier.expected.items()
            if path in survey.objects and self.prefix.content(survey, path) == record
        ]
        concurrently(self.prefix.announce, kept)
        weights = [file for file in self.files if file.path in lost]
        write_weights(weights, [self.place(file) for file in weights], self.mark_finished, progress)
        self.finish(earlier.small_files)

    def finish(self, small_files: dict[str, bytes]) -> list[int]:
        """Publish the export if every weight file is there. Otherwise, the ranks that it waits for."""
        return self.prefix.settled(lambda survey: self._finish(survey, small_files))

    def _finish(self, survey: Survey, small_files: dict[str, bytes]) -> list[int]:
        whole = self._published_meanwhile(survey) | self._whole(survey, self.files)
        if missing := [file for file in self.files if file not in whole]:
            if any(file.path in self._mine for file in missing):
                raise self._overtaken()
            return sorted({file.rank for file in missing})
        if self._from_other_weights(survey, whole):
            raise self._overtaken()
        records = {file.path: finished.record for file, finished in whole.items()}
        self._publish(survey, records | {path: record_of(data) for path, data in small_files.items()}, small_files)
        after = self.prefix.survey()
        for path, record in records.items():  # another export into the same prefix may have got in between
            is_touched = after.version(path) != survey.version(path)
            if is_touched and (path not in after.objects or self.prefix.content(after, path) != record):
                self.prefix.remove(after, after.configs if after.exported.get(path) == record else [])
                raise self._overtaken()
        for path in survey.unfinished():
            self.prefix.bucket.abort_uploads(self.prefix.key(path))
        self.prefix.forget(survey.journal)
        return []

    def _is_published_meanwhile(self, survey: Survey) -> bool:
        is_new = survey.version(MANIFEST_NAME) != self._earlier_manifest
        is_alike = survey.manifest is not None and survey.manifest.fingerprint == self.manifest.fingerprint
        return is_new and is_alike and all(survey.exported.get(path) == it for path, it in self._mine.items())

    def _published_meanwhile(self, survey: Survey) -> dict[WeightFile, Finished]:
        """The job that was last has compared all the weights, and may have removed the journal."""
        files = [it for it in self.files if it.path in survey.objects] if self._is_published_meanwhile(survey) else []
        return {file: Finished(survey.exported[file.path], self._entry.source_stamp) for file in files}

    def _publish(self, survey: Survey, records: dict[str, FileRecord], small_files: dict[str, bytes]) -> None:
        """At each moment, every object is listed in export.json or in the journal."""
        prefix = self.prefix
        others = survey.objects.keys() - {MANIFEST_NAME, *(file.path for file in self.files)}
        prefix.require_ours(survey, others, records)
        if survey.exported != records:
            if survey.manifest and not prefix.overwrite:
                raise already_exists(prefix.label)
            prefix.remove(
                survey, [it for it in others if is_config(it) or prefix.content(survey, it) != records.get(it)]
            )
        if survey.exported != records or (prefix.overwrite and not self._is_published_meanwhile(survey)):
            data = encode_manifest(self.manifest, records)
            prefix.bucket.put(prefix.key(MANIFEST_NAME), data, survey.objects.get(MANIFEST_NAME))
        absent = [path for path in small_files if path not in survey.objects]
        for paths in ([it for it in absent if not is_config(it)], [it for it in absent if is_config(it)]):
            concurrently(lambda path: prefix.bucket.put(prefix.key(path), small_files[path], None), paths)

    def _overtaken(self) -> ExportError:
        return FileChanged(f"another job is writing {self.prefix.label}", "Wait for it to end, or choose another -o.")
