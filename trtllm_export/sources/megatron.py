"""The config fields that NeMo 1, NeMo 2 and Megatron-Bridge share."""

from typing import Any

from trtllm_export import limits
from trtllm_export.errors import ExportError
from trtllm_export.sources.fields import Description, Fields
from trtllm_export.spec import Count, Positive, Size

_PLAIN: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        (
            "apply_residual_connection_post_layernorm",
            "attention_output_gate",
            "headscale",
            "heterogeneous_block_specs",
            "is_hybrid_model",
            "mtp_enabled",
            "multi_latent_attention",
            "new_decoder_architecture",
            "parallel_attention",
            "qk_l2_norm",
            "restore_modelopt_state",
            "use_mup",
        ),
        (False,),
    ),
    **dict.fromkeys(
        (
            "activation_func_clamp_value",
            "attention_chunk_size",
            "experimental_attention_variant",
            "glu_linear_offset",
            "linear_attention_freq",
            "mrope_section",
            "mtp_num_layers",
            "no_rope_freq",
            "window_attn_skip_freq",
        ),
        (0,),
    ),
    "drop_layers": ([],),
    "normalize_attention_scores": (True,),
    "rotary_scaling_factor": (1,),
    "softmax_type": ("vanilla",),
    "transformer_block_type": ("pre_ln",),
}
_PLAIN_EXPERTS: dict[str, tuple[Any, ...]] = {
    "moe_apply_probs_on_input": (False,),
    "moe_latent_size": (0,),
    "moe_router_enable_expert_bias": (False,),
    "moe_router_group_topk": (0,),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
    "moe_router_num_groups": (0,),
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_limited_devices": (0,),
    "moe_router_topk_scaling_factor": (1,),
    "moe_shared_expert_intermediate_size": (0,),
}
_NORMS = {"layernorm": "layer", "layernorm1p": "layer", "low_precision_layernorm": "layer", "rmsnorm": "rms"}
_POSITIONS = {"learned_absolute": "learned", "rope": "rope", "relative": "relative"}


def shared_fields(fields: Fields, description: Description) -> dict[str, Any]:
    """Fields of the spec. What is not mathematics goes into `description`."""
    fields.require_plain(_PLAIN)
    layers, hidden, heads = (fields.get(name, Size) for name in ("num_layers", "hidden_size", "num_attention_heads"))
    ffn = fields.get("ffn_hidden_size", Size, 4 * hidden)
    experts = fields.get("num_moe_experts", Count, 0)
    plain_experts = _PLAIN_EXPERTS | {"moe_layer_freq": (1, "1", [1] * min(layers, limits.LAYERS))}
    fields.asked.update(plain_experts)
    if experts > 1:
        fields.require_plain(plain_experts)
    expert_ffn = fields.get("moe_ffn_hidden_size", Size, ffn)
    softmax_scale = fields.get("softmax_scale", Positive, None)
    spec = {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": fields.get("num_query_groups", Size, heads),
        "head_size": fields.get("kv_channels", Size, hidden // heads),
        "ffn": expert_ffn if experts > 1 else ffn,
        "tied": fields.get("share_embeddings_and_output_weights", bool, True),
        "norm": fields.choice("normalization", _NORMS, "layernorm"),
        "norm_eps": fields.get("layernorm_epsilon", Positive, 1e-5),
        "qk_norm": fields.get("qk_layernorm", bool, False),
        "positions": fields.choice("position_embedding_type", _POSITIONS, "learned_absolute"),
        "rope_interleaved": fields.get("rotary_interleaved", bool, False),
        "score_scalar": softmax_scale and round(1 / softmax_scale / softmax_scale, 6),
        "experts": experts if experts > 1 else 0,  # NeMo 1 writes 1 for a dense model
        "top_k": fields.get("moe_router_topk", Size, 2),
        "renormalised": not fields.get("moe_router_pre_softmax", bool, False),
    }
    description.zero_centered = fields.get("layernorm_zero_centered_gamma", bool, False) or (
        fields.get("normalization", str, "").lower() == "layernorm1p"
    )
    if spec["experts"] and not spec["renormalised"]:
        description.notes.append(
            "moe_router_pre_softmax is true, which NeMo 2.0 to 2.3 wrongly wrote when importing Mixtral. If the model "
            "was imported and not trained since, pass --set moe_router_pre_softmax=false."
        )
    return spec


def vocab_multiple(fields: Fields) -> int:
    return int(
        fields.get("make_vocab_size_divisible_by", Size, 128) * fields.get("tensor_model_parallel_size", Size, 1)
    )


def context_length(fields: Fields, description: Description, *fallbacks: str) -> int:
    stated = [fields.get(name, Size, None) for name in ("max_position_embeddings", *fallbacks)]
    description.states_context = any(stated)
    return int(next(filter(None, stated), 1024))


def window(fields: Fields, description: Description) -> int | None:
    """Megatron's [w, 0] spans w + 1 tokens, yet importers stored the original W there, and later ones W - 1."""
    size = fields.get("window_size", int | tuple[int | None, int], -1)
    exact = fields.get("exact_sliding_window", Size, None)  # in archives that we wrote
    earlier, later = (size, 0) if isinstance(size, int) else size
    if earlier is None or earlier < 0:
        return None
    if later or not earlier + (exact or 0):
        raise fields.unsupported("window_size", "Only a causal window, [w, 0], can be exported.")
    if exact == earlier + 1:
        return int(exact)
    even = earlier + earlier % 2
    if even == earlier:
        description.notes.append(
            f"window_size {earlier} is exported as a window of {even} tokens, as NeMo's importers mean it. "
            f"NeMo itself attends to {even + 1}: pass --sliding-window {even + 1} to do the same."
        )
    return int(even)


def rope_scaling(fields: Fields, llama3_factor: float | None, description: Description) -> dict[str, Any] | None:
    linear = fields.get("seq_len_interpolation_factor", Positive, 1.0)
    if llama3_factor is None:
        return None if linear == 1 else {"kind": "linear", "factor": linear}
    if linear != 1:
        description.faults.append(
            ExportError(
                f"{fields.what} scales RoPE twice",
                f"seq_len_interpolation_factor is {linear} on top of Llama 3 scaling, a fault of NeMo 2.0's and 2.1's "
                "converter. To recover the original model, pass --set seq_len_interpolation_factor=null.",
            )
        )
    return {
        "kind": "llama3",
        "factor": llama3_factor,
        "low_freq_factor": fields.get("low_freq_factor", Positive, 1.0),
        "high_freq_factor": fields.get("high_freq_factor", Positive, 4.0),
        "original_context": fields.get("old_context_len", Size, 8192),
    }


def gemma2_fields(fields: Fields, description: Description) -> dict[str, Any]:
    description.notes.append(
        "Gemma 2's window is on layers 0, 2, 4 and so on, as in Google's model. NeMo puts it on the odd layers, and "
        "fixes the epsilon of the output norms at 1e-5."
    )
    return {
        "post_norms": True,
        "scaled_embedding": True,
        "global_every": 2,
        "score_scalar": fields.get("query_pre_attn_scalar", Positive),
        "score_cap": fields.get("attn_logit_softcapping", float, None) or None,
        "logit_cap": fields.get("final_logit_softcapping", float, None) or None,
    }
