"""Whether two stored tensors hold the same values."""

import numpy as np

from trtllm_export.base.dtypes import bits_of
from trtllm_export.storage.reading import read_tensor
from trtllm_export.storage.tensors import StoredTensor

_BLOCK_VALUES = 1 << 20


def same_rows(a: StoredTensor, b: StoredTensor, height: int) -> bool:
    """Of two matrices, in their first `height` rows."""
    if len(a.shape) != 2 or a.shape[1:] != b.shape[1:] or min(a.shape[0], b.shape[0]) < height:
        return False
    step = max(1, _BLOCK_VALUES // a.shape[1])
    for start in range(0, height, step):
        ours, theirs = (read_tensor(tensor.take(range(start, min(start + step, height)))) for tensor in (a, b))
        if a.dtype == b.dtype:
            ours, theirs = ours.view(bits_of(a.dtype)), theirs.view(bits_of(a.dtype))
        else:
            ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
        if not np.array_equal(ours, theirs):
            return False
    return True
