"""From a table's entries to planned tensors: the steps that all formats share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from trtllm_export.model.stacks import Stack
from trtllm_export.model.tables.layouts import pack, slot_shapes
from trtllm_export.model.tables.slots import HEAD, Entry, Slot, entries, is_zero_centered
from trtllm_export.model.views import View, one_below_another
from trtllm_export.targets.plan import PlannedTensor
from trtllm_export.targets.splitting import Shard

if TYPE_CHECKING:
    from trtllm_export.targets.quantization import Quantizer


def _whole(view: View, slot: Slot, entry: Entry) -> View:
    return view


def planned_tensors(
    stack: Stack,
    wanted: Iterable[Entry],
    dtype: str,
    quantizer: Quantizer | None = None,
    *,
    format: str,
    zero_centered: bool,
    float32: Iterable[str] = (),
    shard: Shard = _whole,
) -> dict[str, PlannedTensor]:
    """By name."""
    stack = quantizer.smoothed(stack) if quantizer else stack
    roles = stack.architecture.roles

    def view_of(entry: Entry) -> View:
        views = []
        for slot in entry.slots:
            is_stored_less_one = zero_centered and is_zero_centered(stack.architecture, format, slot)
            view = stack.views[slot].compute(shift=-1) if is_stored_less_one else stack.views[slot]
            views.append(shard(view, slot, entry))
        return pack(entry, views)

    def plain(group: list[Entry]) -> PlannedTensor:
        entry, views = group[0], [view_of(entry) for entry in group]
        # A view is a matrix, so it has any further axes of the role as its width.
        inner = slot_shapes(entry, stack.architecture)[0][1:]
        shape = (views[0].height, *((views[0].width,) if len(inner) == 1 else inner))
        role = entry.slots[0].role
        is_kept = roles[role].keeps_float32 and all(part.tensor.dtype == "float32" for part in views[0].parts)
        own_dtype = "float32" if is_kept or role in float32 else dtype
        return PlannedTensor((len(group), *shape) if entry.stacked else shape, own_dtype, one_below_another(views))

    tensors: dict[str, PlannedTensor] = {}
    for group in _by_name(wanted):
        tensors |= (quantizer and quantizer.linear(group, shard)) or {group[0].name: plain(group)}
        if quantizer:
            tensors |= quantizer.cache_scales(group[0])
    return tensors


def _by_name(wanted: Iterable[Entry]) -> Iterator[list[Entry]]:
    for _, of_layer in groupby(wanted, lambda entry: entry.slots[0].layer):
        groups: dict[str, list[Entry]] = {}
        for entry in of_layer:
            groups.setdefault(entry.name, []).append(entry)
        yield from groups.values()


def unsplit_entries(stack: Stack, format: str) -> Iterator[Entry]:
    """Those of a format that is not split into ranks, and that as a rule leaves a tied head out."""
    every, naming = entries(stack.architecture, stack.spec, format), stack.architecture.naming(format)
    lacks_head = stack.spec.tied and not (naming and naming.stores_tied_head)
    return (entry for entry in every if not (lacks_head and entry.slots == [HEAD]))
