"""serve, bench and convert on Hugging Face folders that the PyTorch backend would not run as they are."""

import json

import pytest

from tests.support import LLAMA_NEMO1
from trtllm_export import ExportError, bench, convert, serve

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0], "long_factor": [2.0]}
PHI3 = {"attention_bias": False}
MIXED_LAYERS = ["full_attention", "sliding_attention"] * 2


@pytest.fixture
def folder(edited):
    """A folder of that class, with only the sizes and `fields` in its config."""

    def make(family, **fields):
        path = edited("hf")
        config = json.loads((path / "config.json").read_text())
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 8, "num_key_value_heads": 2}
        sizes |= {"num_hidden_layers": 4, "max_position_embeddings": 256, "vocab_size": config["vocab_size"]}
        names = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}
        (path / "config.json").write_text(json.dumps(names | sizes | fields))
        return path

    return make


@pytest.mark.parametrize(
    ("family", "fields", "version", "length"),
    [
        ("Mistral", {"sliding_window": 16}, "1.2.1", 16),
        ("Mistral", {"sliding_window": 16}, "1.3.0rc3", 16),
        ("Mistral", {"sliding_window": 16}, "1.3.0rc29", None),
        ("Mistral", {"sliding_window": 16, "layer_types": MIXED_LAYERS}, "1.3.0", 16),
        ("Mistral", {"max_position_embeddings": 32768}, "1.2.1", 4096),  # transformers' default window
        ("Mistral", {"sliding_window": 256}, "1.2.1", None),
        ("Mistral", {"sliding_window": 256, "rope_scaling": {"type": "linear", "factor": 2}}, "1.2.1", 256),
        ("Mixtral", {"sliding_window": 16}, "1.2.1", 16),
        ("Phi3", PHI3 | {"sliding_window": 16}, "1.3.0", 16),
        ("Phi3", PHI3 | {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 64}, "1.3.0", 64),
        ("Phi3", PHI3 | {"rope_scaling": {"type": "su"}, "original_max_position_embeddings": 64}, "1.2.1", 64),
        ("Qwen2", {"sliding_window": 16}, "1.2.1", None),
        ("Qwen2", {"sliding_window": 16, "use_sliding_window": True}, "1.2.1", 16),
        ("Llama", {"sliding_window": 16}, "1.2.1", None),  # transformers ignores it too
        ("Llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "1.2.1", 256),
        ("Llama", {"rope_scaling": YARN}, "1.3.0rc29", None),
        ("Llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "1.3.0rc3", None),
        ("Starcoder2", {"sliding_window": 16, "mlp_type": "default"}, "1.2.1", None),
        ("Gemma3", {"sliding_window": 16, "layer_types": MIXED_LAYERS}, "1.2.1", None),
        ("SeedOss", {"rope_scaling": {"rope_type": "default"}}, "1.2.1", None),
        ("DeepseekV3", {"rope_scaling": YARN, "moe_layer_freq": 1}, "1.2.1", None),
        ("Granite", {}, "1.4.0", None),
    ],
)
def test_the_length_is_capped_only_where_it_must_be(machine, folder, family, fields, version, length):
    machine.set(version=version)
    serve(folder(family, **fields))
    assert machine.calls("trtllm-serve")[0]["max_seq_len"] == length


@pytest.mark.parametrize(
    ("flags", "options", "length"),
    [
        (["--max_seq_len", "200"], "", 16),
        (["--max_seq_len=8"], "", 8),
        ([], "max_seq_len: 200", 16),
        (["--max_seq_len", "200"], "max_seq_len: 8", 8),
        ([], "model_kwargs: {sliding_window: 12}", 12),
    ],
)
def test_the_user_can_lower_the_cap_but_not_raise_it(machine, folder, tmp_path, command, flags, options, length):
    (tmp_path / "mine.yaml").write_text(f"enable_chunked_prefill: true\n{options}")
    result = command("serve", folder("Mistral", sliding_window=16), "--", *flags, f"--config={tmp_path}/mine.yaml")
    (call,) = machine.calls("trtllm-serve")
    assert call["max_seq_len"] == length and f"limited to {length} tokens" in result.stderr
    assert call["options"]["enable_chunked_prefill"] and "max_seq_len" not in call["options"]


def test_bench_stays_within_the_window(machine, folder):
    path = folder("Mistral", sliding_window=16)
    with pytest.raises(ExportError, match="ignores sliding_window: 16"):
        bench(path, input_lengths=[15], output_lengths=[2])
    (point,) = bench(path, batch_sizes=[1]).points
    assert point.input_length + point.output_length == machine.calls("trtllm-bench")[0]["max_seq_len"] == 16


@pytest.mark.parametrize("run", [serve, bench])
@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("Gemma2", {}, "has no Gemma2ForCausalLM"),
        ("Ministral", {}, "has no MinistralForCausalLM"),
        ("Granite", {}, "has no GraniteForCausalLM"),
        ("Gemma4", {}, "has no Gemma4ForCausalLM"),
        ("Llama", {"hidden_act": "gelu"}, 'hidden_act: "gelu"'),
        ("Nemotron", {"hidden_act": "gelu"}, 'hidden_act: "gelu"'),
        ("Qwen3Moe", {}, "norm_topk_prob: false"),
        ("Qwen2Moe", {"norm_topk_prob": True}, "norm_topk_prob: true"),
        ("Gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("Gemma3", {"attention_bias": True}, "attention_bias"),
        ("Phi3", {}, '"attention_bias": false'),
        ("Phi3", PHI3 | {"head_dim": 16}, "head_dim"),
        ("Starcoder2", {}, '"mlp_type": "default"'),
        ("Llama", {"rope_scaling": YARN}, "yarn"),
        ("Qwen3", {"rope_scaling": YARN}, "yarn"),
        ("Llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_parameters"),
        ("Llama", {"num_attention_heads": "8"}, "num_attention_heads"),
    ],
)
def test_what_would_run_wrongly_never_starts(machine, folder, run, family, fields, words):
    with pytest.raises(ExportError, match=words):
        run(folder(family, **fields))
    assert not machine.calls("trtllm-serve") and not machine.calls("trtllm-bench")


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("Gemma2", {}, "Try an engine"),
        ("Gemma2", {"attention_bias": True}, "another loader"),
        ("Granite", {}, "another loader"),
        ("Gemma4", {}, "another loader"),
    ],
)
def test_an_engine_is_advised_only_for_a_model_that_has_one(machine, folder, family, fields, words):
    with pytest.raises(ExportError, match=words):
        serve(folder(family, **fields))


@pytest.mark.parametrize(
    ("family", "fields", "options", "words"),
    [
        ("Llama", {}, {"tp": 3}, "Use --tp 1, 2, 4 or 8"),
        ("Llama", {}, {"flags": ["--tp_size", "3"]}, "split 3 ways"),
        ("Llama", {}, {"pp": 5}, "--pp 4 or less"),
        ("Llama", {"intermediate_size": 100}, {"tp": 8}, "intermediate_size is 100"),
        ("Llama", {"num_attention_heads": 12, "num_key_value_heads": 4}, {"tp": 6}, "neither a multiple"),
        ("Qwen2", {}, {"tp": 4}, "Use --tp 1 or 2"),
        ("Phi3", PHI3, {"tp": 4}, "Use --tp 1 or 2"),
        ("Nemotron", {"tie_word_embeddings": True}, {"tp": 2}, "tie_word_embeddings"),
        ("Mixtral", {"num_local_experts": 3}, {"tp": 2, "flags": ["--ep_size=2"]}, "3 experts"),
    ],
)
def test_a_split_that_does_not_work_is_refused(machine, folder, family, fields, options, words):
    with pytest.raises(ExportError, match=words):
        serve(folder(family, **fields), **options)


def test_uneven_stages_and_repeated_kv_heads_are_served(machine, folder):
    serve(folder("Llama"), tp=4, pp=3)
    assert machine.calls("trtllm-serve")[0]["pp_size"] == 3


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, "dtype: fp8"),
        ("adapter_config.json", {}, "holds an adapter"),
        ("older.safetensors", {}, "older.safetensors beside"),
    ],
)
def test_files_that_the_backend_misreads_are_refused(machine, folder, name, content, words):
    path = folder("Llama")
    (path / name).write_text(json.dumps(content))
    with pytest.raises(ExportError, match=words):
        serve(path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, None),
        ({"sliding_window": 4}, "limit sequences to 4 tokens"),
        ({"overrides": {"activation": "geglu"}}, "hidden_act"),
    ],
)
def test_convert_tells_the_same(options, words, tmp_path):
    notes = convert(LLAMA_NEMO1, tmp_path / "out", format="hf", **options).notes
    about_the_backend = [note for note in notes if "PyTorch backend" in note]
    assert [words in note for note in about_the_backend] == ([True] if words else [])


def test_a_class_that_the_user_brings_is_not_judged(machine, folder, tmp_path):
    serve(folder("Mine"), flags=["--custom_module_dirs", tmp_path])
    assert machine.calls("trtllm-serve")[0]["custom_module_dirs"] == str(tmp_path)


def test_only_the_shards_that_the_index_names_may_lie_beside_it(machine, folder):
    path = folder("Llama")
    (path / "model.safetensors").rename(path / "shard.safetensors")
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "shard.safetensors"}}))
    serve(path)
    (path / "stale.safetensors").touch()
    with pytest.raises(ExportError, match=r"holds stale\.safetensors beside"):
        serve(path)
