"""Recognise an export that an earlier run finished, by its content, and find the files that it has lost."""

from collections.abc import Sequence
from contextlib import closing

from trtllm_export.base.errors import ExportError
from trtllm_export.output.manifest import MANIFEST_NAME, read_manifest
from trtllm_export.output.ownership import changed_files
from trtllm_export.output.records import Checksums, FileRecord, is_cut, record_of
from trtllm_export.storage.places import Place, folder_at
from trtllm_export.stream.checking import planned_checksums
from trtllm_export.targets.plan import WeightFile


class EarlierExport:
    """Whatever lies in `out`, compared with what a plan would write. Asking again reads only what has changed."""

    def __init__(
        self, out: Place, files: Sequence[WeightFile], small_files: dict[str, bytes], checksums: Checksums
    ) -> None:
        self.out, self.files, self.small_files, self.checksums = out, files, small_files, checksums
        self.expected = {path: record_of(data) for path, data in small_files.items()}
        self._sizes = {file.path: file.size for file in files} | {path: len(it) for path, it in small_files.items()}

    def is_same_export(self, first: Sequence[WeightFile]) -> bool:
        """The files of `first` are compared before the others, whose source is read only if those agree."""
        recorded = self._recorded()
        if {path: record.size for path, record in recorded.items()} != self._sizes:
            return False
        if any(recorded[path] != record for path, record in self.expected.items()):
            return False
        for group in (first, self.files):
            with closing(planned_checksums([file for file in group if file.path not in self.expected])) as planned:
                for file, crc in planned:
                    self.expected[file.path] = FileRecord.of(file.size, crc)
                    if recorded[file.path] != self.expected[file.path]:
                        return False
        return True

    def _recorded(self) -> dict[str, FileRecord]:
        """Where export.json is lost, a whole set of files speaks for itself."""
        if not self._lacks_manifest():
            manifest = read_manifest(self.out)
            return manifest.files if manifest else {}
        root = folder_at(self.out)
        files = {path: file for path in self._sizes if (file := root.file(path))}
        return {path: self.checksums.of(file) for path, file in files.items()} if len(files) == len(self._sizes) else {}

    def _lacks_manifest(self) -> bool:
        return (file := folder_at(self.out).file(MANIFEST_NAME)) is None or is_cut(file)

    def lost_files(self) -> list[str]:
        """Of the same export. A file that was altered is refused, since that may be the user's doing."""
        lost, problems = [MANIFEST_NAME] if self._lacks_manifest() else [], []
        root = folder_at(self.out)
        for path, record in self.expected.items():
            if (file := root.file(path)) is None:
                lost.append(path)
            elif difference := self.checksums.difference(file, record):
                problems.append(f"{path} {difference}")
        if problems:
            raise changed_files(self.out, problems)
        return lost


def out_of_date(folder: object) -> ExportError:
    return ExportError(
        f"{folder} is not the result of these inputs and options",
        "Pass --overwrite to redo the steps that changed, or choose another -o.",
    )
