"""`verify` and `generate` run classes of transformers that work in unusual ways, with or without a table."""

import shutil

import pytest
import torch

from tests.runtime.models import (
    edit_json,
    edit_tensors,
    nudge,
    nudge_every_tensor,
    run_verify,
    verify_report,
    wrong_tensors,
)
from tests.zoo import MODELS, SIZES, save_random_model
from trtllm_export import convert, generate
from trtllm_export.runtime.text.prompts import Prompt

_SMALL = {name: value for name, value in SIZES.items() if name != "num_key_value_heads"}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_GROUPS = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
_DELTA = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_HYBRID = {"num_experts": 4, "num_hidden_layers": 4, "head_dim": 16, "shared_expert_intermediate_size": 32}
CLASSES = {
    "bloom": {"vocab_size": 384, "hidden_size": 64, "n_layer": 2, "n_head": 4},  # ALiBi, and a norm on the embedding
    "opt": _SMALL | {"ffn_dim": 96, "word_embed_proj_dim": 32, "pad_token_id": 0},  # projects around its layers
    "gpt_neox": _SMALL,  # attention and the MLP side by side
    "cohere2": SIZES | {"sliding_window": 64, "sliding_window_pattern": 2},  # scales its logits
    "mamba2": _SMALL | {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    "deepseek_v3": SIZES | _EXPERTS | _LATENT | _GROUPS,  # a stored buffer steers its router
    "gpt_oss": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 8},
    "qwen3_next": SIZES | _EXPERTS | _DELTA | _HYBRID,
}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Gives the model, its folder, and a copy of that to tamper with."""

    def save(model_type):
        monkeypatch.setitem(MODELS, model_type, (model_type, CLASSES[model_type]))
        model = save_random_model(model_type, tmp_path / "original")
        return model, tmp_path / "original", shutil.copytree(tmp_path / "original", tmp_path / "copy")

    return save


@pytest.mark.parametrize("model_type", CLASSES)
def test_a_copy_passes_until_an_element_changes(saved, model_type):
    _, original, copy = saved(model_type)
    assert verify_report(copy, original)["failures"] == []
    names = nudge_every_tensor(copy)
    assert wrong_tensors(verify_report(copy, original)) == names


@pytest.mark.parametrize("model_type", CLASSES)
@torch.inference_mode()
def test_greedy_tokens_are_transformers(saved, model_type):
    model, original, _ = saved(model_type)
    prompts = [[5, 9, 33, 70, 21, 8, 99, 100, 7, 11], [17, 40, 6]]
    generation = generate(original, [Prompt(ids=ids) for ids in prompts], max_new_tokens=6, greedy=True)
    for ids, completion in zip(prompts, generation.completions, strict=True):
        expected = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
        assert completion.token_ids == [token for token in expected if token != SIZES["eos_token_id"]]


def test_prediction_layers_are_compared_though_transformers_drops_them(saved):
    _, original, copy = saved("qwen3_next")
    edit_tensors(original, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 128)}))
    report = verify_report(copy, original)
    assert report["passed"] and "Only the original holds mtp.fc.weight" in str(report["notes"])
    edit_tensors(copy, lambda tensors: tensors.update({"mtp.fc.weight": nudge(torch.ones(64, 128))}))
    assert wrong_tensors(verify_report(copy, original)) == {"mtp.fc.weight"}


def test_a_setting_that_the_text_cannot_show_fails(saved):
    _, original, copy = saved("cohere2")
    edit_json(copy / "config.json", sliding_window=65)
    assert verify_report(copy, original)["failures"] == ["sliding_window is 65 in the model and 64 in the original"]


def test_an_unknown_key_is_only_reported(saved):
    _, original, copy = saved("cohere2")
    edit_json(copy / "config.json", trainer_version="2.1", use_cache=False)
    report = verify_report(copy, original)
    assert report["passed"] and [it["setting"] for it in report["settings"]] == ["the unknown key trainer_version"]


@pytest.mark.parametrize("change", [{"model_type": "unheard_of"}, {"num_attention_heads": 5}])
def test_what_transformers_cannot_run_is_refused(saved, change):
    _, original, _ = saved("gpt_neox")
    edit_json(original / "config.json", **change)
    run = run_verify(original, original)
    assert run.exit_code == 1 and run.stderr.count("error: ") == 1 and "transformers" in run.stderr


def test_a_mistral_with_layer_types_runs_as_the_ministral_that_transformers_loads(original, exported, tmp_path):
    source = shutil.copytree(original("mistral"), tmp_path / "source")
    edit_json(source / "config.json", layer_types=["full_attention", "sliding_attention", "sliding_attention"])
    convert(source, tmp_path / "out")
    assert verify_report(tmp_path / "out", source, "--tokens", 32)["failures"] == []
    assert not verify_report(exported("mistral"), source, "--tokens", 32)["passed"]


def test_a_stray_chunk_size_fails_neither_a_llama_nor_its_export(original, tmp_path):
    source = shutil.copytree(original("llama"), tmp_path / "source")
    edit_json(source / "config.json", attention_chunk_size=4)
    convert(source, tmp_path / "out", format="hf")
    for sides in ((tmp_path / "out", source), (source, original("llama"))):
        report = verify_report(*sides)
        assert report["failures"] == [] and "unknown key attention_chunk_size" in str(report["notes"])


@pytest.mark.parametrize(
    ("model_type", "stray"),
    [
        ("gpt_neox", {"sliding_window": 4, "attention_chunk_size": 4, "is_causal": True}),
        ("gpt_neox", {"original_max_position_embeddings": 20}),
        ("bloom", {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 20}),
        ("opt", {"layer_types": ["full_attention"] * SIZES["num_hidden_layers"]}),
    ],
)
def test_keys_that_only_other_classes_read_pass(saved, model_type, stray):
    _, original, copy = saved(model_type)
    edit_json(copy / "config.json", **stray)
    assert verify_report(copy, original)["failures"] == []


def test_a_key_that_the_class_reads_without_declaring_it_fails(saved):
    _, original, copy = saved("gpt_neox")
    for folder in (original, copy):
        edit_json(folder / "config.json", rope_scaling={"rope_type": "yarn", "factor": 2.0})
    edit_json(copy / "config.json", original_max_position_embeddings=20)
    assert (
        "original_max_position_embeddings is 20 in the model and none in the original"
        in (verify_report(copy, original)["failures"])
    )
