"""Megatron's switches for mathematics that no table has, and when each one is read at all."""

from typing import Any

from trtllm_export.sources.fields import Fields

_OFF = (False,)  # which equals 0 too
ALWAYS: dict[str, tuple[Any, ...]] = {
    "apply_residual_connection_post_layernorm": _OFF,
    "drop_layers": ([],),
    "use_mup": _OFF,
}
# Only NeMo 2 and its successors can switch these on, and `mixer_fields` reads them there.
IN_NEMO_1: dict[str, tuple[Any, ...]] = {
    "attention_chunk_size": _OFF,
    "attention_output_gate": _OFF,
    "experimental_attention_variant": _OFF,
    "heterogeneous_block_specs": _OFF,
    "is_hybrid_model": _OFF,
    "multi_latent_attention": _OFF,
    "no_rope_freq": _OFF,
    "qk_l2_norm": _OFF,
    "softmax_type": ("vanilla",),
}
_WITH_EXPERTS: dict[str, tuple[Any, ...]] = {"moe_router_topk_limited_devices": _OFF}
_BEFORE_MCORE: dict[str, tuple[Any, ...]] = {
    "headscale": _OFF,
    "normalize_attention_scores": (True,),
    "transformer_block_type": ("pre_ln",),
}


def require_plain_fields(fields: Fields, *, has_experts: bool, is_mcore: bool) -> None:
    """A switch that this model's code never reads is no reason to refuse it."""
    conditional = [(ALWAYS, True), (_WITH_EXPERTS, has_experts), (_BEFORE_MCORE, not is_mcore)]
    for plain, applies in conditional:
        fields.asked.update(plain)
        if applies:
            fields.require_plain(plain)
    # The other kinds of balancing only add a loss.
    if "sinkhorn" in fields.get("moe_router_load_balancing_type", str | list[str], "") and has_experts:
        raise fields.unsupported("moe_router_load_balancing_type", "Sinkhorn weights the experts as no target does.")
