"""Memory that each thread reuses, so that it stays in the cache and costs no page faults."""

import math
import threading

import numpy as np

from trtllm_export.base.dtypes import DTYPES, bits_of
from trtllm_export.storage.reading import Array


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.by_use: dict[str, Array] = {}


_buffers = _Buffers()


def buffer(use: str, shape: tuple[int, ...], dtype: str) -> Array:
    """Room for the bits of `dtype`, good until this thread asks for the same use again."""
    size, by_use = math.prod(shape) * DTYPES[dtype].size, _buffers.by_use
    if use not in by_use or by_use[use].size < size:
        by_use.pop(use, None)  # so that the old and the new are never held together
        by_use[use] = np.empty(size, np.uint8)
    return np.ndarray(shape, bits_of(dtype), by_use[use].data)
