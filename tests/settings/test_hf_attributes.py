"""For every Hugging Face class, each attribute that transformers reads is honoured or refused by name."""

import pytest
import transformers
from transformers.activations import ACT2FN

from tests.conversion.helpers import config_of, export
from tests.settings.differential import ABSENT, CLASSES, IS_TRANSFORMERS_5, Comparison
from tests.zoo import save_random_model
from trtllm_export.model.tables.loading import built_in_architectures
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.hf.config import describe_hf

BASE_CLASS = set(transformers.PretrainedConfig().to_dict())
# Attributes whose other values cannot be told from the one that they have.
OTHER_VALUES = {
    "architectures": [["Wrapped"]],
    "attention_chunk_size": [8],
    "dtype": ["bfloat16"],
    "full_attention_interval": [2],
    "head_dim": [8],
    "is_causal": [False],
    "max_window_layers": [0, 1],
    "original_max_position_embeddings": [20],
    "partial_rotary_factor": [0.25, 1.0],
    "pruned_heads": [{"0": [1]}],
    "rope_local_base_freq": [50.0],
    "rope_theta": [50.0],
    "sliding_window": [5],
}
# Releases differ on the names in Nemotron-H's lists, and all read its patterns. JSON has no infinity for the limit.
IN_AN_OLDER_FORM = {"layers_block_type", "mtp_layers_block_type", "time_step_limit"}
OTHERWISE_IN_TRANSFORMERS_4 = [
    ("gemma", {"hidden_act": "gelu"}),  # the exact form, where Google means the tanh one
    ("llama4_text", {"attention_bias": True}),  # ignored
    ("qwen3_next", {"shared_expert_intermediate_size": None}),  # which transformers 5 rejects
]
TRIED_APART = {"model_type", "rope_scaling", "rope_parameters", "transformers_version"}


def other_values(name, value, layers):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if name.endswith("_token_id"):
        return [3]
    if name == "layer_types" and set(value or ()) <= {"sliding_attention", "full_attention"}:
        return [
            [("full_attention", "sliding_attention")[layer % step == 0] for layer in range(layers)] for step in (1, 2)
        ]
    match value:
        case bool():
            return [not value]
        case int():
            return [value // 2 if value > 1 else value + 1]
        case float():
            return [0.75 if value == 0.25 else 0.25]
        case str():
            return ["gelu", "relu"] if value in ACT2FN else ["other"]
        case list():
            return [value[::-1] or [0]]
        case None:
            return [True, 2, 0.5]
    return []


def variants_of(comparison, names):
    for name in sorted(set(names) - TRIED_APART):
        value = getattr(comparison.config, name, None)
        instead_of = {comparison.config.attribute_map.get(name, name): ABSENT}
        for other in other_values(name, value, comparison.config.num_hidden_layers):
            yield instead_of | {name: other}
        if value is not None:
            yield {name: None}
        if name in comparison.fields:
            yield {name: ABSENT}


def in_both_releases(model_type, changes):
    return IS_TRANSFORMERS_5 or (model_type, changes) not in OTHERWISE_IN_TRANSFORMERS_4


def test_the_zoo_has_every_class():
    model_types = {table.hf.config["model_type"] for table in built_in_architectures() if table.hf}
    assert {it for it in model_types if it in transformers.CONFIG_MAPPING} <= {*CLASSES, "t5"}  # see test_hf_t5.py


@pytest.mark.parametrize("model_type", CLASSES)
def test_each_attribute_of_the_class(model_type, tmp_path):
    comparison = Comparison(CLASSES[model_type], tmp_path)
    names = set(comparison.attributes()) - BASE_CLASS | {"tie_word_embeddings", "add_cross_attention"}
    assert "vocab_size" in names
    faults = comparison.faults(it for it in [{}, *variants_of(comparison, names)] if in_both_releases(model_type, it))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_each_attribute_of_the_base_class(model_type, tmp_path):
    comparison = Comparison(CLASSES[model_type], tmp_path)
    faults = comparison.faults(variants_of(comparison, BASE_CLASS))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_each_activation(name, tmp_path):
    variants = ({"hidden_act": word} for word in ACT2FN)
    faults = Comparison(name, tmp_path).faults(it for it in variants if in_both_releases(name, it))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("model_type", CLASSES)
def test_a_tables_defaults_are_transformers_own(model_type):
    spelled_out = transformers.AutoConfig.for_model(model_type).to_dict()
    table = next(it for it in built_in_architectures() if it.hf and it.hf.config["model_type"] == model_type)
    full, bare = (describe_hf(Fields(it, "config"), [table]) for it in (spelled_out, {"model_type": model_type}))
    assert bare.specs == full.specs
    assert full.unknown == []


@pytest.mark.parametrize("name", CLASSES.values())
def test_our_config_has_every_key_that_transformers_writes(name, tmp_path):
    save_random_model(name, tmp_path / "source", tokenizer=None)
    ours = config_of(export(tmp_path / "source", tmp_path / "out", format="hf").out)
    theirs = config_of(tmp_path / "source")
    aliases = transformers.AutoConfig.for_model(theirs["model_type"]).attribute_map
    ours |= {aliases[key]: value for key, value in ours.items() if key in aliases}
    # Both releases read RoPE from transformers 4's keys, which other loaders need.
    lacking = theirs.keys() - ours.keys() - {"rope_parameters", "transformers_version"}
    assert lacking == (IN_AN_OLDER_FORM if theirs["model_type"] == "nemotron_h" else set())
    assert ("rope_theta" in ours) == bool({"rope_theta", "rope_parameters"} & theirs.keys())
