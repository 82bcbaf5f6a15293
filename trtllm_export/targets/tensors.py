"""From an entry of a table to a planned tensor: the steps that all formats share."""

from collections.abc import Iterator

from trtllm_export.plan.plan import PlannedTensor
from trtllm_export.plan.slots import Entry, Slot, entries, pack
from trtllm_export.plan.views import View
from trtllm_export.sources.binding import HEAD, Stack


def stored_view(stack: Stack, slot: Slot, zero_centered: bool) -> View:
    is_factor = stack.architecture.roles[slot.role].norm and slot.parameter == "weight"
    return stack.views[slot].compute(shift=-1) if is_factor and zero_centered else stack.views[slot]


def planned(entry: Entry, view: View, stack: Stack, dtype: str) -> PlannedTensor:
    slot = entry.slots[0]
    is_matrix = slot.parameter == "weight" and len(stack.architecture.roles[slot.role].shape) == 2
    return PlannedTensor((view.height, view.width) if is_matrix else (view.height,), dtype, view)


def whole_tensors(stack: Stack, format: str, dtype: str, zero_centered: bool) -> Iterator[tuple[Entry, PlannedTensor]]:
    """The tensors of a format that is not split, and that leaves a tied head out."""
    for entry in entries(stack.architecture, stack.spec, format):
        if not (stack.spec.tied and entry.slots == [HEAD]):
            view = pack(entry, [stored_view(stack, slot, zero_centered) for slot in entry.slots], stack.spec)
            yield entry, planned(entry, view, stack, dtype)
