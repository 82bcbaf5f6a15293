"""How the slots that share a name lie in its tensor: `pack` joins them, and `unpack` takes them apart."""

from trtllm_export.model.tables.schema import Architecture
from trtllm_export.model.tables.slots import Entry, slot_shape
from trtllm_export.model.views import View, alternate, fuse, unfuse
from trtllm_export.storage.reshaping import as_matrix, every_nth
from trtllm_export.storage.tensors import Shape, StoredTensor


def is_transposed(entry: Entry) -> bool:
    return "transposed" in entry.layouts and entry.slots[0].parameter == "weight"


def untransposed(entry: Entry) -> Entry:
    """For what has a row for each output however the weight is stored, such as an adapter's B."""
    return entry._replace(layouts=[layout for layout in entry.layouts if layout != "transposed"])


def slot_shapes(entry: Entry, architecture: Architecture) -> list[Shape]:
    return [slot_shape(architecture.roles[slot.role], slot.parameter, entry.facts) for slot in entry.slots]


def packed_shape(entry: Entry, shapes: list[Shape]) -> Shape:
    shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    return shape[::-1] if is_transposed(entry) else shape


def row_groups(entry: Entry, heights: list[int], kv_groups: int) -> int:
    """Into how many slices each slot is cut, to lie in turn with the others' slices."""
    if "by_kv_head" in entry.layouts:
        return kv_groups
    if "by_head" in entry.layouts:
        return int(entry.facts["heads"])
    if "by_key_head" in entry.layouts:
        return int(entry.facts["delta_key_heads"])
    if "by_head_if_normed" in entry.layouts and entry.facts["qk_norm"] and heights[0] == heights[-1]:
        return int(heights[0] // entry.facts["head_size"])
    return 1


def pack(entry: Entry, views: list[View]) -> View:
    """The entry's tensor, from the views of its slots or of one rank's share of them."""
    kv_heads = views[-1].height // (entry.facts["head_size"] or 1)
    groups = row_groups(entry, [view.height for view in views], kv_heads)
    ordered = views[::-1] if "reversed" in entry.layouts else views
    view = alternate(ordered) if "alternating" in entry.layouts else fuse(ordered, groups)
    return view.transpose() if is_transposed(entry) else view


def unpack(entry: Entry, tensor: StoredTensor, heights: list[int], kv_groups: int | None = None) -> list[View]:
    """A view for each slot. Rows past `heights` are padding. `kv_groups` overrules the count of KV heads."""
    order = -1 if "reversed" in entry.layouts else 1
    transposed, matrix = is_transposed(entry), as_matrix(tensor)
    if "alternating" in entry.layouts:
        count = len(heights)
        views = [View.of(every_nth(matrix, int(transposed), start, count)) for start in range(count)]
        return [view.transpose() if transposed else view for view in views][::order]
    view = View.of(matrix).transpose() if transposed else View.of(matrix)
    groups = row_groups(entry, heights, kv_groups or entry.facts["kv_heads"])
    return unfuse(view, heights[::order], groups)[::order]
