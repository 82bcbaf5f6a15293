"""Hugging Face folders as trainers and transformers' releases leave them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.conversion.helpers import assert_refused, config_of, contents, export, invoke, load_model
from tests.settings.differential import IS_TRANSFORMERS_5, logits_of, same
from tests.tokenization.hf_folders import byte_level, qwen
from tests.tokenization.makers import write
from tests.zoo import TOKENIZER, save_random_model
from trtllm_export import convert
from trtllm_export.sources.tokenizers import open_tokenizer
from trtllm_export.sources.tokenizers.vocabulary import QWEN3_5_PATTERN


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


@pytest.mark.skipif(not IS_TRANSFORMERS_5, reason="only transformers 5 stacks experts")
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("options", [{"format": "hf"}, {"tp": 2}, {"tp": 2, "ep": 2}], ids=str)
def test_stacked_experts_give_the_same_export(name, options, tmp_path):
    exports = []
    for original in (True, False):
        source = tmp_path / f"original {original}"
        save_random_model(name, source, tokenizer=None, save_original_format=original)
        assert ("model.layers.0.mlp.experts.gate_up_proj" in load_file(source / "model.safetensors")) != original
        exports.append(contents(export(source, tmp_path / f"out {original}", **options).out, without=["export.json"]))
    assert exports[0] == exports[1]


@pytest.mark.parametrize("architectures", [["FSDPQwen2ForCausalLM"], ["Qwen2Model"], [], None])
def test_the_names_that_trainers_wrappers_leave(architectures, tmp_path):
    model = save_random_model("qwen2", tmp_path / "source", tokenizer=None)
    edit_config(tmp_path / "source", architectures=architectures)
    file = tmp_path / "source/model.safetensors"
    save_file({f"_orig_mod.{name}": tensor for name, tensor in load_file(file).items()}, file)
    out = export(tmp_path / "source", tmp_path / "out", format="hf").out
    assert config_of(out)["architectures"] == ["Qwen2ForCausalLM"]
    assert same(logits_of(load_model(out)), logits_of(model))


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_weights": None}, "scale_attn_weights"),
        ("llama", {"rope_theta": -1, "rope_parameters": None}, "rope_theta: -1"),
        ("llama", {"rms_norm_eps": "small"}, "rms_norm_eps"),
        ("llama", {"intermediate_size": 96}, "from intermediate_size, hidden_size"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
    ],
)
def test_a_refusal_names_the_configs_own_key(name, changes, word, tmp_path):
    save_random_model(name, tmp_path / "source", tokenizer=None)
    edit_config(tmp_path / "source", **changes)
    assert_refused(tmp_path / "source", tmp_path / "out", word)


def test_a_tied_head_that_differs_only_in_its_last_row(tmp_path):
    source = tmp_path / "source"
    save_random_model("wide", source, tokenizer=None)
    tensors = load_file(source / "model.safetensors")
    head = tensors["model.embed_tokens.weight"].clone()
    head[-1, -1] += 1
    save_file(tensors | {"lm_head.weight": head}, source / "model.safetensors")
    assert_refused(source, tmp_path / "out", "--set tie_word_embeddings=false")
    for tied, expected in ((False, head), (True, tensors["model.embed_tokens.weight"])):
        out = export(source, tmp_path / f"tied {tied}", format="hf", overrides={"tie_word_embeddings": tied}).out
        assert torch.equal(load_model(out).lm_head.weight, expected)


@pytest.mark.parametrize("through_nemo", [False, True])
def test_a_qwen2_with_another_familys_tokenizer_is_written_as_llama(through_nemo, tmp_path):
    source, tokenizer = tmp_path / "source", []
    model = save_random_model("qwen2", source, tokenizer=None)
    if through_nemo:
        source = convert(source, tmp_path / "a.nemo", format="nemo", tokenizer=TOKENIZER).out
    else:
        tokenizer = ["--tokenizer", TOKENIZER]
    out = tmp_path / "out"
    assert invoke("convert", source, "-o", out, "--format", "hf", *tokenizer).exit_code == 0
    assert (config_of(out)["model_type"], config_of(out)["attention_bias"]) == ("llama", True)
    assert same(logits_of(load_model(out)), logits_of(model))
    text = "The cafe\u0301 opened in 2048."
    assert AutoTokenizer.from_pretrained(out).encode(text) == AutoTokenizer.from_pretrained(TOKENIZER).encode(text)
    result = invoke("verify", out, "--against", source)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("is_its_own", [False, True])
def test_a_qwen3_5_with_another_familys_tokenizer_is_written_as_qwen3_next(is_its_own, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    model = save_random_model("qwen3_5_moe", source, tokenizer=None)
    tokenizer = write(tmp_path / "tokenizer", qwen(QWEN3_5_PATTERN) if is_its_own else byte_level())
    convert(source, out, format="hf", tokenizer=tokenizer)
    assert config_of(out)["model_type"] == ("qwen3_5_moe_text" if is_its_own else "qwen3_next")
    assert same(logits_of(load_model(out)), logits_of(model))
    text = "The cafe\u0301 opened in 2048."
    assert AutoTokenizer.from_pretrained(out).encode(text) == open_tokenizer(tokenizer).load().encode(text).ids
    result = invoke("verify", out, "--against", source)
    assert result.exit_code == 0, result.output
