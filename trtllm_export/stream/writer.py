"""The one writer of safetensors files. Every check is always on: stored checksums, NaN, infinity and overflow."""

from __future__ import annotations

import os
import struct
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TypeVar

from isal.isal_zlib import crc32

from trtllm_export.base.options import Progress
from trtllm_export.model.views import View
from trtllm_export.storage.checksums import Span, add_span, sparse_crc, verify_storage
from trtllm_export.storage.files import naming
from trtllm_export.storage.tensors import Locator, Storage
from trtllm_export.stream.disk import Sink, reserve
from trtllm_export.stream.jobs import Job, Outcome, Scatter, divide
from trtllm_export.targets.plan import WeightFile

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 8  # memory bandwidth is spent by then, and each thread's buffers count against our memory


def in_order(work: Callable[[Item], Result], items: Iterable[Item]) -> Generator[tuple[Item, Result], None, None]:
    """Like Executor.map, but only a few items are under way at once, so memory stays flat and Ctrl-C is prompt."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = max(2, min(cores, _MOST_THREADS))
    pool = ThreadPoolExecutor(threads)
    pending: deque[tuple[Item, Future[Result]]] = deque()
    try:
        for item in items:
            pending.append((item, pool.submit(work, item)))
            if len(pending) > 8 * threads:
                yield pending[0][0], pending.popleft()[1].result()
        while pending:
            yield pending[0][0], pending.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)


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
    paths: Sequence[Path],
    on_finished: Callable[[WeightFile, int], None],
    progress: Progress | None = None,
) -> None:
    """Fill the existing files at `paths`. `on_finished` gets each one, with its CRC-32, as soon as it is whole."""
    with ExitStack() as stack:
        sinks = [stack.enter_context(_opened(path, file.size)) for file, path in zip(files, paths, strict=True)]
        for file, crc in stack.enter_context(closing(stream_weights(files, sinks, progress))):
            on_finished(file, crc)


def stream_weights(
    files: Sequence[WeightFile], sinks: Sequence[Sink], progress: Progress | None = None
) -> Generator[tuple[WeightFile, int], None, None]:
    """Yield each file, with its CRC-32, as soon as its sink has all of it. Padding is never written."""
    jobs = list(divide(files))
    ledger, done, total = _Ledger(jobs), 0, sum(file.size for file in files)
    constants = [_write_constants(file, sink) for file, sink in zip(files, sinks, strict=True)]

    def finished(index: int) -> tuple[WeightFile, int]:
        sinks[index].flush()
        return files[index], sparse_crc(files[index].size, [*constants[index], *ledger.written.pop(index, ())])

    with ExitStack() as stack:
        if any(route.part.update for job in jobs if isinstance(job, Scatter) for route in job.routes):
            from threadpoolctl import threadpool_limits

            stack.enter_context(threadpool_limits(1, "blas"))  # our own threads already fill the cores
        if progress:
            progress(0, total)
        yield from map(finished, ledger.idle(len(files)))
        for job, outcome in stack.enter_context(closing(in_order(lambda job: job.run(sinks), jobs))):
            yield from map(finished, ledger.record(job, outcome))
            done += sum(span.size for _, spans in outcome.written for span in spans)
            if progress:
                progress(done, total)
    if progress:
        progress(total, total)


@contextmanager
def _opened(path: Path, size: int) -> Iterator[Sink]:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        with naming(path):
            reserve(descriptor, size)
        yield Sink(str(path), descriptor)
    finally:
        os.close(descriptor)


def _write_constants(file: WeightFile, sink: Sink) -> list[Span]:
    """The header and the scales."""
    header, offsets = file.layout
    blocks = [(0, header)]
    for name, tensor in file.tensors.items():
        if not isinstance(tensor.content, View):
            blocks.append((offsets[name], struct.pack(f"<{len(tensor.content)}f", *tensor.content)))
    for offset, block in blocks:
        sink.write(offset, block)
    return [Span(offset, len(block), crc32(block)) for offset, block in blocks]
