"""The one writer of safetensors files. Every check is always on: stored checksums, NaN, infinity and overflow."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from isal.isal_zlib import crc32, crc32_combine

from trtllm_export.base.options import Progress
from trtllm_export.storage.checksums import Span, add_span, merged_spans, sparse_crc, verify_storage
from trtllm_export.storage.tensors import Locator, Storage
from trtllm_export.stream import windows
from trtllm_export.stream.disk import DiskSink
from trtllm_export.stream.dividing import divide, in_batches
from trtllm_export.stream.jobs import Job, Outcome, Scatter, run_jobs
from trtllm_export.stream.sinks import Sink
from trtllm_export.stream.threads import in_order
from trtllm_export.targets.plan import WeightFile

_Finished = Generator[tuple[int, int], None, None]  # the index of a file, and its CRC-32


class _Ledger:
    """A file is finished when its jobs are done and every storage that fed it has matched its checksum."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.written: dict[int, list[Span]] = defaultdict(list)
        self._spans: dict[Storage, list[Span]] = defaultdict(list)
        self._readers: Counter[Locator] = Counter()  # jobs to come, by unit
        self._fed: dict[Locator, frozenset[int]] = {}  # the files that each unit goes into
        self._waiting: Counter[int] = Counter()  # jobs and units to come, by file
        alike: dict[frozenset[int], frozenset[int]] = {}
        for job in jobs:
            files = alike.setdefault(job.files, job.files)
            self._waiting.update(files)
            for unit in job.units:
                self._readers[unit] += 1
                fed = self._fed.get(unit)
                self._waiting.update(files - fed if fed else files)
                self._fed[unit] = files | fed if fed else files

    def idle(self, files: int) -> list[int]:
        return [file for file in range(files) if not self._waiting[file]]

    def record(self, job: Job, outcome: Outcome) -> list[int]:
        """The files that this job finishes."""
        for file, spans in outcome.written:
            for span in spans:
                add_span(self.written[file], *span)
        for storage, spans in outcome.seen.items():
            self._spans[storage] += spans
        released = list(job.files)
        for unit in job.units:
            self._readers[unit] -= 1
            if not self._readers[unit]:
                assert isinstance(job, Scatter)
                storage = unit.locate().storage
                verify_storage(storage, job.tensor.name, self._spans.pop(storage, ()))
                released += self._fed.pop(unit)
                del self._readers[unit]
        self._waiting.subtract(released)
        return [file for file in sorted(set(released)) if not self._waiting[file]]


def write_weights(
    files: Sequence[WeightFile],
    places: Sequence[Path | Sink],
    on_finished: Callable[[WeightFile, int], None],
    progress: Progress | None = None,
) -> None:
    """Fill sinks, or existing files. `on_finished` gets each one, with its CRC-32, as soon as it is whole."""
    with ExitStack() as stack:
        sinks = [
            stack.enter_context(closing(place if isinstance(place, Sink) else DiskSink(place, file.size)))
            for file, place in zip(files, places, strict=True)
        ]
        for file, crc in stack.enter_context(closing(stream_weights(files, sinks, progress))):
            on_finished(file, crc)


def stream_weights(
    files: Sequence[WeightFile], sinks: Sequence[Sink], progress: Progress | None = None
) -> Generator[tuple[WeightFile, int], None, None]:
    """Yield each file, with its CRC-32, as soon as its sink has all of it."""
    done, total = 0, sum(file.size for file in files)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    parts = [part for file in files for tensor in file.tensors.values() for part in windows.parts_of(tensor)]
    by_windows = any(sink.is_sequential for sink in sinks) or any(part.tensor.is_remote for part in parts)
    with ExitStack() as stack:
        if any(part.update for part in parts):
            from threadpoolctl import threadpool_limits

            stack.enter_context(threadpool_limits(1, "blas"))  # our own threads already fill the cores
        del parts
        advance(0)
        stream = (_by_windows if by_windows else _by_source)(files, sinks, advance)
        for index, crc in stack.enter_context(closing(stream)):
            sinks[index].finish(crc)
            yield files[index], crc
    advance(total - done)


def _by_source(files: Sequence[WeightFile], sinks: Sequence[Sink], advance: Callable[[int], None]) -> _Finished:
    """Each byte of the source is read once, and goes to wherever it belongs. Padding is never written."""
    jobs = list(divide(files))
    ledger = _Ledger(jobs)
    headers = [_write_header(file, sink) for file, sink in zip(files, sinks, strict=True)]

    def finished(index: int) -> tuple[int, int]:
        return index, sparse_crc(files[index].size, [headers[index], *ledger.written.pop(index, ())])

    yield from map(finished, ledger.idle(len(files)))
    with closing(in_order(lambda batch: run_jobs(batch, sinks), in_batches(jobs))) as done:
        for job, outcome in (pair for batch, outcomes in done for pair in zip(batch, outcomes, strict=True)):
            yield from map(finished, ledger.record(job, outcome))
            advance(sum(span.size for _, spans in outcome.written for span in spans))


def _by_windows(files: Sequence[WeightFile], sinks: Sequence[Sink], advance: Callable[[int], None]) -> _Finished:
    for group in windows.written_together(files, sinks):
        crcs = _write_together([files[index] for index in group], [sinks[index] for index in group], advance)
        yield from zip(group, crcs, strict=True)


def _write_together(files: list[WeightFile], sinks: list[Sink], advance: Callable[[int], None]) -> list[int]:
    """From start to end. Returns their CRC-32 once every storage that fed them has matched its own."""
    headers = [file.layout[0] for file in files]
    for sink, header in zip(sinks, headers, strict=True):
        sink.start(windows.SINK_BYTES // len(sinks))
        sink.write(0, header)
    sizes, crcs = list(map(len, headers)), list(map(crc32, headers))
    unverified: dict[Storage, tuple[str, list[Span]]] = {}
    with closing(in_order(lambda it: windows.fill(it, len(files)), windows.windows(files), is_remote=True)) as filled:
        for _, (blocks, seen) in filled:
            for (storage, name), spans in seen.items():
                spans = merged_spans([*unverified.pop(storage, (name, []))[1], *spans])
                if sum(span.size for span in spans) == storage.file.size:
                    verify_storage(storage, name, spans)
                elif storage.crc is not None and not storage.verified:
                    unverified[storage] = name, spans
            for index, (block, crc) in enumerate(blocks):
                sinks[index].write(sizes[index], block)
                sizes[index], crcs[index] = sizes[index] + len(block), crc32_combine(crcs[index], crc, len(block))
            advance(sum(len(block) for block, _ in blocks))
    list(in_order(lambda storage: verify_storage(storage, *unverified[storage]), unverified, is_remote=True))
    return crcs


def _write_header(file: WeightFile, sink: Sink) -> Span:
    header = file.layout[0]
    sink.write(0, header)
    return Span(0, len(header), crc32(header))
