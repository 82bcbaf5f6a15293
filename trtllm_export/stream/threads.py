"""Run work on every core, in flat memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 16  # each one's buffers count against our memory
_REMOTE_THREADS = 6


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(2, min(cores, _MOST_THREADS))


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], is_remote: bool = False
) -> Generator[tuple[Item, Result], None, None]:
    """Like Executor.map, but only a few items are under way at once, so memory stays flat and Ctrl-C is prompt.

    Work on a store mostly waits, so it gets more threads than cores, and its results are large, so few queue.
    """
    threads = _REMOTE_THREADS if is_remote else thread_count()
    pool = ThreadPoolExecutor(threads)
    pending: deque[tuple[Item, Future[Result]]] = deque()
    try:
        for item in items:
            pending.append((item, pool.submit(work, item)))
            if len(pending) > (threads if is_remote else 8 * threads):
                yield pending[0][0], pending.popleft()[1].result()
        while pending:
            yield pending[0][0], pending.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)
