"""`export` and `serve` for the families that only the PyTorch backend runs."""

import json

import pytest

from tests.families.twins import twin_of
from tests.zoo import TOKENIZER
from trtllm_export import ExportError, convert, export, serve

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}


@pytest.fixture
def folder(tmp_path):
    def make(name, **keys):
        out = convert(
            twin_of(name).as_megatron(tmp_path / "source"), tmp_path / "out", format="hf", tokenizer=TOKENIZER
        )
        (out.out / "export.json").unlink()
        file = out.out / "config.json"
        config = json.loads(file.read_text()) | keys
        file.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
        return out.out

    return make


@pytest.mark.parametrize(
    "name", ["deepseek_v3", "glm4_moe", "gpt_oss", "nemotron_h", "nemotron_h with experts", "qwen3_next"]
)
def test_an_export_is_served(name, machine, tmp_path):
    source = twin_of(name).as_megatron(tmp_path / "source")
    result = export(source, tmp_path / "out", format="hf", tokenizer=TOKENIZER)
    assert result.steps == ["convert", "verify"]
    serve(result.checkpoint, tp=2)
    assert len(machine.calls("trtllm-serve")) == 1


def test_export_names_the_format_to_use(machine, tmp_path):
    with pytest.raises(ExportError, match="Use --format hf"):
        export(twin_of("deepseek_v3").as_megatron(tmp_path / "source"), tmp_path / "out", tokenizer=TOKENIZER)


@pytest.mark.parametrize(
    ("name", "keys", "options", "words"),
    [
        ("olmoe", {}, {}, "has no OlmoeForCausalLM"),
        ("llama4", {}, {}, "has no Llama4ForCausalLM"),
        ("qwen3_5", {}, {}, "has no Qwen3_5ForCausalLM"),
        ("deepseek_v3", {"norm_topk_prob": False}, {}, "norm_topk_prob: false"),
        ("deepseek_v3", {"rope_interleave": False}, {}, "rope_interleave: false"),
        ("deepseek_v3", {"moe_layer_freq": ...}, {}, '"moe_layer_freq": 1'),
        ("deepseek_v3", {"n_routed_experts": 6}, {"tp": 4, "flags": ["--ep_size=4"]}, "6 experts"),
        ("glm4_moe", {"rope_scaling": YARN}, {}, "does not apply yarn"),
        ("glm4_moe", {}, {"tp": 4}, "Use --tp 1 or 2"),
        ("gpt_oss", {"swiglu_limit": 3.0}, {}, "swiglu_limit: 3.0"),
        ("gpt_oss", {"layer_types": ["sliding_attention"] * 3}, {}, "ignores layer_types"),
        ("gpt_oss", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, {}, "to be yarn"),
        ("gpt_oss", {}, {"pp": 2}, "none for this class"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, {}, "mlp_hidden_act"),
        ("nemotron_h", {"hybrid_override_pattern": ..., "num_hidden_layers": ...}, {}, "needs hybrid_override_pattern"),
        ("nemotron_h", {}, {"tp": 4}, "n_groups is 2"),
        ("nemotron_h", {"num_attention_heads": 6}, {"tp": 3}, "only on 1, 2, 4 or 8 ranks"),
        ("qwen3_next", {"full_attention_interval": 2}, {}, "divides num_hidden_layers"),
        ("qwen3_next", {"layer_types": ["full_attention"] * 3}, {}, "follow full_attention_interval"),
        ("qwen3_next", {}, {"tp": 4}, "linear_num_key_heads is 2"),
    ],
)
def test_what_the_backend_would_run_wrongly_never_starts(name, keys, options, words, machine, folder):
    with pytest.raises(ExportError, match=words) as refusal:
        serve(folder(name, **keys), **options)
    assert not machine.calls("trtllm-serve") and "--format trtllm" not in str(refusal.value)


def test_llama_nemotron_needs_its_own_config_code(machine, edited):
    blocks = [{"attention": {"n_heads_in_group": group}} for group in (None, 4, 2)]
    keys = {"architectures": ["DeciLMForCausalLM"], "block_configs": blocks, "num_attention_heads": 8}
    path = edited("hf", **keys, num_key_value_heads=None, intermediate_size=None, tie_word_embeddings=False)
    with pytest.raises(ExportError, match="--trust_remote_code"):
        serve(path)
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "own.DeciLMConfig"}}))
    with pytest.raises(ExportError, match="Use --tp 1 or 2"):
        serve(path, tp=4)
    serve(path, tp=2)
    assert len(machine.calls("trtllm-serve")) == 1
