"""Prediction layers, and the tensors that stay in float32."""

from dataclasses import replace

import pytest
import torch

from tests.conversion.helpers import config_of, export, invoke
from tests.families.longhand import to_megatron, write_checkpoint
from tests.families.twins import assert_same_logits, make_twin, prediction_tensors, tensors_of, twin_of

PREDICTING = [
    ("deepseek_v3", 2),
    ("glm4_moe", 1),
    ("nemotron_h with experts", 2),
    ("qwen3_next", 1),
    ("qwen3_5", 1),
    ("qwen3_5_moe", 1),
]


def stated_modules(folder):
    config = config_of(folder)
    return config.get("num_nextn_predict_layers", config.get("mtp_num_hidden_layers"))


@pytest.mark.parametrize(("name", "modules"), PREDICTING)
def test_prediction_layers_are_kept_bit_for_bit(name, modules, tmp_path):
    extra = prediction_tensors(twin_of(name), modules)
    twin = twin_of(name).with_tensors(extra)
    sources = twin.as_megatron(tmp_path / "megatron"), twin.as_hf(tmp_path / "hf", num_nextn_predict_layers=0)
    for source in sources:
        out = export(source, tmp_path / f"from {source.name}", format="hf").out
        written = tensors_of(out)
        assert written.keys() == twin.tensors.keys()
        assert [key for key in extra if not torch.equal(written[key], extra[key])] == []
        assert stated_modules(out) == (None if name == "qwen3_next" else modules)
    assert_same_logits(out, twin)


@pytest.mark.parametrize("name", ["deepseek_v3", "nemotron_h with experts", "qwen3_5"])
def test_a_config_may_claim_prediction_layers_that_were_dropped(name, tmp_path):
    claim = "mtp_num_hidden_layers" if name == "qwen3_5" else "num_nextn_predict_layers"
    source = twin_of(name).as_hf(tmp_path / "source", **{claim: 1})
    assert stated_modules(export(source, tmp_path / "out", format="hf").out) == 0


def test_qwens_module_has_full_attention_whatever_the_last_layer_has(tmp_path):
    extra = prediction_tensors(twin_of("qwen3_next"))
    twin = make_twin("qwen3_next", layer_types=["linear_attention", "full_attention", "linear_attention"])
    twin = twin.with_tensors(extra)
    for source in (twin.as_megatron(tmp_path / "megatron", linear_attention_freq=2), twin.as_hf(tmp_path / "hf")):
        written = tensors_of(export(source, tmp_path / f"from {source.name}", format="hf").out)
        assert all(torch.equal(written[key], extra[key]) for key in extra)


def test_a_prediction_layer_is_not_blamed_for_another_fault(tmp_path):
    twin = twin_of("glm4_moe")
    source = twin.with_tensors(prediction_tensors(twin)).as_hf(tmp_path / "source", moe_intermediate_size=16)
    refusal = invoke("inspect", source).stderr
    assert "moe_intermediate_size" in refusal and "4 layers" not in refusal


def test_a_class_without_a_place_for_them_drops_them_with_a_note(tmp_path):
    twin = twin_of("olmoe")
    source = twin.with_tensors(prediction_tensors(twin)).as_megatron(tmp_path / "source")
    conversion = export(source, tmp_path / "out", format="hf")
    assert tensors_of(conversion.out).keys() == twin.tensors.keys()
    assert any("prediction (MTP) layers are dropped" in note for note in conversion.notes)


def test_qwen_has_names_for_only_one_module(tmp_path):
    twin = twin_of("qwen3_next")
    extra = prediction_tensors(twin)
    state = to_megatron(twin.tensors | extra, twin.config)
    state |= {key.replace("layers.0.", "layers.1."): it + 1 for key, it in state.items() if key.startswith("mtp.")}
    conversion = export(write_checkpoint(tmp_path / "in", "nemo2", twin.fields, state), tmp_path / "out", format="hf")
    written = tensors_of(conversion.out)
    assert written.keys() == twin.tensors.keys() | extra.keys()
    assert all(torch.equal(written[key], extra[key]) for key in extra)
    assert any("only the first" in note for note in conversion.notes)


@pytest.mark.parametrize("dtype", [None, "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("deepseek_v3", ("correction_bias", "mlp.gate.weight")),
        ("nemotron_h with experts", ("correction_bias", "A_log", ".D", "dt_bias")),
        ("gpt_oss", ("sinks",)),
        ("qwen3_next", ("A_log", "dt_bias")),
    ],
)
def test_float32_that_steers_routing_or_state_is_not_rounded(name, endings, dtype, tmp_path):
    twin = twin_of(name)
    mixed = {key: it if key.endswith(endings) else it.bfloat16() for key, it in twin.tensors.items()}
    source = replace(twin, tensors=mixed).as_megatron(tmp_path / "source")
    written = tensors_of(export(source, tmp_path / "out", format="hf", dtype=dtype).out)
    kept = {key: tensor for key, tensor in written.items() if tensor.dtype == torch.float32}
    torch.testing.assert_close(kept, {key: it for key, it in mixed.items() if key.endswith(endings)}, rtol=0, atol=0)
