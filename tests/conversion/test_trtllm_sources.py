"""A TensorRT-LLM checkpoint as a source. What comes back must be what the original gives directly."""

import json
import subprocess
import sys
from functools import cache

import pytest
import torch
from safetensors.torch import save_file

from tests.conversion.helpers import assert_refused, config_of, contents, export, invoke, load_model, packed, rank
from tests.support import LLAMA_NEMO1, SAMPLES
from tests.zoo import WITH_ENGINE, save_random_model
from trtllm_export import convert, inspect, verify
from trtllm_export.storage import archive

WITHOUT_STAGES = ("phi3", "phi3 with longrope", "chatglm")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp("original")
        save_random_model(name, folder)
        return folder

    return folder_of


def assert_same_export(ours, theirs):
    def parsed(folder):
        files = contents(folder, without=["export.json"])
        return {name: json.loads(data) if name.endswith(".json") else data for name, data in files.items()}

    assert parsed(ours) == parsed(theirs)


def as_upstream_writes(folder, without=(), **keys):
    (folder / "export.json").unlink()
    config = {key: value for key, value in config_of(folder).items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


@pytest.mark.parametrize("name", WITH_ENGINE)
def test_every_family_is_split_anew_and_goes_back_to_transformers(original, tmp_path, name):
    stages = 1 if name in WITHOUT_STAGES else 2
    split = export(original(name), tmp_path / "split", tp=4, pp=stages, parallel_embedding=True).out
    assert_same_export(
        export(split, tmp_path / "again", tp=2).out, export(original(name), tmp_path / "direct", tp=2).out
    )

    back, expected = load_model(export(split, tmp_path / "back", format="hf").out), load_model(original(name))
    ids = torch.arange(3, 63)[None]
    torch.testing.assert_close(back(ids).logits, expected(ids).logits, atol=1e-4, rtol=0)
    assert back.config.tie_word_embeddings == expected.config.tie_word_embeddings


@pytest.mark.parametrize(("tp", "ep"), [(2, 2), (4, 2), (4, 4)])
def test_experts_are_gathered_from_any_split(original, tmp_path, tp, ep):
    split = export(original("mixtral"), tmp_path / "split", tp=tp, ep=ep, pp=3).out
    direct = export(original("mixtral"), tmp_path / "direct", tp=2).out
    assert_same_export(export(split, tmp_path / "again", tp=2).out, direct)


def test_both_stacks_of_t5_are_split_anew(tmp_path):
    source = SAMPLES / "t5/relative-tp2.nemo"
    split = convert(source, tmp_path / "split", tp=2).out
    assert_same_export(convert(split, tmp_path / "again").out, convert(source, tmp_path / "direct").out)


def test_the_tokenizer_comes_along_and_verify_agrees(tmp_path):
    split = convert(LLAMA_NEMO1, tmp_path / "split", tp=2, pp=2).out
    for format, out in (("trtllm", "one"), ("hf", "folder"), ("nemo", "model.nemo")):
        assert invoke("convert", split, "-o", tmp_path / out, "--format", format).exit_code == 0
        assert verify(tmp_path / out, against=split).passed
    assert contents(tmp_path / "one/tokenizer") == contents(split / "tokenizer")


def test_an_archive_is_converted_without_torch(original, tmp_path):
    qnemo = packed(export(original("llama"), tmp_path / "split", tp=2).out, tmp_path / "model.qnemo")
    code = "import sys, trtllm_export as te; te.convert(*sys.argv[1:], no_tokenizer=True)"
    code += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, qnemo, tmp_path / "again"]).returncode == 0
    assert_same_export(tmp_path / "again", export(original("llama"), tmp_path / "direct").out)


def test_upstreams_spellings_and_spare_tensors(original, tmp_path):
    direct = export(original("gpt2"), tmp_path / "direct").out
    split = export(original("gpt2"), tmp_path / "split", tp=2).out
    keys = {"architecture": "GPT2LMHeadModel", "hidden_act": "gelu_new", "moe": {"num_experts": 0}, "q_scaling": 1}
    as_upstream_writes(split, ["bias"], use_parallel_embedding=True, embedding_sharding_dim=1, novelty=3, **keys)
    for number in range(2):
        tensors = rank(split, number) | {"embed_positions": torch.zeros(4)}
        del tensors["lm_head.weight"]
        for name in ("transformer.vocab_embedding.weight", "transformer.position_embedding.weight"):
            tensors[name] = tensors[name].chunk(2, 1)[number].contiguous()
        save_file({name: it.clone() for name, it in tensors.items()}, split / f"rank{number}.safetensors")
    again = export(split, tmp_path / "again")
    assert_same_export(again.out, direct)
    assert again.checkpoint.unknown_fields == ["novelty"]


def test_windows_are_found_where_release_0_1_0_put_them(original, tmp_path):
    direct = export(original("gemma2"), tmp_path / "direct").out
    old = export(original("gemma2"), tmp_path / "old").out
    as_upstream_writes(old, ["max_attention_window"], runtime_defaults={"max_attention_window": [8, 160]})
    assert_same_export(export(old, tmp_path / "again").out, direct)


@pytest.mark.parametrize("name", ["mistral", "gemma2", "starcoder2"])
def test_a_dropped_window_is_asked_for(original, tmp_path, name):
    direct = export(original(name), tmp_path / "direct").out
    theirs = as_upstream_writes(export(original(name), tmp_path / "theirs").out, ["max_attention_window"])
    assert_refused(theirs, tmp_path / "out", "--sliding-window", "--set max_attention_window=null")
    assert_same_export(export(theirs, tmp_path / "told", sliding_window=8).out, direct)
    assert verify(tmp_path / "told", against=theirs).passed
    plain = export(theirs, tmp_path / "plain", overrides={"max_attention_window": None}).out
    assert "max_attention_window" not in config_of(plain)
    assert_same_export(export(plain, tmp_path / "ours").out, plain)


@pytest.mark.parametrize(
    ("name", "keys", "answer"),
    [
        ("qwen3_moe", {}, {"moe.normalization_mode": 0}),
        ("gemma3", {"rotary_scaling": None, "max_position_embeddings": 131072, "max_attention_window": None}, None),
    ],
)
def test_what_upstreams_converters_get_wrong_is_asked_for(original, tmp_path, name, keys, answer):
    answer = answer or {"rotary_scaling": {"type": "linear", "factor": 8}}
    direct = export(original(name), tmp_path / "direct", context_length=keys.get("max_position_embeddings")).out
    theirs = as_upstream_writes(export(original(name), tmp_path / "theirs").out, **keys)
    assert_refused(theirs, tmp_path / "out", f"--set {next(iter(answer))}=")
    assert_same_export(export(theirs, tmp_path / "told", overrides=answer).out, direct)


@pytest.mark.parametrize("by_head", [False, True])
def test_the_order_of_normed_heads_is_asked_for(original, tmp_path, by_head):
    theirs = as_upstream_writes(export(original("qwen3"), tmp_path / "theirs", tp=2).out)
    for number in range(0 if by_head else 2):
        tensors = {name: it.clone() for name, it in rank(theirs, number).items()}
        for name in [name for name in tensors if name.endswith("qkv.weight")]:
            tensors[name] = tensors[name].view(2, 3, 16, 64).transpose(0, 1).reshape(96, 64)
        save_file(tensors, theirs / f"rank{number}.safetensors")
    assert_refused(theirs, tmp_path / "out", "--set qkv_by_head=")
    told = export(theirs, tmp_path / "told", overrides={"qkv_by_head": by_head}).out
    assert_same_export(told, export(original("qwen3"), tmp_path / "direct").out)


def test_export_makes_a_verified_folder_of_a_checkpoint(tmp_path):
    split = convert(LLAMA_NEMO1, tmp_path / "split", tp=2).out
    result = invoke("export", split, "-o", tmp_path / "out", "--format", "hf")
    assert result.exit_code == 0 and "passed verification" in result.stderr
    assert_same_export(tmp_path / "out/checkpoint", convert(LLAMA_NEMO1, tmp_path / "direct", format="hf").out)


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        ({"residual_mlp": True}, "residual_mlp"),
        ({"rotary_pct": 0.5}, "rotary_pct"),
        ({"rotary_scaling": {"type": "dynamic", "factor": 2}}, "rotary_scaling"),
        ({"position_embedding_type": "alibi"}, "alibi"),
        ({"architecture": "FalconForCausalLM"}, "FalconForCausalLM"),
        ({"quantization": {"quant_algo": "W4A16_AWQ"}}, "W4A16_AWQ"),
        ({"mapping": {"world_size": 2, "tp_size": 1}}, "world_size"),
        ({"num_key_value_heads": 4}, "attention.qkv.weight"),
        ({"num_hidden_layers": 2}, "transformer.layers.2."),
        ({"attn_bias": True}, "attention.qkv.bias"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(original, tmp_path, keys, word):
    theirs = as_upstream_writes(export(original("llama"), tmp_path / "theirs", tp=2).out, **keys)
    assert_refused(theirs, tmp_path / "out", word)


def test_a_rank_that_lacks_a_tensor_or_is_missing_is_named(original, tmp_path):
    split = export(original("llama"), tmp_path / "split", tp=2).out
    tensors = {name: it.clone() for name, it in rank(split, 1).items() if name != "lm_head.weight"}
    save_file(tensors, split / "rank1.safetensors")
    assert_refused(split, tmp_path / "out", "rank1.safetensors", "lm_head.weight")
    (split / "rank1.safetensors").unlink()
    assert_refused(split, tmp_path / "out", "rank1.safetensors")


def test_inspect_finds_a_checkpoint_as_convert_does_and_lists_an_archive_once(tmp_path, monkeypatch):
    convert(LLAMA_NEMO1, tmp_path / "checkpoint", tp=2)
    report = inspect(tmp_path)
    assert (report.format, report.model_type, report.tp_sizes) == ("trtllm", "LlamaForCausalLM", [2])

    listed, read_members = [], archive.read_members
    monkeypatch.setattr(archive, "read_members", lambda read: listed.append(read) or read_members(read))
    assert inspect(LLAMA_NEMO1).format == "nemo1"
    assert len(listed) == 1
