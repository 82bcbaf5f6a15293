"""PEFT adapters, against what peft itself makes of them."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.conversion.helpers import assert_refused, config_of, export, invoke, load_model, rank
from tests.support import LLAMA_NEMO2, SAMPLES
from tests.zoo import TOKENIZER, random_model
from trtllm_export import convert, generate, inspect, verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
IDS = torch.tensor([[1, 3, 8, 50, 383, 7, 200, 3]])
ALL = {"target_modules": "all-linear"}
Q = {"target_modules": ["q_proj"]}
TIED = {"tie_word_embeddings": True}
TABLES = {"target_modules": ["embed_tokens", "lm_head"]}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
ONE_IN_EACH = ["1.mlp.experts.gate_up_proj", "2.mlp.experts.down_proj"]
CASES = {
    "patterns": ("llama", {}, ALL | {"rank_pattern": {"k_proj": 5}, "alpha_pattern": {r"1\.mlp\..*": 3}}),
    "rsLoRA": ("phi3", {}, ALL | {"use_rslora": True}),
    "DoRA": ("llama", {}, ALL | {"use_dora": True}),
    "transposed": ("gpt2", {}, ALL),
    "transposed DoRA": ("gpt2", {}, ALL | {"use_dora": True}),
    "tables": ("llama", {}, TABLES),
    "DoRA on tables": ("llama", {}, TABLES | {"use_dora": True}),
    "one of two tied tables": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "saved modules": ("gemma2", {}, Q | {"modules_to_save": ["input_layernorm", "lm_head", "down_proj"]}),
    "saved and tied": ("llama", TIED, Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "biases": ("qwen2", {}, Q | {"bias": "all"}),
    "tokens": ("llama", {}, Q | {"trainable_token_indices": [383, 3, 8]}),
    "tied tokens": ("llama", TIED, Q | {"trainable_token_indices": {"embed_tokens": [8, 3]}}),
    "tokens of a tied head alone": ("llama", TIED, Q | {"trainable_token_indices": {"lm_head": [7, 1]}}),
    "other tokens in a tied head": (
        "llama",
        TIED,
        Q | {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [7]}},
    ),
    "biases in saved modules": ("starcoder2", {}, Q | {"bias": "all", "modules_to_save": ["norm", "mlp"]}),
    "square experts in one layer": ("qwen3_moe", {}, {"target_modules": [], "target_parameters": ONE_IN_EACH}),
    "mixtral": ("mixtral", {}, {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "qwen3_moe": ("qwen3_moe", {}, ALL),
    "deepseek_v3": ("deepseek_v3", {}, ALL),
    "gpt_oss": ("gpt_oss", {}, EXPERTS),
    "llama4": ("llama4", {}, EXPERTS),
    "qwen3_next": ("qwen3_next", {}, ALL),
}


def train(model, folder, **settings):
    """Saves an adapter whose every trainable value has moved."""
    adapted = get_peft_model(model, LoraConfig(r=2, lora_alpha=3, **settings)).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def saved_base(folder, name="llama", **changes):
    model = random_model(name, **changes)
    model.save_pretrained(folder)
    shutil.copytree(TOKENIZER, folder, dirs_exist_ok=True)
    return model


def assert_same_logits(folder, model, ids=IDS):
    with torch.no_grad():
        assert_close(load_model(folder)(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_merge_computes_what_peft_does(case, tmp_path):
    name, changes, settings = CASES[case]
    adapted = train(saved_base(tmp_path / "base", name, **changes), tmp_path / "lora", **settings)
    out = export(tmp_path / "base", tmp_path / "out", lora=tmp_path / "lora", format="hf").out
    assert_same_logits(out, adapted)
    if changes == TIED:
        assert config_of(out)["tie_word_embeddings"] == (case in ("saved and tied", "tied tokens"))


@pytest.mark.parametrize(("name", "form"), [("llama", "nemo"), ("llama", "trtllm"), ("gpt2", "hf")])
def test_dora_on_another_form_and_split_into_ranks_is_pefts_merge(name, form, tmp_path):
    adapted = train(saved_base(tmp_path / "hf", name), tmp_path / "lora", use_dora=True, **ALL)
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    base = convert(tmp_path / "hf", tmp_path / f"base.{form}", format=form).out
    found = export(base, tmp_path / "found", lora=tmp_path / "lora", tp=2).out
    assert_close(rank(found, 1), rank(export(tmp_path / "merged", tmp_path / "expected", tp=2).out, 1))


def test_an_adapter_for_each_expert(tmp_path):
    saved_base(tmp_path / "base", "mixtral")
    weights, (a, b) = load_file(tmp_path / "base/model.safetensors"), (torch.randn(2, 64), torch.randn(128, 2))
    module = "model.layers.1.block_sparse_moe.experts.2.w3"
    matrices = {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    LoraConfig(r=2, lora_alpha=6).save_pretrained(tmp_path / "lora")
    torch.save(matrices, tmp_path / "lora/adapter_model.bin")
    weights[f"{module}.weight"] += 3 * b @ a
    out = export(tmp_path / "base", tmp_path / "out", lora=tmp_path / "lora", format="hf").out
    assert_close(load_file(out / "model.safetensors"), weights)


@pytest.mark.parametrize("changes", [{}, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "settings",
    [{"trainable_token_indices": [384, 385]}, {"modules_to_save": ["embed_tokens", "lm_head"]}],
    ids=["rows", "tables"],
)
def test_new_tokens_come_with_the_adapters_tokenizer(changes, settings, tmp_path):
    model, tokenizer = saved_base(tmp_path / "base", **changes), AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens([f"<new{number}>" for number in range(386 - len(tokenizer))])
    model.resize_token_embeddings(386, mean_resizing=False)
    adapted = train(model, tmp_path / "lora", **settings, **Q)
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "lora")
    out = convert(tmp_path / "base", tmp_path / "out", lora=tmp_path / "lora", format="hf").out
    assert_same_logits(out, adapted, torch.tensor([[1, 385, 384, 9]]))
    assert AutoTokenizer.from_pretrained(out).get_vocab() == tokenizer.get_vocab()
    assert verify(out, tmp_path / "base").passed


@pytest.mark.parametrize(
    ("changes", "tokens", "saves_tables", "refusal"),
    [
        (TIED, [385, 3, 384], False, None),
        (TIED, {"embed_tokens": [384, 385]}, True, None),
        ({}, {"embed_tokens": [384, 385], "lm_head": [385, 384]}, False, None),
        (TIED, [385], False, "has 385, but there are 384 tokens"),
        ({}, [384, 385], False, "only one of the embedding and the head"),
    ],
)
def test_new_tokens_need_no_whole_tables_if_all_their_rows_were_trained(
    changes, tokens, saves_tables, refusal, tmp_path
):
    model, lora = saved_base(tmp_path / "base", **changes), tmp_path / "lora"
    model.resize_token_embeddings(386, mean_resizing=False)
    adapted = train(model, lora, trainable_token_indices=tokens, **Q)
    adapted.save_pretrained(lora, save_embedding_layers=saves_tables)
    if refusal:
        assert_refused(tmp_path / "base", tmp_path / "out", refusal, "save_embedding_layers", options=["--lora", lora])
        return
    split = export(tmp_path / "base", tmp_path / "split", lora=lora, tp=4, parallel_embedding=True).out
    out = export(split, tmp_path / "out", format="hf").out
    assert_same_logits(out, adapted, torch.tensor([[1, 385, 384, 3]]))
    assert config_of(out)["tie_word_embeddings"] == (changes == TIED)


def test_tokens_on_a_base_whose_head_is_an_untied_copy_are_asked_about(tmp_path):
    model, lora = saved_base(tmp_path / "hf"), tmp_path / "lora"
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    model.save_pretrained(tmp_path / "hf")
    base, field = convert(tmp_path / "hf", tmp_path / "base.nemo").out, "share_embeddings_and_output_weights"
    tied = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", tie_word_embeddings=True)
    adapted = train(tied, lora, trainable_token_indices=[3, 8], **Q)
    assert_refused(base, tmp_path / "out", f"--set {field}=true", "--format hf", options=["--lora", lora])
    assert_same_logits(export(base, tmp_path / "tied", lora=lora, format="hf", overrides={field: True}).out, adapted)
    adapted = train(model, lora, trainable_token_indices=[3, 8], **Q)
    assert_same_logits(export(tmp_path / "hf", tmp_path / "untied", lora=lora, format="hf").out, adapted)


def test_an_adapter_beside_the_weights_is_applied(tmp_path):
    source = tmp_path / "source"
    adapted = train(saved_base(source), source, **ALL)
    out = convert(source, tmp_path / "out", format="hf").out
    assert_same_logits(out, adapted)
    assert verify(out, source).passed
    found, expected = (generate(model, "Hello", greedy=True, max_new_tokens=6) for model in (source, out))
    assert found.completions == expected.completions
    saved_base(tmp_path / "plain")
    assert not verify(tmp_path / "plain", source).passed
    train(random_model("llama"), tmp_path / "second", **Q)
    assert_refused(source, tmp_path / "twice", "an adapter already", options=["--lora", tmp_path / "second"])


def test_our_own_peft_adapter_merges_without_torch(tmp_path):
    adapter = SAMPLES / "llama31/nemo2-lora"
    peft = convert(adapter, tmp_path / "peft", format="hf").out
    script = "import sys, trtllm_export as t; t.convert(*sys.argv[1:3], lora=sys.argv[3])"
    script += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, LLAMA_NEMO2, tmp_path / "found", peft], check=True)
    assert_close(rank(tmp_path / "found", 0), rank(convert(LLAMA_NEMO2, tmp_path / "expected", lora=adapter).out, 0))


def test_inspect_shows_an_adapter(tmp_path):
    train(random_model("llama"), tmp_path / "lora", use_dora=True, modules_to_save=["lm_head"], **Q)
    shown = invoke("inspect", tmp_path / "lora").stdout
    assert all(words in shown for words in ("DoRA adapter of rank 2 and alpha 3", "q_proj", "lm_head.weight"))
    for path in ("lora", "lora/adapter_config.json", "lora/adapter_model.safetensors"):
        assert inspect(tmp_path / path).format == "peft"
    assert_refused(tmp_path / "lora", tmp_path / "out", "PEFT adapter", "--lora")


@pytest.mark.parametrize(
    ("changes", "tensor", "words"),
    [
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights"),
        ({"alora_invocation_tokens": [5]}, None, "alora_invocation_tokens"),
        ({"rank_pattern": {"(": 2}}, None, "no regular expression"),
        ({"r": 4}, None, "should be [4, 64]"),
        ({"use_dora": True}, None, "lora_magnitude_vector"),
        ({}, "score.weight", "score.weight"),
        ({}, "model.layers.7.self_attn.q_proj.lora_A.weight", "layers.7"),
        ({}, "model.embed_tokens.weight", "save_embedding_layers"),
    ],
)
def test_what_cannot_be_merged_is_named(changes, tensor, words, tmp_path):
    lora = tmp_path / "lora"
    train(saved_base(tmp_path / "base"), lora, **Q)
    (lora / "adapter_config.json").write_text(json.dumps(config_of(lora, "adapter_config.json") | changes))
    extra = {f"base_model.model.{tensor}": torch.ones(400, 64)} if tensor else {}
    save_file(load_file(lora / "adapter_model.safetensors") | extra, lora / "adapter_model.safetensors")
    assert_refused(tmp_path / "base", tmp_path / "out", words, options=["--lora", lora])
