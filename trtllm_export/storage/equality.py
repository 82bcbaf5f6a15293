"""Whether two stored tensors hold the same values."""

import numpy as np

from trtllm_export.storage.reading import Array, read_bits, read_tensor
from trtllm_export.storage.tensors import StoredTensor

_BLOCK_VALUES = 1 << 20


def same_rows(a: StoredTensor, b: StoredTensor, height: int) -> bool:
    """Of two matrices, in their first `height` rows."""
    if len(a.shape) != 2 or a.shape[1:] != b.shape[1:] or min(a.shape[0], b.shape[0]) < height:
        return False
    step = max(1, _BLOCK_VALUES // a.shape[1])
    read = read_bits if a.dtype == b.dtype else _read_float32
    for start in range(0, height, step):
        rows = range(start, min(start + step, height))
        if not np.array_equal(read(a.take(rows)), read(b.take(rows))):
            return False
    return True


def _read_float32(tensor: StoredTensor) -> Array:
    return read_tensor(tensor).astype(np.float32)
