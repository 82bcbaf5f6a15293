"""Each family as a pair: a model that transformers made, and the config that Megatron would have for it."""

import json
import re
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.families.longhand import to_megatron, write_checkpoint
from tests.zoo import random_model

IDS = torch.arange(40).mul(7).remainder(384)[None]
LLAMA = {
    "num_layers": 3,
    "hidden_size": 64,
    "ffn_hidden_size": 128,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 16,
    "vocab_size": 384,
    "seq_length": 160,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5,
    "activation_func": "silu",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "share_embeddings_and_output_weights": False,
}
_SOFTMAX = {"num_moe_experts": 4, "moe_router_topk": 2}
_SIGMOID = {"num_moe_experts": 8, "moe_router_topk": 4, "moe_router_num_groups": 4, "moe_router_group_topk": 2}
_SIGMOID |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_SIGMOID |= {"moe_ffn_hidden_size": 32, "moe_router_topk_scaling_factor": 1.5, "moe_router_pre_softmax": True}
_GLM = LLAMA | _SIGMOID | {"moe_layer_freq": [0, 1, 1], "moe_shared_expert_intermediate_size": 64, "qk_layernorm": True}
_LATENT = _GLM | {"multi_latent_attention": True, "layernorm_epsilon": 1e-6, "kv_lora_rank": 32, "v_head_dim": 12}
_LATENT |= {"qk_head_dim": 16, "qk_pos_emb_head_dim": 8, "original_max_position_embeddings": 40}
_SHARED = _SOFTMAX | {"moe_ffn_hidden_size": 32, "moe_shared_expert_intermediate_size": 48}
_SHARED |= {"moe_shared_expert_gate": True, "layernorm_epsilon": 1e-6}
_HYBRID = LLAMA | {"position_embedding_type": "none", "activation_func": "squared_relu", "gated_linear_unit": False}
_HYBRID |= {"mamba_num_heads": 8, "mamba_head_dim": 12, "mamba_state_dim": 8, "mamba_num_groups": 2}
_DELTA = LLAMA | {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": 3, "qk_layernorm": True}
_DELTA |= {
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 12,
}
_DELTA |= {"attention_output_gate": True, "layernorm_zero_centered_gamma": True, "layernorm_epsilon": 1e-6}
_DELTA |= {"rotary_percent": 0.25}
YARN = {"yarn_rotary_scaling_factor": 4.0, "yarn_original_max_position_embeddings": 40, "yarn_beta_fast": 32.0}
YARN |= {"yarn_beta_slow": 1.0, "yarn_correction_range_round_to_int": False}
_GPT_OSS = LLAMA | _SOFTMAX | YARN | {"position_embedding_type": "yarn", "rotary_base": 150000, "add_bias_linear": True}
_GPT_OSS |= {"softmax_type": "learnable", "window_size": [7, 0], "window_attn_skip_freq": 2}
_GPT_OSS |= {"activation_func": "quick_gelu", "glu_linear_offset": 1.0, "activation_func_clamp_value": 7.0}
_LLAMA4 = LLAMA | {"num_moe_experts": 4, "moe_router_topk": 1, "moe_router_score_function": "sigmoid"}
_LLAMA4 |= {"moe_ffn_hidden_size": 32, "moe_shared_expert_intermediate_size": 32, "moe_layer_freq": [0, 1, 0]}
_LLAMA4 |= {"moe_apply_probs_on_input": True, "rotary_interleaved": True, "rotary_base": 500000, "qk_l2_norm": True}
_LLAMA4 |= {"nope_layer_interval": 3, "attention_chunk_size": 16}

# By the zoo's names.
FIELDS = {
    "qwen2_moe": LLAMA | _SHARED | {"add_qkv_bias": True, "moe_router_pre_softmax": True},
    "olmoe": LLAMA | _SOFTMAX | {"qk_layernorm": True, "moe_router_pre_softmax": True},
    "glm4_moe": _GLM | {"add_qkv_bias": True, "rotary_percent": 0.5},
    "deepseek_v3": _LATENT | {"q_lora_rank": 48, "rotary_scaling_factor": 4, "mscale": 0.9, "mscale_all_dim": 0.6},
    "deepseek_v3 with no query rank": _LATENT | {"rotary_scaling_factor": 1},
    "gpt_oss": _GPT_OSS,
    "nemotron_h": _HYBRID | {"hybrid_override_pattern": "M*-"},
    "nemotron_h with experts": _HYBRID
    | _SIGMOID
    | {"hybrid_override_pattern": "ME|*/*E", "moe_shared_expert_intermediate_size": 48, "moe_latent_size": 16},
    "qwen3_next": _DELTA | _SHARED,
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _DELTA | _SHARED | {"hf_model_id": "Qwen/Qwen3.5-35B-A3B"},
    "llama4": _LLAMA4,
}
_ZOO_CHANGES = {"llama4": {"floor_scale": 8192}}  # which Megatron has no field for


@dataclass(frozen=True)
class Twin:
    config: dict
    tensors: dict  # under their published names
    fields: dict
    logits: torch.Tensor
    parameters: int = 0

    def as_hf(self, folder, **changes):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config | changes))
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    def as_megatron(self, folder, writer="bridge-0.3", name=None, without=(), **changes):
        fields = {key: value for key, value in (self.fields | changes).items() if key not in without}
        return write_checkpoint(folder, writer, fields, to_megatron(self.tensors, self.config), name)

    def with_tensors(self, tensors):
        return replace(self, tensors=self.tensors | tensors)


def make_twin(name, **changes):
    model = random_model(name, **_ZOO_CHANGES.get(name, {}), **changes)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
        config = json.loads(Path(folder, "config.json").read_text())
        tensors = {_as_published(key): tensor.clone() for key, tensor in saved.items()}
        return Twin(config, tensors, FIELDS[name], model(IDS).logits, model.num_parameters())


twin_of = cache(make_twin)


def _as_published(name):
    return name.replace("model.language_model.", "model.").replace("backbone.embedding.", "backbone.embeddings.")


def prediction_tensors(twin, modules=1):
    """Under their published names, with new values."""
    generator, found = torch.Generator().manual_seed(1), {}

    def add(prefix, **shapes):
        found.update(
            {f"{prefix}{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        )

    def add_layer(prefix, like):
        for name, tensor in twin.tensors.items():
            if match := re.fullmatch(rf"\w+\.layers\.{like}\.(.*)", name):
                found[prefix + match[1]] = torch.randn(tensor.shape, generator=generator)

    for module in range(modules):
        if twin.config["model_type"] == "nemotron_h":
            first, last = (f"mtp.layers.{2 * module + inner}." for inner in (0, 1))
            add(first, enorm=[64], hnorm=[64], eh_proj=[64, 128])
            add_layer(first, 2)
            add_layer(last, 1)
            add(last, final_layernorm=[64])
        elif twin.config["model_type"].startswith("qwen"):
            add("mtp.", pre_fc_norm_embedding=[64], pre_fc_norm_hidden=[64], fc=[64, 128], norm=[64])
            add_layer(f"mtp.layers.{module}.", 2)
        else:
            prefix = f"model.layers.{3 + module}."
            add(prefix, enorm=[64], hnorm=[64], eh_proj=[64, 128], **{"shared_head.norm": [64]})
            add_layer(prefix, 2)
            found[f"{prefix}embed_tokens.weight"] = twin.tensors["model.embed_tokens.weight"]
            found[f"{prefix}shared_head.head.weight"] = twin.tensors["lm_head.weight"]
    return found


def assert_same_logits(folder, twin, atol=1e-4):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    with torch.no_grad():
        torch.testing.assert_close(model(IDS).logits, twin.logits, atol=atol, rtol=0)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")
