"""What the mapping tables say of a transformers model. Nothing else that runs or verifies a model consults them.

They set a Hugging Face model against one of another class or format, and give reports their words. transformers runs
the model whatever they say, so a wrong table shows as a layer that computes something else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trtllm_export.base.errors import ExportError
from trtllm_export.model.flattening import Facts
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.tables.layouts import is_transposed, row_groups
from trtllm_export.model.tables.schema import Architecture, Role
from trtllm_export.model.tables.slots import Entry, Slot, entries, is_zero_centered, slot_shape
from trtllm_export.runtime.deferred import Deferred
from trtllm_export.runtime.errors import Unloadable
from trtllm_export.runtime.hf.keys import find_rules
from trtllm_export.runtime.tensors import as_matrix
from trtllm_export.runtime.weights import Weight, WeightKey, WeightsByKey, consecutive, part_of, whole_weight
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.hf.config import describe_hf


@dataclass
class HfTable:
    """The table of one model's class, applied to its config."""

    label: str
    model: Any
    architecture: Architecture
    spec: ModelSpec
    unread_keys: list[str]  # of the config, that are neither in the spec nor known to be harmless

    @cached_property
    def _entries(self) -> dict[str, list[Entry]]:
        """By name, of which stacked experts share one."""
        by_name: dict[str, list[Entry]] = {}
        for entry in entries(self.architecture, self.spec, "hf"):
            by_name.setdefault(entry.name, []).append(entry)
        return by_name

    @cached_property
    def _by_parameter(self) -> dict[str, list[Entry]]:
        """The table names a checkpoint's keys, which transformers may rename and stack as it loads them."""
        rules = find_rules(self.model, self._entries)
        stacking = (rule for rule in rules if rule.only_stacks)
        return {rule.target: [entry for key in rule.keys for entry in self._entries[key]] for rule in stacking}

    @cached_property
    def _first_slots(self) -> dict[str, Slot]:
        return {name: found[0].slots[0] for name, found in self._by_parameter.items()}

    @cached_property
    def _factors(self) -> dict[str, Role]:
        slots = self._first_slots.items()
        return {name: self.architecture.roles[slot.role] for name, slot in slots if slot.parameter == "weight"}

    @cached_property
    def parts(self) -> dict[str, str]:
        """By the name of the parameter."""
        return {name: part_of(slot.role) for name, slot in self._first_slots.items()}

    @cached_property
    def sites(self) -> dict[str, str]:
        """By the name of a linear's parameter."""
        return {name: role.site for name, role in self._factors.items() if role.site}

    @cached_property
    def norms(self) -> dict[str, float]:
        """By the name of each norm's factor, what the model adds to it."""
        return {name: self._offset(self._first_slots[name]) for name, role in self._factors.items() if role.norm}

    def _offset(self, slot: Slot) -> float:
        centers_norms = self.architecture.hf and self.architecture.hf.zero_centered
        return 1.0 if centers_norms and is_zero_centered(self.architecture, "hf", slot) else 0.0

    def weights(self, parameters: dict[str, Deferred]) -> WeightsByKey:
        """By role. A parameter that the table does not know goes by its own name, which the other model will lack."""
        weights: WeightsByKey = {}
        for name, found in self._by_parameter.items():
            top = 0
            for entry in found:
                top = self._place(entry, parameters[name], top, weights)
            if top != as_matrix(parameters[name].shape)[0]:
                raise Unloadable(
                    f"{self.label}: {name} has the shape {list(parameters[name].shape)}",
                    f"The {self.architecture.name} table gives it {top:,} rows.",
                )
        for name in sorted(parameters.keys() - self._by_parameter.keys()):
            module, _, parameter = name.rpartition(".")
            weights[WeightKey(module, parameter)] = whole_weight(parameters[name], module)
        return weights

    def _place(self, entry: Entry, parameter: Deferred, top: int, weights: WeightsByKey) -> int:
        """Adds the weights of an entry that begins at the parameter's row `top`, and returns the row after it."""
        fused = [self._empty_weight(WeightKey(*slot), entry.facts) for slot in entry.slots]
        weights |= {WeightKey(*slot): weight for slot, weight in zip(entry.slots, fused, strict=True)}
        heights = [weight.height for weight in fused]
        ordered = fused[::-1] if "reversed" in entry.layouts else fused
        if is_transposed(entry) or (entry.stacked and entry.slots[0].parameter == "bias"):  # each expert has a row
            runs = consecutive([weight.height for weight in ordered])
            if "alternating" in entry.layouts:
                runs = [range(first, sum(heights), len(fused)) for first in range(len(fused))]
            for weight, columns in zip(ordered, runs, strict=True):
                weight.place_transposed(parameter, range(top, top + weight.width), columns)
            return top + fused[0].width
        groups = heights[0] if "alternating" in entry.layouts else row_groups(entry, heights, entry.facts["kv_heads"])
        for group in range(groups):
            for weight in ordered:
                height = weight.height // groups
                weight.place(parameter, range(top, top + height), group * height)
                top += height
        return top

    def _empty_weight(self, key: WeightKey, facts: Facts) -> Weight:
        role, is_factor = self.architecture.roles[key.role], key.parameter == "weight"
        return Weight(
            *as_matrix(slot_shape(role, key.parameter, facts)),
            part_of(key.role),
            site=role.site if is_factor else None,
            is_table=role.split in ("table", "vocabulary"),
            is_norm=role.norm and is_factor,
            offset=self._offset(Slot(*key)),
            before_layers=role.at == "start",
        )


def find_table(model: Any, tables: Sequence[Architecture], label: str) -> HfTable | ExportError:
    """The table that describes the model, or the reason why none does."""
    fields = {key: value for key, value in model.config.to_dict().items() if key != "architectures"}
    try:
        description = describe_hf(Fields(fields, f"the config of {label}"), tables)
    except ExportError as refusal:
        return refusal
    assert description.architecture
    return HfTable(label, model, description.architecture, description.specs[""], description.unknown)
