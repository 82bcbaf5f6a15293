"""Which tensors a model has, and what a format calls them. Readers and writers walk the same list."""

from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from trtllm_export.errors import ExportError
from trtllm_export.plan.schema import Architecture, Facts, Layout, Role
from trtllm_export.plan.views import View, fuse, unfuse
from trtllm_export.spec import ModelSpec
from trtllm_export.storage.documents import as_list
from trtllm_export.storage.tensors import Shape

FORMATS = ("mcore", "legacy", "hf", "trtllm")


class Slot(NamedTuple):
    """A tensor in neutral terms."""

    role: str
    parameter: str = "weight"
    layer: int | None = None
    expert: int | None = None


class Entry(NamedTuple):
    """A tensor of a format: the slots that are fused in it, and how."""

    name: str
    slots: list[Slot]
    layout: Layout


def allowed_values(fact: Any) -> list[Any]:
    return fact if isinstance(fact, list) else [fact]


def unmet(facts: Facts, spec: ModelSpec) -> list[str]:
    return [name for name, fact in facts.items() if getattr(spec, name) not in allowed_values(fact)]


def slot_shape(role: Role, parameter: str, spec: ModelSpec) -> Shape:
    return tuple(getattr(spec, size) for size in (role.shape if parameter == "weight" else role.shape[:1]))


def entries(
    architecture: Architecture,
    spec: ModelSpec,
    format: str,
    layers: Sequence[int] | None = None,
    stored: Container[str] = (),
) -> Iterator[Entry]:
    """In the order of the forward pass. `layers` are numbered from 0 in the names; a name in `stored` is preferred."""
    naming = architecture.naming(format)
    if naming is None:
        raise ExportError(f"the {architecture.name} table has no {format} names", "Add them with --model-map.")
    rows: dict[str, list[tuple[str, str, list[str]]]] = {"start": [], "layer": [], "expert": [], "end": []}
    for name, role in architecture.roles.items():
        if not unmet(role.when, spec):
            if not (patterns := as_list(getattr(role, format))):
                raise ExportError(f"the {architecture.name} table has no {format} name for {name}", "Add one to it.")
            parameters = ["weight", "bias"] if role.bias and getattr(spec, role.bias) else ["weight"]
            rows[role.at] += [(name, parameter, patterns) for parameter in parameters]

    given: set[tuple[str, int | None]] = set()

    def at(place: str, prefix: str = "", layer: int | None = None, expert: int | None = None) -> Iterator[Entry]:
        found: dict[str, Entry] = {}
        for role, parameter, patterns in rows[place]:
            names = [_spell(pattern, prefix, parameter, expert) for pattern in patterns]
            chosen = next((index for index, name in enumerate(names) if name in stored), 0)
            entry = Entry(names[chosen], [], naming.layouts.get(patterns[chosen], "in_order"))
            found.setdefault(entry.name, entry).slots.append(Slot(role, parameter, layer, expert))
        for name in () if stored else found:  # a source's tensor may serve twice, but a target's is written once
            if (name, expert if format == "trtllm" else None) in given:
                raise ExportError(
                    f"the {architecture.name} table gives two tensors the {format} name {name}", "Mend it."
                )
            given.add((name, expert if format == "trtllm" else None))
        return iter(found.values())

    yield from at("start")
    for number, layer in enumerate(range(spec.layers) if layers is None else layers):
        prefix = naming.layer.replace("{layer}", str(number))
        yield from at("layer", prefix, layer)
        for expert in range(spec.experts):
            yield from at("expert", prefix, layer, expert)
    yield from at("end")


def _spell(pattern: str, prefix: str, parameter: str, expert: int | None) -> str:
    name = pattern[1:] if pattern.startswith("/") else prefix + pattern
    return name.replace("*", parameter).replace("{expert}", str(expert))


def is_transposed(entry: Entry) -> bool:
    return entry.layout == "transposed" and entry.slots[0].parameter == "weight"


def pack(entry: Entry, views: list[View], spec: ModelSpec) -> View:
    """The entry's tensor, from the views of its slots or of one rank's share of them."""
    groups = 1
    if entry.layout == "by_kv_head":
        groups = views[-1].height // spec.head_size
    elif entry.layout == "by_head_if_normed" and spec.qk_norm and views[0].height == views[-1].height:
        groups = views[0].height // spec.head_size
    view = fuse(views[::-1] if entry.layout == "reversed" else views, groups)
    return view.transpose() if is_transposed(entry) else view


def unpack(entry: Entry, view: View, heights: list[int], head_groups: int) -> list[View]:
    """The inverse of `pack`, for the layouts of sources."""
    view = view.transpose() if is_transposed(entry) else view
    if entry.layout == "reversed":
        return unfuse(view, heights[::-1])[::-1]
    return unfuse(view, heights, head_groups if entry.layout == "by_kv_head" else 1)
