"""Megatron's switches for mathematics that no table has, and when each one is read at all."""

from typing import Any

from trtllm_export.model.spec import Count
from trtllm_export.sources.fields import Fields

_OFF = (False,)  # which equals 0 too
ALWAYS: dict[str, tuple[Any, ...]] = {
    "apply_residual_connection_post_layernorm": _OFF,
    "attention_chunk_size": _OFF,
    "attention_output_gate": _OFF,
    "drop_layers": ([],),
    "experimental_attention_variant": _OFF,
    "heterogeneous_block_specs": _OFF,
    "is_hybrid_model": _OFF,
    "multi_latent_attention": _OFF,
    "qk_l2_norm": _OFF,
    "softmax_type": ("vanilla",),
    "use_mup": _OFF,
}
_WITH_GATE: dict[str, tuple[Any, ...]] = {"activation_func_clamp_value": _OFF, "glu_linear_offset": _OFF}
_WITH_EXPERTS: dict[str, tuple[Any, ...]] = {
    "moe_apply_probs_on_input": _OFF,
    "moe_latent_size": _OFF,
    "moe_router_enable_expert_bias": _OFF,
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_limited_devices": _OFF,
    "moe_router_topk_scaling_factor": (1,),
    "moe_shared_expert_intermediate_size": _OFF,
}
_BEFORE_MCORE: dict[str, tuple[Any, ...]] = {
    "headscale": _OFF,
    "normalize_attention_scores": (True,),
    "transformer_block_type": ("pre_ln",),
}


def require_plain_fields(fields: Fields, layers: int, *, gated: bool, has_experts: bool, is_mcore: bool) -> None:
    """A switch that this model's code never reads is no reason to refuse it."""
    groups = fields.get("moe_router_num_groups", Count, 0)
    conditional = [
        (ALWAYS | {"no_rope_freq": (0, [0] * layers)}, True),
        (_WITH_GATE, gated),
        (_WITH_EXPERTS | {"moe_router_group_topk": (0, groups)}, has_experts),  # to keep every group is to have none
        (_BEFORE_MCORE, not is_mcore),
    ]
    for plain, applies in conditional:
        fields.asked.update(plain)
        if applies:
            fields.require_plain(plain)
    # The other kinds of balancing only add a loss.
    if "sinkhorn" in fields.get("moe_router_load_balancing_type", str | list[str], "") and has_experts:
        raise fields.unsupported("moe_router_load_balancing_type", "Sinkhorn weights the experts as no target does.")
