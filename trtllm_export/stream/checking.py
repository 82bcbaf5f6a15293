"""CRC-32 on every core: of files that exist, and of those that a plan would write."""

from collections.abc import Generator, Sequence

from isal.isal_zlib import crc32_combine

from trtllm_export.storage.checksums import file_crc
from trtllm_export.storage.files import File
from trtllm_export.storage.versions import watch
from trtllm_export.stream.dividing import JOB_BYTES
from trtllm_export.stream.sinks import Sink
from trtllm_export.stream.threads import in_order
from trtllm_export.stream.writer import stream_weights
from trtllm_export.targets.plan import WeightFile


def file_checksums(files: Sequence[File]) -> list[int]:
    for file in files:
        watch(file.blob)  # here, since the threads that read are not watched
    pieces = (
        (index, file.part(start, min(JOB_BYTES, file.size - start)))
        for index, file in enumerate(files)
        for start in range(0, file.size, JOB_BYTES)
    )
    checksums, is_remote = [0] * len(files), any(file.blob.is_remote for file in files)
    for (index, piece), crc in in_order(lambda item: file_crc(item[1]), pieces, is_remote):
        checksums[index] = crc32_combine(checksums[index], crc, piece.size)
    return checksums


def planned_checksums(files: Sequence[WeightFile]) -> Generator[tuple[WeightFile, int], None, None]:
    """Convert without writing. This tells whether an earlier run's file came from the same weights as ours."""
    return stream_weights(files, [Sink()] * len(files))
