"""What a Megatron config leaves open, and the fields that are no reason to refuse it."""

import json

import pytest
import torch
import yaml

from benchmarks.synthetic import Model, write_lora
from tests.conversion.helpers import TINY, assert_refused, config_of, copied, export, load_model, make, unpacked
from tests.settings.differential import logits_of, same
from tests.support import LLAMA_NEMO2
from tests.zoo import random_model, save_random_model
from trtllm_export import inspect

NEMO = "nemo.collections.llm.gpt.model."
GEMMAS_PARTS = {"layernorm_zero_centered_gamma": True, "activation_func": {"_target_": "megatron.openai_gelu"}}


def nemo2_with(folder, model_class=None, **fields):
    file = copied(LLAMA_NEMO2, folder) / "context/model.yaml"
    document = yaml.safe_load(file.read_text())
    document["_target_"] = model_class or document["_target_"]
    document["config"] |= fields
    file.write_text(yaml.safe_dump(document))
    return folder


@pytest.mark.parametrize("model_class", [None, "gemma_distill.models.GemmaStudent"])
@pytest.mark.parametrize("name", ["gemma_distill.configs.Student", "lab.deepseek_distilled.Config", "mine.GemmaConfig"])
def test_a_users_class_names_do_not_change_a_llama(model_class, name, tmp_path):
    source = nemo2_with(tmp_path / "source", model_class, _target_=name)
    found, expected = (export(it, tmp_path / f"{it.name}.out").out for it in (source, LLAMA_NEMO2))
    assert config_of(found) == config_of(expected)


def test_gemmas_own_model_class_settles_it(tmp_path):
    source = nemo2_with(tmp_path / "source", f"{NEMO}gemma.GemmaModel", _target_="lab.Config", **GEMMAS_PARTS)
    assert config_of(export(source, tmp_path / "out").out)["architecture"] == "GemmaForCausalLM"


@pytest.mark.parametrize("model_class", ["lab.Model", f"{NEMO}lab.Model"])
@pytest.mark.parametrize("config_class", ["lab.Config", f"{NEMO}lab.Config", f"{NEMO}gemma.GemmaConfig2B"])
def test_a_gemma_with_renamed_classes_is_asked_about(model_class, config_class, tmp_path):
    source = nemo2_with(tmp_path / "source", model_class, _target_=config_class, **GEMMAS_PARTS)
    assert_refused(source, tmp_path / "out", "--set apply_embedding_scaling=true")
    for scaled, architecture in ((True, "GemmaForCausalLM"), (False, "LlamaForCausalLM")):
        out = export(source, tmp_path / architecture, overrides={"apply_embedding_scaling": scaled}).out
        assert config_of(out)["architecture"] == architecture


@pytest.mark.parametrize(
    ("trained", "given", "context"), [(2048, None, 8192), (16384, None, 16384), (2048, 1024, 1024)]
)
def test_the_context_is_not_below_ropes_original_length(trained, given, context, tmp_path):
    source = nemo2_with(tmp_path / "source", seq_length=trained, old_context_len=8192)
    conversion = export(source, tmp_path / "out", format="hf", context_length=given)
    assert config_of(conversion.out)["max_position_embeddings"] == context
    assert any("the length of training" in note for note in conversion.notes) == (given is None)


@pytest.mark.parametrize(
    "config",
    [
        {"mcore_customization_config": {"new_decoder_architecture": False, "parallel_attention": True}},
        {"mcore_customization_config": {"new_decoder_architecture": True, "query_pre_attn_scalar": 7}},
        {"moe_router_score_function": "sigmoid", "moe_shared_expert_intermediate_size": 64, "moe_layer_freq": 2},
        {"moe_router_topk_scaling_factor": 2.5, "moe_router_enable_expert_bias": True},
        {"headscale": True, "transformer_block_type": "normformer"},
        {"no_rope_freq": [0, 0], "yarn_rotary_scaling_factor": 4.0},
    ],
)
def test_fields_that_a_mistral_never_reads_change_nothing(config, tmp_path):
    window = {"window_size": [15, 0]}
    plain, changed = (make(tmp_path / name, config=window | it) for name, it in (("plain", {}), ("changed", config)))
    assert config_of(export(changed, tmp_path / "a").out) == config_of(export(plain, tmp_path / "b").out)


@pytest.mark.parametrize("custom", [{"qk_l2_norm": True}, {"rotary_base": 5.0}])
def test_a_customization_that_changes_the_model_is_refused(custom, tmp_path):
    source = make(tmp_path / "source", config={"mcore_customization_config": custom})
    assert_refused(source, tmp_path / "out", f"mcore_customization_config.{next(iter(custom))}")


@pytest.mark.parametrize(
    ("of_base", "word"),
    [({"qkv_bias": True}, "QKV bias"), ({"qk_layernorm": True}, "QK norm"), ({"rotary_base": 1e6}, "RoPE base")],
)
def test_a_llamas_adapter_does_not_merge_into_a_qwen_of_the_same_sizes(of_base, word, tmp_path):
    attention = "model.decoder.layers.self_attention."
    tensors = TINY.random_tensors()
    if "qkv_bias" in of_base:
        tensors[f"{attention}linear_qkv.bias"] = torch.ones(2, 32)
    if "qk_layernorm" in of_base:
        tensors |= {f"{attention}{letter}_layernorm.weight": torch.ones(2, 4) for letter in "qk"}
    base = make(tmp_path / "base", tensors=tensors, config=of_base)
    write_lora(tmp_path / "adapter", TINY, rank=2, alpha=2)
    for source in (base, export(base, tmp_path / "hf", format="hf").out):
        options = ["--no-tokenizer", "--lora", tmp_path / "adapter"]
        assert_refused(source, tmp_path / "out", "does not fit", word, options=options)


@pytest.fixture(scope="module")
def gemma2(tmp_path_factory):
    """An unpacked NeMo 1 import of the zoo's Gemma 2, whose window is 8."""
    folder = tmp_path_factory.mktemp("gemma2")
    save_random_model("gemma2", folder / "hf", tokenizer=None)
    source = unpacked(export(folder / "hf", folder / "a.nemo", format="nemo").out, folder / "nemo1")
    (source / "export.json").unlink()
    return with_nemo1_fields(source, window_order=None)


def with_nemo1_fields(source, **fields):
    file = source / "model_config.yaml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | fields))
    return source


def core_config(nemo1, length):
    config = yaml.safe_load((nemo1 / "model_config.yaml").read_text())
    names = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels")
    names += ("layernorm_epsilon", "layernorm_zero_centered_gamma", "position_embedding_type", "window_size")
    own = {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False, "seq_length": length}
    return {name: config[name] for name in names} | config["mcore_customization_config"] | own | GEMMAS_PARTS


def as_nemo1(nemo1, folder, length, record):
    data = {
        "pretraining": {"data_prefix": [1.0, "/data/text"], "seq_length": length},
        "fine-tuning": {"train_ds": {"max_seq_length": length}},
        None: {"data_prefix": None, "seq_length": length},
    }
    return with_nemo1_fields(copied(nemo1, folder), data=data[record])


def as_nemo2(nemo1, folder, length, record):
    copied(nemo1 / "model_weights", folder / "weights")
    (folder / "context").mkdir()
    document = {"_target_": f"{NEMO}gemma2.Gemma2Model", "config": core_config(nemo1, length)}
    (folder / "context/model.yaml").write_text(yaml.safe_dump(document))
    torch.save({"global_step": 100 if record == "steps" else 0}, folder / "weights/common.pt")
    if record == "data module":
        module = {"items": [["Attr(name='seq_length')", {"type": "leaf", "value": length}]]}
        (folder / "context/io.json").write_text(json.dumps({"objects": {"squad_data_module_1": module}}))
    return folder


def as_bridge(nemo1, folder, length, record):
    folder = copied(nemo1 / "model_weights", folder / ("iter_0000100" if record == "steps" else "iter_0000000"))
    provider = {"_target_": "megatron.bridge.models.gemma.gemma2_provider.Gemma2ModelProvider"}
    dataset = {"dataset": {"seq_length": length}} if record == "data set" else {}
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": core_config(nemo1, length) | provider} | dataset))
    return folder


TRAINED = [
    (as_nemo1, "pretraining"),
    (as_nemo1, "fine-tuning"),
    (as_nemo2, "steps"),
    (as_nemo2, "data module"),
    (as_bridge, "steps"),
    (as_bridge, "data set"),
]


@pytest.mark.parametrize(("form", "record"), TRAINED)
def test_a_gemma_2_that_was_trained_beyond_its_window_is_asked_about(form, record, gemma2, tmp_path):
    source = form(gemma2, tmp_path / "long", 64, record)
    assert_refused(source, tmp_path / "out", "--set window_order=nemo", "--set window_order=google")
    assert export(source, tmp_path / "out", overrides={"window_order": "nemo"}).files
    assert inspect(form(gemma2, tmp_path / "short", 8, record), no_tokenizer=True).problems == []


@pytest.mark.parametrize("form", [as_nemo1, as_nemo2, as_bridge])
def test_an_imported_gemma_2_has_googles_order(form, gemma2, tmp_path):
    out = export(form(gemma2, tmp_path / "source", 160, None), tmp_path / "out", format="hf").out
    assert same(logits_of(load_model(out)), logits_of(random_model("gemma2")))


@pytest.mark.parametrize(("order", "windows"), [("google", [8, 160]), ("nemo", [160, 8])])
def test_both_orders_of_windows_reach_every_target(order, windows, gemma2, tmp_path):
    source = as_nemo1(gemma2, tmp_path / "source", 64, "fine-tuning")
    archive = export(source, tmp_path / "a.nemo", format="nemo", overrides={"window_order": order}).out
    assert config_of(export(archive, tmp_path / "ranks").out)["max_attention_window"] == windows
    kinds = ["sliding_attention" if windows[layer % 2] == 8 else "full_attention" for layer in range(3)]
    found = load_model(export(archive, tmp_path / "hf", format="hf").out)
    assert same(logits_of(found), logits_of(random_model("gemma2", layer_types=kinds)))


@pytest.mark.parametrize("base_is_hf", [False, True])
def test_an_adapter_that_was_trained_beyond_the_window_is_asked_about(base_is_hf, gemma2, tmp_path):
    adapter = tmp_path / "adapter"
    write_lora(adapter, Model(layers=3, hidden=64, head_size=32, ffn=128), rank=2, alpha=2)
    peft = yaml.safe_load((adapter / "model_config.yaml").read_text())["peft"]
    copied(gemma2 / "model_config.yaml", adapter)
    with_nemo1_fields(adapter, peft=peft, data={"train_ds": {"max_seq_length": 64}})
    base, field, value = gemma2, "window_order", "nemo"
    if base_is_hf:
        base, field, value = gemma2.parent / "hf", "layer_types", ["full_attention", "sliding_attention"]
    assert_refused(base, tmp_path / "out", f"--set {field}=", options=["--no-tokenizer", "--lora", adapter])
    out = export(base, tmp_path / "out", lora=adapter, overrides={field: value}).out
    assert config_of(out)["max_attention_window"] == [160, 8]
