"""A checkpoint's rank files, joined into the tensors that one rank would hold. It undoes `Split.shard`."""

from collections.abc import Sequence

from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.split import Split
from trtllm_export.model.split_sizes import split_sizes, tp_problem
from trtllm_export.model.tables.layouts import row_groups, slot_shapes
from trtllm_export.model.tables.schema import Architecture, Role
from trtllm_export.model.tables.slots import Entry, entries
from trtllm_export.storage.files import File, read_each
from trtllm_export.storage.reshaping import concatenate, take_along
from trtllm_export.storage.safetensors import read_safetensors
from trtllm_export.storage.tensors import StoredTensor


def check_mapping(split: Split, ranks: int, spec: ModelSpec, what: object) -> None:
    if ranks != split.tp * split.pp:
        cause = f"world_size is {ranks}, but tp_size times pp_size is {split.tp * split.pp}."
    elif split.tp % split.ep or spec.experts % split.ep:
        cause = f"moe_ep_size is {split.ep}, which must divide tp_size and the count of experts."
    elif split.pp > spec.layers:
        cause = f"pp_size is {split.pp}, but there are {spec.layers} layers."
    elif not (cause := tp_problem(split_sizes(spec), split.tp, split.ep) or ""):
        return
    raise ExportError(f"{what} has a mapping that does not divide the model", cause, "Mend the config.")


def join_ranks(
    files: Sequence[File], table: Architecture, spec: ModelSpec, split: Split, table_axis: int, qkv_by_head: bool
) -> dict[str, StoredTensor]:
    """What the table does not name is passed on as it is, and what no rank holds is left out, for binding to judge.

    `table_axis` is that along which a parallel embedding is split. Without `qkv_by_head`, each rank holds Q, then K,
    then V, even where an engine reads them head by head.
    """
    ranks = list(read_each(read_safetensors, files))
    names = {entry.slots[0]: entry.name for entry in entries(table, spec, "trtllm")}
    joined = {}
    for stage in range(split.pp):
        members = range(stage * split.tp, (stage + 1) * split.tp)
        for entry in split.entries_of(stage, table, spec):
            if entry.slots[0].expert or not any(entry.name in ranks[rank] for rank in members):
                continue
            if lacking := [rank for rank in members if entry.name not in ranks[rank]]:
                raise damaged(files[lacking[0]], f"It lacks {entry.name}, which the other ranks of its stage hold")
            shards = [ranks[rank].pop(entry.name) for rank in members]
            if not qkv_by_head and "by_head_if_normed" in entry.layouts:
                shards = [_head_by_head(shard, spec.head_size) for shard in shards]
            tensor = _whole(shards, entry, table, split, table_axis)
            tensor.name = names[entry.slots[0]]
            joined[tensor.name] = tensor
    of_layers = {name for slot, name in names.items() if slot.layer is not None}
    for file, left in zip(files, ranks, strict=True):
        if misplaced := sorted(left.keys() & of_layers):
            raise damaged(file, f"It holds {misplaced[0]}, which is beyond the layers of its pipeline stage")
        joined = left | joined  # a later stage may keep a copy of the embedding
    return joined


def _head_by_head(qkv: StoredTensor, size: int) -> StoredTensor:
    rows = qkv.matrix_shape[0]
    if not rows or rows % (3 * size):  # binding reports the shape
        return qkv
    tops = (head + third for head in range(0, rows // 3, size) for third in range(0, rows, rows // 3))
    return concatenate([take_along(qkv, 0, range(top, top + size)) for top in tops], 0)


def _whole(
    shards: list[StoredTensor], entry: Entry, table: Architecture, split: Split, table_axis: int
) -> StoredTensor:
    first, shapes = shards[0], slot_shapes(entry, table)
    for shard in shards:
        if (shard.shape, shard.dtype) != (first.shape, first.dtype):
            raise damaged(shard, f"It is {shard.dtype} {list(shard.shape)}, unlike {first}")
    roles, heights = [table.roles[slot.role] for slot in entry.slots], [shape[0] for shape in shapes]
    if len(shards) == 1 or len(first.shape) != len(shapes[0]) + entry.stacked:
        return first
    if entry.stacked:
        blocks = [_joined(shards[block :: split.ep], entry, roles, heights, 1) for block in range(split.ep)]
        return concatenate(blocks, 0)
    if roles[0].split == "table" and not split.parallel_embedding:
        return first
    if roles[0].split == "table" and table_axis:
        return concatenate(shards, 1)
    if roles[0].split in ("table", "vocabulary"):
        padded = concatenate(shards, 0)
        return take_along(padded, 0, range(heights[0])) if 0 < padded.shape[0] - heights[0] < split.tp else padded
    return _joined(shards, entry, roles, heights, 0)


def _joined(shards: list[StoredTensor], entry: Entry, roles: list[Role], heights: list[int], axis: int) -> StoredTensor:
    """`axis` is that of the rows. Each shard holds its share of every slot, and the result holds the slots whole."""
    count, kind = len(shards), roles[0].split
    if kind is None or (kind == "columns" and entry.slots[0].parameter == "bias"):
        return shards[0]
    if kind == "columns":
        return concatenate(shards, axis + 1)
    if len(roles) == 1 or row_groups(entry, heights, entry.facts["kv_heads"]) > 1:  # which lie head after head
        return concatenate(shards, axis)
    # With fewer KV heads than ranks, neighbouring ranks hold the same head.
    distinct = [min(count, entry.facts["kv_heads"]) if role.split == "kv_heads" else count for role in roles]
    shares = [(height // ways, ways) for height, ways in zip(heights, distinct, strict=True)]
    if shards[0].shape[axis] != (expected := sum(height for height, _ in shares)):
        raise ExportError(
            f"{shards[0]} disagrees with its config",
            f"It has {shards[0].shape[axis]} rows, but the config gives each rank {expected}. Mend the config.",
        )
    pieces, top = [], 0
    for height, ways in shares[::-1] if "reversed" in entry.layouts else shares:
        pieces += [take_along(shard, axis, range(top, top + height)) for shard in shards[:: count // ways]]
        top += height
    return concatenate(pieces, axis)
