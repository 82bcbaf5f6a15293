"""Whether weight files that other runs finished came from the same weights as ours."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.output.records import FileRecord, fingerprint
from trtllm_export.storage.files import File
from trtllm_export.stream.checking import planned_checksums
from trtllm_export.targets.plan import WeightFile


class Finished(NamedTuple):
    record: FileRecord
    source_stamp: str


def source_stamp(files: Sequence[File]) -> str:
    """Equal only for the very same files, untouched. A copy has another, and is then compared by its content."""
    if any(file.blob.version is None for file in files):
        return os.urandom(16).hex()
    return fingerprint([(file.blob.path, file.blob.version) for file in files])


def another_source(label: str, cause: str, work: object) -> ExportError:
    return ExportError(
        f"{label} is being made from another source or with other options",
        f"{cause} Every job needs the same source, options and release.",
        f"To start afresh, remove {work}.",
    )


class Provenance:
    def __init__(self, label: str, stamp: str) -> None:
        self.label, self.stamp = label, stamp
        self._compared: dict[str, FileRecord] = {}  # what our own source gives for files of other runs

    def from_other_weights(self, whole: Mapping[WeightFile, Finished], shared_work: object | None) -> list[WeightFile]:
        """Those that our own source would not give. Jobs that share their work must not have any."""
        doubtful = [file for file, finished in whole.items() if finished.source_stamp != self.stamp]
        for file, crc in planned_checksums([file for file in doubtful if file.path not in self._compared]):
            self._compared[file.path] = FileRecord.of(file.size, crc)
        others = [file for file in doubtful if self._compared[file.path] != whole[file].record]
        if others and shared_work:
            names = listing((file.path for file in others), "and", 5)
            raise another_source(self.label, f"Other weights than this job's went into {names}.", shared_work)
        return others

    def sample(self, finished: Mapping[WeightFile, Finished]) -> dict[WeightFile, Finished]:
        """One file of other jobs' work stops most wrong jobs before they write. The last job compares all of it."""
        return dict(islice((item for item in finished.items() if item[1].source_stamp != self.stamp), 1))
