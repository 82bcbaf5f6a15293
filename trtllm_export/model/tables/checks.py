"""What is wrong with a table, beyond what the schema's types can say."""

from collections.abc import Iterator

from trtllm_export.base.errors import listing
from trtllm_export.model.facts import BLOCKS, FACTS, SIZES
from trtllm_export.model.tables.config_values import DERIVED, is_reference, value_called
from trtllm_export.model.tables.schema import HF_CLASS_KEYS, Architecture, Naming, Role, Target
from trtllm_export.model.tables.slots import FORMATS, terms_of
from trtllm_export.storage.documents import as_list


def problems_in(architecture: Architecture) -> list[str]:
    problems = list(_unknown_facts(set(architecture.when) - set(DERIVED)))
    for name, role in architecture.roles.items():
        problems += _role_problems(name, role)
    for target, keys in ((architecture.hf, HF_CLASS_KEYS), (architecture.trtllm, ["architecture"])):
        if target:
            problems += [f"A config lacks {key}." for key in keys if not target.config.get(key)]
            problems += _target_problems(target)
    for format in FORMATS:
        if naming := architecture.naming(format):
            problems += _naming_problems(architecture.roles, format, naming)
    return list(dict.fromkeys(problems))


def _unknown_facts(names: set[str]) -> Iterator[str]:
    return (f"{name} is no field of the spec." for name in sorted(names - FACTS))


def _role_problems(name: str, role: Role) -> Iterator[str]:
    sizes = {factor for size in role.shape for factor in terms_of(size) if not factor.isdecimal()}
    yield from _unknown_facts({*sizes, *role.when, *as_list(role.bias), *as_list(role.times_layer)})
    yield from (f"{size} is no size." for size in sorted(sizes & FACTS - SIZES))
    if not role.shape:
        yield f"The shape of {name} is empty."
    if role.split == "columns" and len(role.shape) != 2:
        yield f"{name} is no matrix, so it cannot be split by columns."
    for kind in set(as_list(role.block)) - set(BLOCKS):
        yield f"{name} belongs to the block {kind}, which is not {listing(BLOCKS)}."


def _target_problems(target: Target) -> Iterator[str]:
    yield from _unknown_facts(set(target.allows) - set(DERIVED))
    references = {key: template for key, template in target.harmless.items() if is_reference(template)}
    for key, template in (references | target.meanings).items():
        try:
            value_called(template[1:])
        except KeyError:
            yield f"{key} refers to {template}, which the spec does not supply."


def _naming_problems(roles: dict[str, Role], format: str, naming: Naming) -> Iterator[str]:
    if "{layer}" not in naming.layer:
        yield f"{format}'s `layer` lacks {{layer}}, so all layers would have the same names."
    first_roles: dict[str, str] = {}
    for role_name, role in roles.items():
        for name in as_list(getattr(role, format)):
            layouts, first = as_list(naming.layouts.get(name)), first_roles.setdefault(name, role_name)
            if "transposed" in layouts and len(role.shape) != 2:
                yield f"{name} is no matrix, so it cannot be transposed."
            if first != role_name and not _can_join(roles[first], role, "alternating" in layouts):
                yield f"{first} and {role_name} cannot share the {format} name {name}."
    for name in naming.layouts.keys() - first_roles.keys():
        yield f"{format} has a layout for {name}, which no role uses."


def _can_join(a: Role, b: Role, alternating: bool) -> bool:
    """Roles that the same layer never has may share a name too."""
    other_blocks = a.block and b.block and set(as_list(a.block)).isdisjoint(as_list(b.block))
    if other_blocks or any(b.when.get(fact, value) != value for fact, value in a.when.items()):
        return True
    alike = (a.at, a.shape[1:], a.site, a.norm) == (b.at, b.shape[1:], b.site, b.norm)
    return alike and (a.shape == b.shape or not alternating)
