"""Today's families as Megatron-Bridge saves them, at TP 2 with expert parallelism, which leaves each expert whole."""

from dataclasses import dataclass, replace

import torch
import yaml

from benchmarks.synthetic import Noise, write_torch_dist

TP = 2
EXPERTS = "mlp.experts.experts."
_COMMON = {
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "share_embeddings_and_output_weights": False,
    "seq_length": 8192,
    "bf16": True,
}
_SIGMOID_ROUTING = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_BY_COLUMNS = ("linear_proj.weight", "linear_fc2.weight", "out_proj.weight")
_WHOLE = ("norm", "router", "down_proj", "linear_proj.bias", "linear_fc2.bias")


@dataclass
class Family:
    config: dict
    layers: list[dict]  # the shapes of each layer's tensors
    final_norm: str = "decoder.final_layernorm.weight"
    stacked: bool = False  # the layers, along a first axis
    expert_tp: int = 1

    def shapes(self):
        table = self.config["vocab_size"], self.config["hidden_size"]
        outer = {"embedding.word_embeddings.weight": table, "output_layer.weight": table, self.final_norm: table[1:]}
        if self.stacked:
            return outer | {f"decoder.layers.{name}": (len(self.layers), *it) for name, it in self.layers[0].items()}
        numbered = enumerate(self.layers)
        return outer | {f"decoder.layers.{n}.{name}": shape for n, layer in numbered for name, shape in layer.items()}

    def cuts(self, name, shape):
        leading = (self.stacked and name.startswith("decoder.layers.")) + (EXPERTS in name)
        parts = [*shape[:leading], *(1 for _ in shape[leading:])]
        ranks = self.expert_tp if EXPERTS in name else TP
        if name.endswith(_BY_COLUMNS):
            parts[-1] = ranks
        elif not any(word in name for word in _WHOLE):
            parts[leading] = 2 * ranks if "linear_fc1" in name and self.config["gated_linear_unit"] else ranks
        return [[size * index // count for index in range(count + 1)] for size, count in zip(shape, parts, strict=True)]


def _attention(hidden, heads, kv_heads, head_size):
    return {
        "self_attention.linear_qkv.layer_norm_weight": (hidden,),
        "self_attention.linear_qkv.weight": ((heads + 2 * kv_heads) * head_size, hidden),
        "self_attention.linear_proj.weight": (hidden, heads * head_size),
    }


def _experts(hidden, count, ffn, branches, shared):
    routed = {
        "pre_mlp_layernorm.weight": (hidden,),
        "mlp.router.weight": (count, hidden),
        f"{EXPERTS}linear_fc1.weight": (count, branches * ffn, hidden),
        f"{EXPERTS}linear_fc2.weight": (count, hidden, ffn),
    }
    if not shared:
        return routed
    return routed | {
        "mlp.router.expert_bias": (count,),
        "mlp.shared_experts.linear_fc1.weight": (branches * shared, hidden),
        "mlp.shared_experts.linear_fc2.weight": (hidden, shared),
    }


def hybrid(pattern="MEM*EMEMEM*E", hidden=2688, experts=16, ffn=1856, vocab=65536):
    """Nemotron 3 Nano's layers, with fewer experts."""
    inner, states, heads = 4096, 1024, 64
    mamba = {
        "mixer.in_proj.layer_norm_weight": (hidden,),
        "mixer.norm.weight": (inner,),
        "mixer.out_proj.weight": (hidden, inner),
        **{f"mixer.{name}": (heads,) for name in ("A_log", "D", "dt_bias")},
    }
    for piece, rows in {"z": inner, "x": inner, "B": states, "C": states, "dt": heads}.items():
        mamba[f"mixer.in_proj.weight.{piece}"] = rows, hidden
        if piece in ("x", "B", "C"):
            mamba |= {f"mixer.conv1d.weight.{piece}": (rows, 1, 4), f"mixer.conv1d.bias.{piece}": (rows,)}
    blocks = {"M": mamba, "*": _attention(hidden, 32, 2, 128), "E": _experts(hidden, experts, ffn, 1, 2 * ffn)}
    config = _SIGMOID_ROUTING | {
        "hidden_size": hidden,
        "vocab_size": vocab,
        "hybrid_layer_pattern": pattern,
        "mamba_num_heads": heads,
        "num_attention_heads": 32,
        "num_query_groups": 2,
        "kv_channels": 128,
        "position_embedding_type": "none",
        "activation_func": "squared_relu",
        "gated_linear_unit": False,
        "num_moe_experts": experts,
        "moe_ffn_hidden_size": ffn,
        "moe_shared_expert_intermediate_size": 2 * ffn,
        "moe_router_topk": 6,
    }
    return Family(config, [blocks[letter] for letter in pattern], "decoder.final_norm.weight")


def latent(layers=3, hidden=2048, experts=256, ffn=256, vocab=65536):
    """DeepSeek-V3's layer, narrowed."""
    heads, q_rank, kv_rank = 16, 1536, 512
    attention = {
        "input_layernorm.weight": (hidden,),
        "self_attention.linear_q_down_proj.weight": (q_rank, hidden),
        "self_attention.linear_q_up_proj.layer_norm_weight": (q_rank,),
        "self_attention.linear_q_up_proj.weight": (heads * 192, q_rank),
        "self_attention.linear_kv_down_proj.weight": (kv_rank + 64, hidden),
        "self_attention.linear_kv_up_proj.layer_norm_weight": (kv_rank,),
        "self_attention.linear_kv_up_proj.weight": (heads * 256, kv_rank),
        "self_attention.linear_proj.weight": (hidden, heads * 128),
    }
    config = _SIGMOID_ROUTING | {
        "hidden_size": hidden,
        "vocab_size": vocab,
        "num_attention_heads": heads,
        "layernorm_epsilon": 1e-6,
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": q_rank,
        "kv_lora_rank": kv_rank,
        "position_embedding_type": "rope",
        "original_max_position_embeddings": 4096,
        "mscale_all_dim": 1.0,
        "activation_func": "silu",
        "gated_linear_unit": True,
        "num_moe_experts": experts,
        "moe_router_topk": 8,
        "moe_ffn_hidden_size": ffn,
        "moe_shared_expert_intermediate_size": ffn,
        "moe_router_num_groups": 8,
        "moe_router_group_topk": 4,
    }
    return Family(config, [attention | _experts(hidden, experts, ffn, 2, ffn)] * layers)


def gpt_oss(layers=3, hidden=2880, experts=16, ffn=2880, vocab=49152):
    """GPT-OSS's layer, with fewer experts."""
    layer = _attention(hidden, 64, 8, 64) | _experts(hidden, experts, ffn, 2, shared=0)
    layer |= {name.replace("weight", "bias"): shape[:-1] for name, shape in layer.items() if len(shape) > 1}
    config = {
        "hidden_size": hidden,
        "vocab_size": vocab,
        "position_embedding_type": "rope",
        "add_bias_linear": True,
        "num_attention_heads": 64,
        "num_query_groups": 8,
        "kv_channels": 64,
        "softmax_type": "learnable",
        "window_size": [127, 0],
        "window_attn_skip_freq": 2,
        "num_moe_experts": experts,
        "moe_router_topk": 4,
        "activation_func": "quick_gelu",
        "gated_linear_unit": True,
        "moe_ffn_hidden_size": ffn,
        "activation_func_clamp_value": 7.0,
        "glu_linear_offset": 1.0,
    }
    return Family(config, [layer | {"self_attention.core_attention.softmax_offset": (64,)}] * layers, stacked=True)


FAMILIES = {
    "hybrid": hybrid(),
    "latent": latent(),
    "latent-expert-tp2": replace(latent(), expert_tp=2),
    "gpt-oss": gpt_oss(),
    "gpt-oss-2048": gpt_oss(hidden=2048, ffn=2048, experts=32),  # rows of a power of two are the hardest to transpose
    "wide-experts": gpt_oss(layers=2, hidden=5120, ffn=8192, experts=4),  # Llama 4's, which are cut to be transposed
    "one-wide-layer": latent(layers=1, hidden=4096, ffn=1024, vocab=4096),
}


def write_bridge(folder, family):
    pool = (0.02 * torch.randn(1 << 22, generator=torch.Generator().manual_seed(0))).bfloat16()
    tensors = {name: Noise(name, shape, pool) for name, shape in family.shapes().items()}
    cuts = {name: family.cuts(name, tensor.shape) for name, tensor in tensors.items()}
    work = write_torch_dist(folder.with_name("unpacked"), {}, tensors, cuts=cuts)
    (work / "model_weights").rename(folder)
    (work / "model_config.yaml").unlink()
    work.rmdir()
    config = _COMMON | family.config | {"num_layers": len(family.layers)}
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": config}))
