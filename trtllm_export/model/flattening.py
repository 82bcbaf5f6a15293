"""Nested structs as flat names and values, which is how tables and reports refer to them."""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import FieldInfo

Facts = dict[str, Any]


class Block(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """A part of a layer. Its tag is what tables call it, and its fields are facts, named with `prefix` before them."""

    prefix: ClassVar[str] = ""


class ByLayer(tuple[Any, ...]):
    """A fact on which the layers differ: its value in each, or None in one that lacks the block."""


def by_layer(values: Iterable[Any]) -> Any:
    """One value if they are all alike."""
    each = ByLayer(values)
    return each[0] if each.count(each[0]) == len(each) else each


def in_layers(value: Any, layers: int) -> tuple[Any, ...]:
    return value if isinstance(value, ByLayer) else (value,) * layers


def kinds_of(base: type[Block]) -> dict[str, type[Block]]:
    """By their tags."""
    subclasses = base.__subclasses__()
    if not subclasses:
        return {str(base.__struct_config__.tag): base}
    return {tag: kind for subclass in subclasses for tag, kind in kinds_of(subclass).items()}


def flat_name(struct: type[Struct], field: str) -> str:
    return getattr(struct, "prefix", "") + field


def fields_of(struct: type[Struct]) -> dict[str, FieldInfo]:
    return {flat_name(struct, field.name): field for field in msgspec.structs.fields(struct)}


def properties_of(struct: type[Struct]) -> list[str]:
    return [name for name, member in vars(struct).items() if isinstance(member, property)]


def flattened(struct: Struct) -> Facts:
    """Its fields and properties, and those of the blocks that it holds. A field that holds a block gives its tag."""
    facts: Facts = {}
    for name in (*struct.__struct_fields__, *properties_of(type(struct))):
        value = getattr(struct, name)
        if isinstance(value, Block):
            facts |= flattened(value)
            value = value.__struct_config__.tag
        facts[flat_name(type(struct), name)] = value
    return facts


layer_facts = lru_cache(maxsize=256)(flattened)


@cache
def absent_facts() -> Facts:
    """What a layer has in the place of the blocks that it lacks: the plain values, and sizes of zero."""
    facts: Facts = {}
    for kind in kinds_of(Block).values():
        facts |= {flat_name(kind, name): 0 for name in properties_of(kind)}
        facts |= {name: 0 if field.required else field.default for name, field in fields_of(kind).items()}
    return facts


def facts_of_layers(layers: Sequence[Struct]) -> Facts:
    """A fact has one value if the layers that have its block agree, and is otherwise a ByLayer."""
    facts = dict(absent_facts())
    kinds = [layer_facts(layer) for layer in dict.fromkeys(layers)]
    for name in {name for kind in kinds for name in kind}:
        first, *others = (kind[name] for kind in kinds if name in kind)
        differs = any(other != first for other in others)
        facts[name] = ByLayer(layer_facts(layer).get(name) for layer in layers) if differs else first
    return facts
