"""Megatron-LM's `args` for a tiny model of each family. Every size divides among four ranks."""

from safetensors.torch import load_file

from benchmarks.megatron_lm import LLAMA
from tests.conversion.helpers import export

_EXPERTS = {"num_experts": 8, "moe_ffn_hidden_size": 12, "moe_router_topk": 2}
_BIASED_CHOICE = _EXPERTS | {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_shared_expert_intermediate_size": 12,
}
FAMILIES = {
    "llama": LLAMA,
    "qwen3_moe": LLAMA | _EXPERTS | {"qk_layernorm": True},
    "deepseek_v3": LLAMA | _BIASED_CHOICE | {
        "multi_latent_attention": True, "qk_layernorm": True, "q_lora_rank": 12, "kv_lora_rank": 8, "qk_head_dim": 6,
        "qk_pos_emb_head_dim": 4, "v_head_dim": 5, "rope_type": None, "rotary_scaling_factor": 4.0, "mscale": 1.0,
        "mscale_all_dim": 1.0, "moe_layer_freq": [0, 1, 1, 1], "mtp_num_layers": 1,
    },
    "nemotron_h": LLAMA | _BIASED_CHOICE | {
        "hybrid_override_pattern": "M*-E", "swiglu": False, "squared_relu": True, "position_embedding_type": "none",
        "mamba_num_heads": 8, "mamba_head_dim": 3, "mamba_state_dim": 5, "mamba_num_groups": 4, "norm_epsilon": 1e-5,
        "moe_latent_size": 10, "spec": ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"],
    },
    "gpt_oss": LLAMA | _EXPERTS | {
        "swiglu": False, "quick_geglu": True, "add_bias_linear": True, "softmax_type": "learnable",
        "glu_linear_offset": 1.0, "activation_func_clamp_value": 7.0, "window_size": (15, 0),
        "position_embedding_type": "yarn", "rotary_scaling_factor": 4.0, "yarn_beta_fast": None, "mscale": 1.0,
        "mscale_all_dim": 0.0, "window_attn_skip_freq": 2,
    },
    "qwen3_next": LLAMA | _EXPERTS | {
        "experimental_attention_variant": "gated_delta_net", "linear_attention_freq": 2, "linear_num_key_heads": 4,
        "linear_num_value_heads": 8, "linear_key_head_dim": 3, "linear_value_head_dim": 5, "qk_layernorm": True,
        "attention_output_gate": True, "apply_layernorm_1p": True, "moe_shared_expert_intermediate_size": 20,
        "moe_shared_expert_gate": True,
    },
}  # fmt: skip


def parallel(tp=1, pp=1, ep=1, expert_tp=None):
    return {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": expert_tp or tp,
    }


def hf_tensors(source, out, **options):
    folder = export(source, out, format="hf", **options).out
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
