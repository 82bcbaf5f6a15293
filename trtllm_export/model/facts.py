"""A spec as flat names and values, and back again. All of it is generated from the spec's structs.

A *setting* is a field of a struct, or the count of layers. A *fact* is a setting, or a property that follows from them.
"""

from collections.abc import Mapping
from typing import Any, get_args

import msgspec
from msgspec import Meta, Struct

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.model.flattening import (
    Block,
    ByLayer,
    Facts,
    absent_facts,
    fields_of,
    flat_name,
    kinds_of,
    layer_facts,
    properties_of,
)
from trtllm_export.model.nemo_names import NEMO_FIELDS
from trtllm_export.model.spec import Attention, DeltaRule, Experts, Layer, Mamba, ModelSpec, Size
from trtllm_export.storage.documents import typed


def _parts_of(annotation: Any) -> list[Any]:
    """Everything that is nested in an annotation: the members of a union, and the Metas."""
    return [part for argument in get_args(annotation) for part in (argument, *_parts_of(argument))]


BLOCKS = kinds_of(Block)
_STRUCTS: list[type[Struct]] = [ModelSpec, Layer, *BLOCKS.values()]
_FIELDS = {name: field for struct in _STRUCTS for name, field in fields_of(struct).items() if name != "layer_specs"}
# The value of such a setting is the tag of the block that it holds.
_HOLDERS = {name for name, field in _FIELDS.items() if any(it in BLOCKS.values() for it in _parts_of(field.type))}
SETTINGS = ("layers", *_FIELDS)
FACTS = {*SETTINGS, *(flat_name(struct, name) for struct in _STRUCTS for name in properties_of(struct))}
SIZES = {
    "layers",
    *(flat_name(kind, name) for kind in BLOCKS.values() for name in properties_of(kind)),
    *(name for name, field in _FIELDS.items() if int in _parts_of(field.type)),
} - {"predictor_layers"}
OF_PREDICTORS = ("predictors", "predictor_layers")


def title(setting: str) -> str:
    """Its name in a report."""
    if setting == "layers":
        return "layer count"
    titles = [part.title for part in _parts_of(_FIELDS[setting].type) if isinstance(part, Meta) and part.title]
    return titles[0] if titles else setting.replace("_", " ")


def check_setting(name: str, value: Any) -> None:
    """Raises msgspec.ValidationError. What is no setting has no type to meet."""
    if name in _FIELDS.keys() - _HOLDERS:
        msgspec.convert(value, _FIELDS[name].type, strict=False)


def facts_at(spec: ModelSpec, layer: int | None) -> Facts:
    """As one layer has them. None stands for the weights outside the layers."""
    return spec.facts if layer is None else spec.facts | absent_facts() | layer_facts(spec.layer_spec(layer))


def settings_of(spec: ModelSpec) -> Facts:
    return {name: spec.facts[name] for name in SETTINGS}


def with_settings(spec: ModelSpec, what: object, **changes: Any) -> ModelSpec:
    return build_spec(settings_of(spec) | changes, what)


def build_spec(settings: Mapping[str, Any], what: object) -> ModelSpec:
    """Check the settings, and give equal mathematics equal specs. What is left out has its plain value.

    A name may be qualified by a block's tag, as in `experts.ffn`, and then holds for that kind of block only.
    """
    count = _checked(settings["layers"], Size, what)
    limits.check_limit(what, count, limits.LAYERS, "layers")
    varying = {name: value for name, value in settings.items() if isinstance(value, ByLayer)}
    rows = list(zip(*varying.values(), strict=True)) or [()] * count
    layers = {row: _build_layer({**settings, **dict(zip(varying, row, strict=True))}, what) for row in set(rows)}
    outside = {"vocab": 1} | {name: settings[name] for name in ModelSpec.__struct_fields__ if name in settings}
    spec: ModelSpec = _checked(outside | {"layer_specs": ()}, ModelSpec, what)
    return msgspec.structs.replace(spec, layer_specs=tuple(layers[row] for row in rows))


def _checked(value: Any, kind: Any, what: object) -> Any:
    return typed(value, kind, f"{what} has an invalid setting", "Mend the config, or use --set.", strict=False)


def _build_layer(given: Facts, what: object) -> Layer:
    hidden, heads = (_checked(given.get(name), Size, what) for name in ("hidden", "heads"))
    positions = given.get("positions", "rope")
    plain = {
        "mixer": "attention",
        "feed_forward": "experts" if given.get("experts") else "mlp",
        "rope": "rope" if positions == "rope" else None,
        "relative": "relative" if positions == "relative" else None,
        "kv_heads": heads,
        "head_size": hidden // heads,
        "ffn": 4 * hidden,
    }
    settings = plain | given
    if settings.get("score_scalar") == settings["head_size"]:
        settings["score_scalar"] = None
    if settings.get("groups", 1) == settings.get("top_groups", 1):  # to keep every group is to have none
        settings |= {"groups": 1, "top_groups": 1, "group_best": 2}
    layer: Layer = _checked(_nested(Layer, settings), Layer, what)
    if isinstance(attention := layer.mixer, Attention) and attention.heads % attention.kv_heads:
        raise _clash(what, "kv_heads", attention.kv_heads, "heads", attention.heads)
    if isinstance(experts := layer.feed_forward, Experts):
        limits.check_limit(what, experts.experts, limits.EXPERTS, "experts")
        if experts.top_k > experts.experts:
            raise _clash(what, "top_k", experts.top_k, "experts", experts.experts)
        if experts.experts % experts.groups:
            raise _clash(what, "groups", experts.groups, "experts", experts.experts)
        if experts.top_groups > experts.groups:
            raise _clash(what, "top_groups", experts.top_groups, "groups", experts.groups)
    if isinstance(mamba := layer.mixer, Mamba) and mamba.heads % mamba.groups:
        raise _clash(what, "mamba_groups", mamba.groups, "mamba_heads", mamba.heads)
    if isinstance(delta := layer.mixer, DeltaRule) and delta.value_heads % delta.key_heads:
        raise _clash(what, "delta_key_heads", delta.key_heads, "delta_value_heads", delta.value_heads)
    return layer


def _nested(struct: type[Struct], settings: Facts) -> Facts:
    """The settings of one struct and of the blocks that it holds, in the form that msgspec converts."""
    tag = struct.__struct_config__.tag
    values: Facts = {"kind": tag}
    for field in struct.__struct_fields__:
        name = flat_name(struct, field)
        name = f"{tag}.{name}" if f"{tag}.{name}" in settings else name
        if name in _HOLDERS and settings[name]:
            values[field] = _nested(BLOCKS[settings[name]], settings)
        elif name in settings:
            values[field] = settings[name]
    return values


def _clash(what: object, name: str, value: int, other: str, other_value: int) -> ExportError:
    clash = f"{NEMO_FIELDS[name]} is {value}, which does not go with {NEMO_FIELDS[other]} {other_value}."
    return ExportError(f"{what} contradicts itself", f"{clash} Mend the config, or use --set.")
