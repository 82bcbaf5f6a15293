"""RoPE's settings, in each place and spelling that transformers takes."""

import pytest

from tests.conversion.helpers import assert_refused, config_of, export
from tests.settings.differential import ABSENT, CLASSES, IS_TRANSFORMERS_5, Comparison
from tests.zoo import save_random_model

ORIGINAL = {"original_max_position_embeddings": 40}
LINEAR = {"rope_type": "linear", "factor": 4.0}
BANDS = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = ORIGINAL | {"rope_type": "yarn", "factor": 4.0}
BASE = {"rope_theta": 500.0}
NO_ROPE = {"rope_scaling": ABSENT, "rope_theta": ABSENT}
FOR_EVERY_CLASS = [
    BASE,
    *({"rope_scaling": it} for it in (LINEAR, BANDS | ORIGINAL, YARN, LINEAR | {"rope_type": "dynamic"})),
]
SINCE_5 = [
    {"rope_scaling": LINEAR | BASE},
    {"rope_parameters": BASE},
    {"rope_parameters": LINEAR | BASE},
    {"rope_parameters": BASE | {"partial_rotary_factor": 0.25}},
    {"rope_parameters": {"full_attention": LINEAR | BASE, "sliding_attention": {"rope_theta": 50.0}}},
]
CONSISTENT = [
    {"rope_scaling": {"type": "linear", "factor": 4}},
    {"rope_scaling": LINEAR | {"type": "linear"}},
    {"rope_scaling": {"rope_type": "default"}},
    {"rope_scaling": LINEAR | BASE} | BASE,
    {"rope_scaling": LINEAR, "rope_parameters": LINEAR | BASE} | BASE,
    {"rope_scaling": BANDS | ORIGINAL} | ORIGINAL,
    {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    {"rope_scaling": YARN | {"factor": 2.0}},
    {"rope_scaling": YARN | {"attention_factor": 1.5}},
    {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 0.5}},
    {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    {"rope_scaling": YARN | {"mscale": 2.0}},
    {"rope_scaling": YARN | {"truncate": False}},
]
CONSISTENT_SINCE_5 = [
    {"rope_scaling": {}},
    {"rope_scaling": LINEAR | BASE},
    {"rope_scaling": None, "rope_parameters": LINEAR | BASE},
    {"rope_parameters": LINEAR} | BASE,
    {"rope_parameters": {"type": "linear", "factor": 4.0} | BASE},
    {"rope_parameters": BANDS | BASE} | ORIGINAL,
    {"rope_parameters": YARN | BASE | {"partial_rotary_factor": 1.0}},
]


@pytest.mark.parametrize("model_type", CLASSES)
def test_rope_in_every_class(model_type, tmp_path):
    variants = FOR_EVERY_CLASS + SINCE_5 if IS_TRANSFORMERS_5 else FOR_EVERY_CLASS
    comparison = Comparison(CLASSES[model_type], tmp_path)
    comparison.fields |= NO_ROPE
    faults = comparison.faults(variants)
    assert not faults, "\n".join(faults)


def test_what_transformers_takes_for_consistent_is_accepted(tmp_path):
    variants = CONSISTENT + CONSISTENT_SINCE_5 if IS_TRANSFORMERS_5 else CONSISTENT
    faults = Comparison("llama", tmp_path).faults([NO_ROPE | it for it in variants], may_refuse=False)
    assert not faults, "\n".join(faults)


def test_a_base_inside_rope_scaling_reaches_an_engine(tmp_path):
    comparison = Comparison("llama", tmp_path)
    source, _ = comparison.run_transformers({"rope_scaling": LINEAR | BASE})
    assert config_of(export(source, tmp_path / "out").out)["rotary_base"] == 500


def test_two_bases_are_refused_until_one_is_chosen(tmp_path):
    comparison = Comparison("llama", tmp_path)
    source, _ = comparison.run_transformers({"rope_scaling": LINEAR | BASE, "rope_theta": 7.0})
    assert_refused(source, tmp_path / "out", "contradicts itself", "--set rope_theta=")
    assert config_of(export(source, tmp_path / "out", overrides={"rope_theta": 9.0}).out)["rotary_base"] == 9


def test_a_nemotrons_scaling_is_not_dropped(tmp_path):
    save_random_model("nemotron", tmp_path / "source", tokenizer=None)
    out = export(tmp_path / "source", tmp_path / "out", overrides={"rope_parameters": LINEAR}).out
    assert config_of(out)["rotary_scaling"] == {"type": "linear", "factor": 4.0}
