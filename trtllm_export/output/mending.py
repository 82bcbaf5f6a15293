"""Recognise an export that an earlier run finished, by its content, and restore the files that it has lost."""

import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import Progress
from trtllm_export.output.manifest import MANIFEST_NAME, Manifest, encode_manifest, read_manifest
from trtllm_export.output.ownership import changed_files
from trtllm_export.output.places import write_whole
from trtllm_export.output.records import Checksums, FileRecord, is_cut, record_of
from trtllm_export.output.swapping import move_files
from trtllm_export.storage.files import DiskFolder
from trtllm_export.stream.checking import planned_checksums
from trtllm_export.stream.writer import write_weights
from trtllm_export.targets.plan import WeightFile


class EarlierExport:
    """Whatever lies in `out`, compared with what a plan would write. Asking again reads only what has changed."""

    def __init__(
        self, out: Path, files: Sequence[WeightFile], small_files: dict[str, bytes], checksums: Checksums
    ) -> None:
        self.out, self.files, self.small_files, self.checksums = out, files, small_files, checksums
        self._root = DiskFolder(out)
        self._expected = {path: record_of(data) for path, data in small_files.items()}
        self._sizes = {file.path: file.size for file in files} | {path: len(it) for path, it in small_files.items()}

    def is_same_export(self, first: Sequence[WeightFile]) -> bool:
        """The files of `first` are compared before the others, whose source is read only if those agree."""
        recorded = self._recorded()
        if {path: record.size for path, record in recorded.items()} != self._sizes:
            return False
        if any(recorded[path] != record for path, record in self._expected.items()):
            return False
        for group in (first, self.files):
            with closing(planned_checksums([file for file in group if file.path not in self._expected])) as planned:
                for file, crc in planned:
                    self._expected[file.path] = FileRecord.of(file.size, crc)
                    if recorded[file.path] != self._expected[file.path]:
                        return False
        return True

    def _recorded(self) -> dict[str, FileRecord]:
        """Where export.json is lost, a whole set of files speaks for itself."""
        if not self._lacks_manifest():
            manifest = read_manifest(self.out)
            return manifest.files if manifest else {}
        files = {path: file for path in self._sizes if (file := self._root.file(path))}
        return {path: self.checksums.of(file) for path, file in files.items()} if len(files) == len(self._sizes) else {}

    def _lacks_manifest(self) -> bool:
        return not (self.out / MANIFEST_NAME).exists() or is_cut(self.out / MANIFEST_NAME)

    def lost_files(self) -> list[str]:
        """Of the same export. A file that was altered is refused, since that may be the user's doing."""
        lost, problems = [MANIFEST_NAME] if self._lacks_manifest() else [], []
        for path, record in self._expected.items():
            if (file := self._root.file(path)) is None:
                lost.append(path)
            elif difference := self.checksums.difference(file, record):
                problems.append(f"{path} {difference}")
        if problems:
            raise changed_files(self.out, problems)
        return lost

    def restore(self, lost: list[str], manifest: Manifest, scratch: Path, progress: Progress | None) -> None:
        weights = [file for file in self.files if file.path in lost]
        try:
            for path in self._sizes.keys() & lost:
                (scratch / path).parent.mkdir(parents=True, exist_ok=True)
                (scratch / path).write_bytes(self.small_files.get(path, b""))
            write_weights(weights, [scratch / file.path for file in weights], lambda *_: None, progress)
            move_files(scratch, self.out)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        if MANIFEST_NAME in lost:
            write_whole(self.out / MANIFEST_NAME, encode_manifest(manifest, self._expected))


def out_of_date(folder: object) -> ExportError:
    return ExportError(
        f"{folder} is not the result of these inputs and options",
        "Pass --overwrite to redo the steps that changed, or choose another -o.",
    )
