"""A request to a store spends its time waiting, so many are made at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from threading import current_thread
from typing import TypeVar

from trtllm_export.base.errors import TransientError

Item = TypeVar("Item")
Result = TypeVar("Result")
_NAME = "request"
_pool = ThreadPoolExecutor(64, _NAME)  # its threads start when they are needed


class StoreError(TransientError):
    """A store refused or failed a request."""

    status: int | None = None  # of HTTP, if there was an answer


def concurrently(request: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Like `map`. What is read counts as read by the calling thread."""
    if len(items) < 2 or current_thread().name.startswith(_NAME):  # the pool must not wait for itself
        return [request(item) for item in items]
    futures = [_pool.submit(copy_context().run, request, item) for item in items]
    try:
        wait(futures, return_when="FIRST_EXCEPTION")
    finally:
        for future in futures:
            future.cancel()  # those that have not begun
    wait(begun := [future for future in futures if not future.cancelled()])  # so that none outlives the call
    return [future.result() for future in begun]
