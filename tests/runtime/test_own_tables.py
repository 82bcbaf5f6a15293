"""An export that was made with a user's table verifies as it is, and a wrong table cannot hide itself."""

import pytest

from tests.runtime.models import load_transformers, verify_report
from tests.zoo import MODELS, SIZES, save_random_model
from trtllm_export import convert

WRONG_TABLES = {
    "branches swapped": ("trtllm", "roles: {mlp.gate: {trtllm: mlp.gate.*}, mlp.up: {trtllm: mlp.fc.*}}"),
    "norms swapped": (
        "trtllm",
        "roles: {attn.norm: {trtllm: post_layernorm.*}, mlp.norm: {trtllm: input_layernorm.*}}",
    ),
    "heads grouped": ("trtllm", "trtllm: {layouts: {attention.qkv.*: by_kv_head}}"),
    "branches misread": ("trtllm", "roles: {mlp.gate: {hf: mlp.up_proj.*}, mlp.up: {hf: mlp.gate_proj.*}}"),
    "keys and values misread": (
        "trtllm",
        "roles: {attn.k: {hf: self_attn.v_proj.*}, attn.v: {hf: self_attn.k_proj.*}}",
    ),
    "branches misread into NeMo": ("nemo", "roles: {mlp.gate: {hf: mlp.up_proj.*}, mlp.up: {hf: mlp.gate_proj.*}}"),
}


def write_table(path, *lines):
    path.write_text("\n  ".join(["mine:", "extends: llama", *lines]))
    return path


@pytest.mark.parametrize("mistake", WRONG_TABLES)
def test_a_wrong_table_fails(original, tmp_path, mistake):
    format, line = WRONG_TABLES[mistake]
    table, out = write_table(tmp_path / "mine.yaml", "nemo: true", line), tmp_path / f"out.{format}"
    convert(original("llama"), out, format=format, model_map=table)
    report = verify_report(out, original("llama"), "--model-map", table)
    assert not report["passed"] and report["first_divergence"]["layer"] == "layer 0"


def test_a_table_that_writes_a_wrong_folder_from_nemo_fails(original, tmp_path):
    table = write_table(tmp_path / "mine.yaml", WRONG_TABLES["branches misread"][1])
    convert(original("llama"), tmp_path / "model.nemo", format="nemo")
    convert(tmp_path / "model.nemo", tmp_path / "out", format="hf", model_map=table)
    assert verify_report(tmp_path / "out", tmp_path / "model.nemo")["first_divergence"] == {
        "layer": "layer 0",
        "part": "MLP",
    }


@pytest.mark.parametrize("format", ["hf", "trtllm"])
def test_an_export_carries_its_table(tmp_path, monkeypatch, format):
    monkeypatch.setitem(MODELS, "granite", ("granite", SIZES | {"attention_multiplier": 0.25}))  # as Llama has it
    save_random_model("granite", tmp_path / "source")
    table = write_table(
        tmp_path / "mine.yaml",
        "hf: {config: {architectures: [GraniteForCausalLM], model_type: granite,",
        "  attention_multiplier: $score_multiplier}}",
        "trtllm: {}",
    )
    convert(tmp_path / "source", tmp_path / "out", format=format, model_map=table)
    table.unlink()
    assert verify_report(tmp_path / "out", tmp_path / "source")["failures"] == []


def test_keys_that_a_table_does_not_know_reach_a_folder_of_its_class(tmp_path, monkeypatch):
    fields = {"no_rope_layer_interval": 2, "tie_word_embeddings": False}
    monkeypatch.setitem(MODELS, "smollm3", ("smollm3", SIZES | fields))
    save_random_model("smollm3", tmp_path / "source")
    line = "hf: {config: {architectures: [SmolLM3ForCausalLM], model_type: smollm3}}"
    table = write_table(tmp_path / "mine.yaml", line)
    conversion = convert(tmp_path / "source", tmp_path / "out", format="hf", model_map=table)
    assert load_transformers(tmp_path / "out").config.no_rope_layers == [1, 0, 1]
    assert not any("no_rope_layers" in note for note in conversion.notes)
    assert verify_report(tmp_path / "out", tmp_path / "source")["failures"] == []
