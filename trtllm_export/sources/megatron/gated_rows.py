"""Bring the rows of gated matrices to one order, all gate rows before all up rows, however the ranks saved them."""

import re

from trtllm_export.base.errors import damaged
from trtllm_export.storage.tensors import StoredTensor, join

_GATED = re.compile(r"(linear_fc1|dense_h_to_4h|hto4h_adapter\.linear_out)\.(weight|bias)$")
_STACKED = re.compile(r"decoder\.layers\.\D")
_ADAPTER = re.compile(r"linear_fc1\.adapter\.(?P<branch>adapter_\w+\.)?linear_out\.weight$")


def put_gates_first(tensors: dict[str, StoredTensor], ranks: int) -> None:
    """For storage in which each rank's [gate; up] follows the last one's."""
    for name, tensor in tensors.items():
        has_separate_up = "h_to_4h." in name and name.replace("h_to_4h.", "h_to_4h_2.") in tensors
        if _GATED.search(name) and not has_separate_up:
            stacked = _STACKED.search(name)
            ordered = [transpose_blocks(matrix, ranks, 2) for matrix in (tensor.unstack() if stacked else [tensor])]
            tensors[name] = _restack(tensor, ordered) if stacked else ordered[0]


def join_halves(tensors: dict[str, StoredTensor]) -> None:
    """FSDP, and torch_dist with singleton_local_shards, store the gate as `weight_w` and the other as `weight_v`."""
    for name in [name[:-2] for name in tensors if name.endswith(("fc1.weight_w", "fc1.bias_w"))]:
        gate = tensors.pop(f"{name}_w")
        if f"{name}_v" not in tensors:
            raise damaged(gate, "Only one of its gate and up halves is stored")
        tensors[name] = join([gate, tensors.pop(f"{name}_v")], 0)


def mend_adapter_rows(tensors: dict[str, StoredTensor], gated: bool) -> None:
    """NeMo 2 saves the B of every fc1 adapter as if it were gated, and until March 2025 saved none that way.

    The chunks tell which happened: A has one for each rank, and a B that was taken for gated has two.
    Canonical LoRA's branches are taken for gated too, and DoRA's magnitudes never are.
    """
    for name, b in tensors.items():
        if name.endswith("linear_fc1.adapter.weight_magnitude") and gated and len(b.chunks) > 1:
            tensors[name] = transpose_blocks(b, len(b.chunks), 2)
        elif (match := _ADAPTER.search(name)) and (a := tensors.get(name.replace("linear_out", "linear_in"))):
            ranks, has_both = len(a.chunks), gated and not match["branch"]
            if has_both and len(b.chunks) == ranks > 1:
                tensors[name] = transpose_blocks(b, ranks, 2)
            elif not has_both and len(b.chunks) == 2 * ranks > 2:
                tensors[name] = transpose_blocks(b, 2, ranks)


def transpose_blocks(tensor: StoredTensor, outer: int, inner: int) -> StoredTensor:
    """Blocks of rows that lie as [outer][inner], as [inner][outer]."""
    if not tensor.shape or tensor.shape[0] % (outer * inner):
        raise damaged(tensor, f"Its shape {list(tensor.shape)} does not divide among the ranks that saved it")
    height = tensor.shape[0] // (outer * inner)
    order = (block * inner + part for part in range(inner) for block in range(outer))
    return join([tensor.take(range(index * height, (index + 1) * height)) for index in order], 0)


def _restack(like: StoredTensor, layers: list[StoredTensor]) -> StoredTensor:
    chunks = [
        chunk._replace(offsets=(index, *chunk.offsets), sizes=(1, *chunk.sizes))
        for index, layer in enumerate(layers)
        for chunk in layer.chunks
    ]
    return StoredTensor(like.name, like.shape, like.dtype, chunks, like.home)
