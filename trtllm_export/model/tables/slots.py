"""Which tensors a model has, and what a format calls them. Readers and writers walk the same list."""

import re
from collections.abc import Container, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from trtllm_export.base.errors import ExportError
from trtllm_export.model.facts import facts_at
from trtllm_export.model.flattening import ByLayer, Facts
from trtllm_export.model.spec import Layer, ModelSpec
from trtllm_export.model.tables.schema import Architecture, Conditions, Layout, Naming, Role
from trtllm_export.storage.documents import as_list
from trtllm_export.storage.tensors import Shape

FORMATS = ("mcore", "legacy", "hf", "trtllm")
LinearKey = tuple[int, str, int | None]  # the matrices that share an input: a layer, a site and an expert


class Slot(NamedTuple):
    """A tensor in neutral terms."""

    role: str
    parameter: str = "weight"
    layer: int | None = None
    expert: int | None = None


HEAD, EMBEDDING = Slot("head"), Slot("embedding")


class Entry(NamedTuple):
    """A tensor of a format, or one expert's part of a stacked one: the slots that are joined in it, and how."""

    name: str
    slots: list[Slot]
    layouts: Sequence[Layout]
    stacked: bool
    facts: Facts  # of its layer


def allowed_values(condition: Any) -> list[Any]:
    return condition if isinstance(condition, list) else [condition]


def unmet(conditions: Conditions, facts: Facts) -> list[str]:
    """Where the layers differ, each must meet the condition."""

    def holds(value: Any, allowed: list[Any]) -> bool:
        return all(it in allowed for it in value) if isinstance(value, ByLayer) else value in allowed

    return [name for name, condition in conditions.items() if not holds(facts[name], allowed_values(condition))]


def terms_of(size: str | int) -> list[str]:
    return [term.strip() for term in re.split(r"[*|]", str(size))]


def _size(size: str | int, facts: Facts) -> int:
    if size in facts:
        return int(facts[str(size)] or 0)
    if "|" in str(size):
        return next(filter(None, (_size(choice.strip(), facts) for choice in str(size).split("|"))), 0)
    return prod(int(term if term.isdecimal() else facts[term] or 0) for term in terms_of(size))


def slot_shape(role: Role, parameter: str, facts: Facts) -> Shape:
    return tuple(_size(size, facts) for size in (role.shape if parameter == "weight" else role.shape[:1]))


def has_role(role: Role, facts: Facts) -> bool:
    in_block = role.block is None or not {facts["mixer"], facts["feed_forward"]}.isdisjoint(as_list(role.block))
    return in_block and not unmet(role.when, facts) and all(slot_shape(role, "weight", facts))


def is_zero_centered(architecture: Architecture, format: str, slot: Slot) -> bool:
    """Whether the slot is stored less one, in a format or a source whose norms are."""
    naming = architecture.naming(format)
    is_norm = architecture.roles[slot.role].norm and slot.parameter == "weight"
    return is_norm and not (naming and slot.role in naming.uncentered)


class _Parameter(NamedTuple):
    role: str
    name: str  # "weight" or "bias"
    patterns: list[str]


def _parameters(architecture: Architecture, format: str, place: str, facts: Facts) -> list[_Parameter]:
    found = []
    for name, role in architecture.roles.items():
        if role.at == place and has_role(role, facts):
            if not (patterns := as_list(getattr(role, format))):
                if role.copy_of:
                    continue
                raise ExportError(f"the {architecture.name} table has no {format} name for {name}", "Add one to it.")
            found.append(_Parameter(name, "weight", patterns))
            if role.bias and facts[role.bias]:
                found.append(_Parameter(name, "bias", patterns))
    return found


def entries(
    architecture: Architecture,
    spec: ModelSpec,
    format: str,
    layers: Sequence[int] | None = None,
    stored: Container[str] = (),
) -> Iterator[Entry]:
    """In the order of the forward pass. A name in `stored` is preferred.

    `layers` are numbered from 0 in the names, and leave the prediction modules out.
    """
    given: set[tuple[str, int | None]] = set()
    for entry in _entries(architecture, spec, format, layers, stored):
        identity = entry.name, entry.slots[0].expert if entry.stacked else None
        if not stored:  # a source's tensor may serve twice, but a target's is written once
            if identity in given:
                raise ExportError(
                    f"the {architecture.name} table gives two tensors the {format} name {entry.name}", "Mend it."
                )
            given.add(identity)
        yield entry


def _entries(
    architecture: Architecture, spec: ModelSpec, format: str, layers: Sequence[int] | None, stored: Container[str]
) -> Iterator[Entry]:
    naming = architecture.naming(format)
    if naming is None:
        raise ExportError(f"the {architecture.name} table has no {format} names", "Add them with --model-map.")
    resolved: dict[Layer, tuple[Facts, list[_Parameter], list[_Parameter]]] = {}  # once for each kind of layer

    def outside_layers(place: str, prefix: str = "", layer: int | None = None) -> Iterator[Entry]:
        return _joined(_parameters(architecture, format, place, spec.facts), naming, stored, spec.facts, prefix, layer)

    def of_layer(layer: int, prefix: str) -> Iterator[Entry]:
        if (kind := spec.layer_spec(layer)) not in resolved:
            facts = facts_at(spec, layer)
            own, experts = (_parameters(architecture, format, place, facts) for place in ("layer", "expert"))
            resolved[kind] = facts, own, experts
        facts, own, experts = resolved[kind]
        yield from _joined(own, naming, stored, facts, prefix, layer)
        for expert in range(facts["experts"]):
            yield from _joined(experts, naming, stored, facts, prefix, layer, expert)

    yield from outside_layers("start")
    for number, layer in enumerate(range(spec.layers) if layers is None else layers):
        yield from of_layer(layer, naming.layer.replace("{layer}", str(number)))
    yield from outside_layers("end")
    each = len(spec.predictor_layers)
    for index in range(spec.predictors * each if naming.predictor_layer and layers is None else 0):
        layer, prefix = spec.layers + index, predictor_prefix(naming, spec, index)
        if index % each == 0:
            yield from outside_layers("predictor_start", prefix, layer)
        yield from of_layer(layer, prefix)
        if index % each == each - 1:
            yield from outside_layers("predictor_end", prefix, layer)


def predictor_prefix(naming: Naming, spec: ModelSpec, index: int) -> str:
    return str(naming.predictor_layer).replace("{layer}", str(spec.layers + index)).replace("{index}", str(index))


def _joined(
    parameters: list[_Parameter],
    naming: Naming,
    stored: Container[str],
    facts: Facts,
    prefix: str = "",
    layer: int | None = None,
    expert: int | None = None,
) -> Iterator[Entry]:
    found: dict[str, Entry] = {}
    for role, parameter, patterns in parameters:
        names = [_spell(pattern, prefix, parameter, expert) for pattern in patterns]
        chosen = next((index for index, name in enumerate(names) if name in stored), 0)
        name, pattern = names[chosen], patterns[chosen]
        if name not in found:
            stacked = expert is not None and "{expert}" not in pattern
            found[name] = Entry(name, [], as_list(naming.layouts.get(pattern)), stacked, facts)
        found[name].slots.append(Slot(role, parameter, layer, expert))
    return iter(found.values())


def _spell(pattern: str, prefix: str, parameter: str, expert: int | None) -> str:
    name = pattern[1:] if pattern.startswith("/") else prefix + pattern
    if parameter == "bias" and "*" not in pattern:
        name += "_bias"
    return name.replace("*", parameter).replace("{expert}", str(expert))
