"""Tiny models of every family, made by transformers, with random weights."""

import copy
import shutil

import pytest
import torch
import transformers

from tests.support import LLAMA_NEMO2

TOKENIZER = LLAMA_NEMO2 / "context/nemo_tokenizer"
_TOKENS = {"vocab_size": 384, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_GPT = _TOKENS | {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 160}
SIZES = _TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
}
_ORIGINAL = {"original_max_position_embeddings": 40}
_LLAMA3 = _ORIGINAL | {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"type": "longrope", "short_factor": [1 + n / 8 for n in range(8)], "long_factor": [*range(2, 10)]}
_GEMMA = SIZES | {"head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 24}
_QWEN3_MOE = SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
_WINDOWS = {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}
_GRANITE = {"attention_multiplier": 0.5, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_YARN = _ORIGINAL | {"rope_type": "yarn", "factor": 4.0}
_QWEN2_MOE = _QWEN3_MOE | {"shared_expert_intermediate_size": 48}
_SIGMOID_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
_SIGMOID_EXPERTS |= {"moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
_AFTER_A_DENSE_LAYER = {"first_k_dense_replace": 1, "n_shared_experts": 2}
_GLM4_MOE = {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}
_DEEPSEEK = SIZES | _SIGMOID_EXPERTS | _AFTER_A_DENSE_LAYER | {"num_key_value_heads": 4}
_DEEPSEEK |= {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
_GPT_OSS = {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
_NEMOTRON_H = SIZES | {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 12, "ssm_state_size": 8, "n_groups": 2}
_LATENT_EXPERTS = _SIGMOID_EXPERTS | {"moe_shared_expert_intermediate_size": 48, "moe_latent_size": 16}
_DELTA_RULE = {"head_dim": 16, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
_DELTA_RULE |= {
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 12,
}
_QWEN3_5_MOE = {key: value for key, value in _QWEN2_MOE.items() if key != "intermediate_size"} | _DELTA_RULE
_LLAMA4 = {"head_dim": 16, "intermediate_size": 32, "intermediate_size_mlp": 128, "num_local_experts": 4}
_LLAMA4 |= {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 3, "attention_chunk_size": 16, "floor_scale": 8}

# By name, the model_type and the config. A table's own model has the table's name.
WITH_ENGINE = {
    "llama": ("llama", SIZES | {"rope_scaling": _LLAMA3}),
    "wide": ("llama", SIZES | {"hidden_size": 128, "tie_word_embeddings": True}),  # weight-only needs 64 per rank
    "llama with biases": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "llama pruned in width": ("llama", SIZES | {"head_dim": 12}),
    "llama scaled linearly": ("llama", SIZES | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama with yarn": ("llama", SIZES | {"rope_scaling": _YARN}),
    "mistral": ("mistral", SIZES | {"head_dim": 32, "sliding_window": 8}),
    "long_window": ("mistral", SIZES | {"sliding_window": 4096, "max_position_embeddings": 32768}),
    "ministral": ("ministral", SIZES | _WINDOWS | {"head_dim": 16}),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", SIZES),
    "seed_oss": ("seed_oss", SIZES | {"head_dim": 32}),
    "qwen3": ("qwen3", SIZES | {"head_dim": 16, "num_key_value_heads": 4}),
    "qwen3 with windows": ("qwen3", SIZES | _WINDOWS | {"head_dim": 16, "use_sliding_window": True}),
    "qwen3_moe": ("qwen3_moe", _QWEN3_MOE),
    "gemma": ("gemma", SIZES | {"head_dim": 32}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gpt2": ("gpt2", _GPT),
    "starcoder": ("gpt_bigcode", _GPT),
    "starcoder2": ("starcoder2", SIZES | {"sliding_window": 8}),
    "nemotron": ("nemotron", SIZES),
    "stablelm": ("stablelm", SIZES | {"partial_rotary_factor": 0.5}),
    "phi3": ("phi3", SIZES | {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 160}),
    "phi3 with longrope": ("phi3", SIZES | _ORIGINAL | {"rope_scaling": _LONGROPE}),
    "chatglm": ("glm", SIZES | {"head_dim": 16}),
}
_HF_ONLY = {
    "granite": ("granite", SIZES | _GRANITE),
    "seed_oss with an output bias": ("seed_oss", SIZES | {"attention_bias": False, "attention_out_bias": True}),
    "qwen3_moe with a dense layer": ("qwen3_moe", _QWEN3_MOE | {"mlp_only_layers": [1]}),
    "qwen2_moe": ("qwen2_moe", _QWEN2_MOE),
    "olmoe": ("olmoe", SIZES | {"num_experts": 4, "num_experts_per_tok": 2}),
    "glm4_moe": ("glm4_moe", SIZES | _SIGMOID_EXPERTS | _AFTER_A_DENSE_LAYER | _GLM4_MOE),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | {"rope_scaling": _YARN | {"mscale": 0.9, "mscale_all_dim": 0.6}}),
    "deepseek_v3 with no query rank": ("deepseek_v3", _DEEPSEEK | {"q_lora_rank": None}),
    "gpt_oss": ("gpt_oss", SIZES | _GPT_OSS | {"rope_scaling": _YARN | {"truncate": False}}),
    "nemotron_h": ("nemotron_h", _NEMOTRON_H | {"hybrid_override_pattern": "M*-"}),
    "nemotron_h with experts": ("nemotron_h", _NEMOTRON_H | _LATENT_EXPERTS | {"hybrid_override_pattern": "ME*"}),
    "qwen3_next": ("qwen3_next", _QWEN2_MOE | _DELTA_RULE),
    "qwen3_5": ("qwen3_5_text", SIZES | _DELTA_RULE),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5_MOE),
    "llama4": ("llama4_text", SIZES | _LLAMA4),
}
# transformers 4 lacks some of the classes.
HF_ONLY = {name: model for name, model in _HF_ONLY.items() if model[0] in transformers.CONFIG_MAPPING}
MODELS = WITH_ENGINE | HF_ONLY


def random_model(name, seed=0, **changes):
    """Norms and biases are random too, so that none can stand in for another."""
    if name in _HF_ONLY.keys() - MODELS.keys():
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    model_type, fields = MODELS[name]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        choice_biases = [buffer for key, buffer in model.named_buffers() if key.endswith("correction_bias")]
        for parameter in (*model.parameters(), *choice_biases):
            noise = torch.randn_like(parameter)
            parameter.copy_(parameter + 0.25 * noise if parameter.ndim == 1 else 0.12 * noise)
    return model


def save_random_model(name, folder, dtype="float32", tokenizer=TOKENIZER, **saving):
    model = random_model(name).to(getattr(torch, dtype))
    model.save_pretrained(folder, **saving)
    if tokenizer:
        shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    return model
