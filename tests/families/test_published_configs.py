"""Configs with the keys that the published models have, many of which only their own code reads."""

import math

import pytest

from tests.conversion.helpers import assert_refused, config_of, export
from tests.families.twins import assert_same_logits, twin_of
from trtllm_export import inspect


def own_code(module, family):
    return {
        "auto_map": {
            "AutoConfig": f"configuration_{module}.{family}Config",
            "AutoModelForCausalLM": f"modeling_{module}.{family}ForCausalLM",
        },
        "torch_dtype": "float32",
    }


DEEPSEEK = own_code("deepseek", "DeepseekV3") | {"aux_loss_alpha": 0.001, "ep_size": 1, "moe_layer_freq": 1}
DEEPSEEK |= {"scoring_func": "sigmoid", "seq_aux": True, "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
NEMOTRON_H = own_code("nemotron_h", "NemotronH") | {"attention_head_dim": 16, "rms_norm_eps": 1e-5}
NEMOTRON_H |= {"mamba_num_groups": 2, "mamba_state_dim": 8, "time_step_limit": [0.0, math.inf], "num_hidden_layers": 3}
NEMOTRON_3 = NEMOTRON_H | {"norm_eps": 1e-5, "partial_rotary_factor": 1.0, "rope_theta": 10000}
QWEN3_5 = {"attn_output_gate": True, "full_attention_interval": 3, "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
QWEN3_5 |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 0.25}
QWEN3_5["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [1, 1, 0]}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("deepseek_v3", DEEPSEEK),
        ("deepseek_v3", DEEPSEEK | {"model_type": "kimi_k2"}),
        ("nemotron_h", NEMOTRON_H | {"hybrid_override_pattern": "M*-", "layers_block_type": None}),
        ("nemotron_h with experts", NEMOTRON_3 | {"layers_block_type": ["mamba", "moe", "attention"]}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 40, "swiglu_limit": 7.0}),
        ("qwen3_next", {"full_attention_interval": 3, "use_sliding_window": False, "rope_scaling": None}),
        ("qwen3_5_moe", QWEN3_5),
    ],
)
def test_no_key_is_unknown(name, keys, tmp_path):
    source = twin_of(name).as_hf(tmp_path / "source", **keys)
    assert inspect(source).unknown_fields == []
    out = export(source, tmp_path / "out", format="hf").out
    assert "auto_map" not in config_of(out)
    assert_same_logits(out, twin_of(name))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model_type": "qwen3_5_moe", "vision_config": {"depth": 27}}, ["qwen3_5_moe", "vision tower"]),
        ({"model_type": "llama4", "vision_config": {"patch_size": 14}}, ["llama4", "vision tower"]),
        ({"model_type": "deepseek_v2"}, ["model_type: 'deepseek_v2'"]),
        ({"model_type": "deepseek_v32"}, ["model_type: 'deepseek_v32'"]),
        ({"model_type": "mamba2"}, ["model_type: 'mamba2'"]),
        ({"scoring_func": "softmax"}, ["scoring_func"]),
        ({"topk_method": "greedy"}, ["topk_method"]),
        ({"quantization_config": {"quant_method": "fp8"}}, ["quantization_config"]),
    ],
)
def test_other_models_are_refused_by_name(keys, words, tmp_path):
    source = twin_of("deepseek_v3").as_hf(tmp_path / "source", **keys)
    assert_refused(source, tmp_path / "out", *words, options=["--no-tokenizer", "--format", "hf"])
