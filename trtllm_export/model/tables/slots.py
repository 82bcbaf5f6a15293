"""Which tensors a model has, and what a format calls them. Readers and writers walk the same list."""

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


def factors_of(size: str | int) -> list[str]:
    return [factor.strip() for factor in str(size).split("*")]


def slot_shape(role: Role, parameter: str, facts: Facts) -> Shape:
    def resolved(size: str | int) -> int:
        if size in facts:
            return int(facts[str(size)])
        return prod(int(factor if factor.isdecimal() else facts[factor]) for factor in factors_of(size))

    return tuple(map(resolved, role.shape if parameter == "weight" else role.shape[:1]))


def has_role(role: Role, facts: Facts) -> bool:
    in_block = role.block is None or not {facts["mixer"], facts["feed_forward"]}.isdisjoint(as_list(role.block))
    return in_block and not unmet(role.when, facts)


class _Parameter(NamedTuple):
    role: str
    name: str  # "weight" or "bias"
    patterns: list[str]


def _parameters(architecture: Architecture, format: str, place: str, facts: Facts) -> list[_Parameter]:
    found = []
    for name, role in architecture.roles.items():
        if role.at == place and has_role(role, facts):
            if not (patterns := as_list(getattr(role, format))):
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
    """In the order of the forward pass. `layers` are numbered from 0 in the names; a name in `stored` is preferred."""
    given: set[tuple[str, int | None]] = set()
    for entry in _entries(architecture, spec, format, range(spec.layers) if layers is None else layers, stored):
        identity = entry.name, entry.slots[0].expert if entry.stacked else None
        if not stored:  # a source's tensor may serve twice, but a target's is written once
            if identity in given:
                raise ExportError(
                    f"the {architecture.name} table gives two tensors the {format} name {entry.name}", "Mend it."
                )
            given.add(identity)
        yield entry


def _entries(
    architecture: Architecture, spec: ModelSpec, format: str, layers: Sequence[int], stored: Container[str]
) -> Iterator[Entry]:
    naming = architecture.naming(format)
    if naming is None:
        raise ExportError(f"the {architecture.name} table has no {format} names", "Add them with --model-map.")
    yield from _joined(_parameters(architecture, format, "start", spec.facts), naming, stored, spec.facts)
    resolved: dict[Layer, tuple[Facts, list[_Parameter], list[_Parameter]]] = {}  # once for each kind of layer
    for number, layer in enumerate(layers):
        if (kind := spec.layer_specs[layer]) not in resolved:
            facts = facts_at(spec, layer)
            own, experts = (_parameters(architecture, format, place, facts) for place in ("layer", "expert"))
            resolved[kind] = facts, own, experts
        facts, own, experts = resolved[kind]
        prefix = naming.layer.replace("{layer}", str(number))
        yield from _joined(own, naming, stored, facts, prefix, layer)
        for expert in range(facts["experts"]):
            yield from _joined(experts, naming, stored, facts, prefix, layer, expert)
    yield from _joined(_parameters(architecture, format, "end", spec.facts), naming, stored, spec.facts)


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
