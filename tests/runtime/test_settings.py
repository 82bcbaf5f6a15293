"""Every setting of the spec fails `verify` when it differs. The cases come from the structs, so none is forgotten."""

import pytest
from msgspec import inspect, structs

from trtllm_export.model.facts import BLOCKS, OF_PREDICTORS, SETTINGS, title
from trtllm_export.model.flattening import flat_name
from trtllm_export.model.spec import Layer, ModelSpec
from trtllm_export.verification.settings import compare_settings

# The comparison of weights sees these, or they change nothing within the shorter context.
PASSING = {"vocab", "tied", "context", "qkv_bias", "out_bias", "mlp_bias", "head_bias", "rope_interleaved"}
PASSING |= set(OF_PREDICTORS)  # they do not change the logits
# Sizes that others bound. Any other is 4 or 8.
BOUNDED = {"kv_heads": [2, 1], "key_heads": [2, 1], "top_k": [2, 1], "groups": [4, 2], "top_groups": [1, 2]}


def values_of(field):
    return BOUNDED.get(field.name) or examples(field.type)


def examples(kind):
    """Two or more different values of a type."""
    match kind:
        case inspect.Metadata():
            return examples(kind.type)
        case inspect.UnionType():
            return [value for member in kind.types for value in examples(member)]
        case inspect.StructType():
            first = kind.cls(**{field.name: values_of(field)[0] for field in kind.fields})
            return [first, *(structs.replace(first, **{it.name: values_of(it)[1]}) for it in kind.fields)]
        case inspect.VarTupleType():
            return [(value,) for value in examples(kind.item_type)]
        case inspect.LiteralType():
            return list(kind.values)
    plain = {inspect.BoolType: [False, True], inspect.IntType: [4, 8], inspect.FloatType: [0.5, 0.25]}
    return [None] if isinstance(kind, inspect.NoneType) else plain[type(kind)]


def holding(part):
    """A spec in which the struct has its place."""
    if isinstance(part, ModelSpec):
        return structs.replace(part, layer_specs=(examples(inspect.type_info(Layer))[0],))
    if isinstance(part, Layer):
        return ModelSpec(layer_specs=(part, examples(inspect.type_info(Layer))[0]), hidden=8, vocab=8, context=100)
    for outer in (Layer, *BLOCKS.values()):
        for field in inspect.type_info(outer).fields:
            if any(type(value) is type(part) for value in examples(field.type)):
                return holding(structs.replace(examples(inspect.type_info(outer))[0], **{field.name: part}))
    raise AssertionError(f"nothing holds a {type(part).__name__}")


FIELDS = {
    f"{struct.__name__}.{field.name}": (struct, field)
    for struct in (ModelSpec, Layer, *BLOCKS.values())
    for field in inspect.type_info(struct).fields
    if field.name != "layer_specs"
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_setting_that_differs(name):
    struct, field = FIELDS[name]
    setting, plain = flat_name(struct, field.name), examples(inspect.type_info(struct))[0]
    first, *others = (holding(structs.replace(plain, **{field.name: value})) for value in values_of(field))
    assert compare_settings(first, first, tanh_for_gelu=False) == []
    changed = [other for other in others if other.facts[setting] != first.facts[setting]]
    assert changed
    for other in changed:
        failing = [it.setting for it in compare_settings(other, first, tanh_for_gelu=False) if it.fails]
        assert (title(setting) in failing) == (setting not in PASSING)


def test_the_cases_cover_the_settings():
    assert {flat_name(struct, field.name) for struct, field in FIELDS.values()} == set(SETTINGS) - {"layers"}
