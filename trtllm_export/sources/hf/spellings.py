"""Bring a config to the keys that the tables use, which are transformers 4's.

A setting may be stated in several places. They must agree, because transformers' releases differ on which one wins;
but what --set gives wins over the rest.
"""

from collections import defaultdict
from typing import Any

from trtllm_export.base.errors import ExportError
from trtllm_export.model.rope_scaling import kind_of
from trtllm_export.model.tables.schema import Target
from trtllm_export.sources.fields import Fields

_LIFTED = ("rope_theta", "partial_rotary_factor")  # from a RoPE section to the top
_LOCAL_BASE = "rope_local_base_freq"
Statements = dict[str, dict[str, Any]]  # by key, its value in each place


def in_table_keys(fields: Fields, target: Target) -> dict[str, Any]:
    stated: Statements = defaultdict(dict)
    for key, value in fields.values.items():
        if key != "rope_scaling":
            stated[target.aliases.get(key, key)][key] = value
    fields.asked.update([*target.aliases, "rope_scaling", "rope_parameters", *_LIFTED])
    if "rope_theta" in target.meanings:
        _add_rope_sections(stated, fields, target)
    return {key: _agreed(key, places, fields, target) for key, places in stated.items()}


def _add_rope_sections(stated: Statements, fields: Fields, target: Target) -> None:
    old, new = fields.section("rope_scaling"), fields.section("rope_parameters")
    by_layer_type = _LOCAL_BASE in target.meanings
    if old.values == new.values:  # transformers 5 answers to both names
        old = Fields({}, fields.what)
    for name, section, nested in (("rope_scaling", old, False), ("rope_parameters", new, by_layer_type)):
        if section.values and any(isinstance(value, dict) for value in section.values.values()) != nested:
            form = "a section for each type of layer" if nested else "one section for all layers"
            raise fields.unsupported(name, f"This class takes {form}.")
    if by_layer_type:
        local, new = new.section("sliding_attention"), new.section("full_attention")
        local.require_plain({"rope_type": ("default",), "type": ("default",), "partial_rotary_factor": (1,)})
        if "rope_theta" in local.values:
            stated[_LOCAL_BASE][f"{local.prefix}rope_theta"] = local.values["rope_theta"]
    elif old.values and "rope_scaling" not in fields.overridden:
        _refuse_hidden_values(stated, old, new, target)
    for section in (old, new):
        for key in section.values.keys() & _LIFTED:
            stated[key][section.prefix + key] = section.values[key]
    if old.values or "rope_scaling" in fields.overridden:
        stated["rope_scaling"]["rope_scaling"] = _scaling(old)
    if _scaling(new) or "rope_parameters" in fields.overridden:
        stated["rope_scaling"][new.prefix[:-1]] = _scaling(new)
    if "rope_scaling" in target.defaults and (old.values or new.values) and not any(stated["rope_scaling"].values()):
        stated["rope_scaling"] = {"rope_scaling": {"rope_type": "default"}}  # where null would mean the class's own


def _scaling(section: Fields) -> dict[str, Any] | None:
    """With one spelling of its kind, so that two sections can be compared."""
    kind = kind_of(dict(section.values))
    others = {
        key: value for key, value in section.values.items() if key not in (*_LIFTED, "type") and value is not None
    }
    return None if kind == "default" else others | {"rope_type": kind}


def _refuse_hidden_values(stated: Statements, old: Fields, new: Fields, target: Target) -> None:
    """Given rope_scaling, transformers reads nothing from rope_parameters, which is seldom what was meant."""
    for key, plain in zip(_LIFTED, (10000.0, 1.0), strict=True):
        usual = target.defaults.get(key, plain)
        if key not in old.values and key not in stated and new.values.get(key, usual) != usual:
            raise ExportError(
                f"{old.what} contradicts itself",
                f"rope_parameters.{key} is {new.values[key]}, but beside rope_scaling transformers takes {usual}.",
                f"Pass --set {key}=VALUE with the one that the model was trained with.",
            )


def _agreed(key: str, places: dict[str, Any], fields: Fields, target: Target) -> Any:
    chosen = {place: value for place, value in places.items() if place.partition(".")[0] in fields.overridden}
    places = chosen or places
    if len(places) > 1 and key != "rope_scaling":
        # Beside the value that counts, transformers may write a null, or its class's default share.
        idle = (None, target.defaults.get(key, 1.0)) if key == "partial_rotary_factor" else (None,)
        places = {place: value for place, value in places.items() if place != key or value not in idle}
    (first_place, first), *others = places.items()
    for place, value in others:
        if value != first:
            raise ExportError(
                f"{fields.what} contradicts itself",
                f"{first_place} is {first}, but {place} is {value}.",
                f"Pass --set {key}=VALUE with the one that the model was trained with.",
            )
    return first
