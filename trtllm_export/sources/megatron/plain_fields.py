"""Megatron's switches for mathematics that no table has, and when each one is read at all."""

import re
from typing import Any

from trtllm_export.sources.fields import Fields
from trtllm_export.storage.documents import as_list

_OFF = (False,)  # which equals 0 too
ALWAYS: dict[str, tuple[Any, ...]] = {
    "apply_residual_connection_post_layernorm": _OFF,
    "drop_layers": ([],),
    "enable_mhc_connections": _OFF,
    "use_mup": _OFF,
    "wide_residual": (),
    "activation_func_tanh_clamp_scale": (),
    "activation_func_tanh_clamp_scale_linear": (),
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
_WITH_EXPERTS: dict[str, tuple[Any, ...]] = {
    "moe_num_hash_layers": _OFF,
    "moe_router_topk_limited_devices": _OFF,
    "moe_shortcut_connection": _OFF,
    "moe_use_norm_before_up_proj": _OFF,
}
_ONLY_IN_GEMMA_2: dict[str, tuple[Any, ...]] = {"attn_logit_softcapping": _OFF}
# The other kinds of balancing only add a loss.
_BALANCING = {
    "sinkhorn": "Sinkhorn weights the experts as no target does.",
    "quantile_balancing": "It chooses the experts with a bias that no target has.",
}
_LAYER_SPECS = (
    *("transformer_layer_spec", "mamba_stack_spec", "hybrid_stack_spec"),
    *("mtp_layer_spec", "mtp_layer_spec_transform", "spec"),
)
_NVIDIAS_SPEC = re.compile(r"local$|megatron\.|nemo\.collections\.")
_BEFORE_MCORE: dict[str, tuple[Any, ...]] = {
    "headscale": _OFF,
    "normalize_attention_scores": (True,),
    "transformer_block_type": ("pre_ln",),
}


def require_plain_fields(fields: Fields, *, has_experts: bool, is_mcore: bool) -> None:
    """A switch that this model's code never reads is no reason to refuse it."""
    is_gemma2 = "query_pre_attn_scalar" in fields.values
    conditional = [
        (ALWAYS, True),
        (_WITH_EXPERTS, has_experts),
        (_BEFORE_MCORE, not is_mcore),
        (_ONLY_IN_GEMMA_2, not is_gemma2),
    ]
    for plain, applies in conditional:
        fields.asked.update(plain)
        if applies:
            fields.require_plain(plain)
    balancing = fields.get("moe_router_load_balancing_type", str | list[str], "")
    for kind, cause in _BALANCING.items():
        if kind in balancing and has_experts:
            raise fields.unsupported("moe_router_load_balancing_type", cause)


def layer_spec_names(fields: Fields) -> dict[str, str]:
    """The code that builds the layers, by the field that names it."""
    specs = {name: spec for name in _LAYER_SPECS if (spec := fields.get(name, Any, None))}
    return {
        name: str(spec.get("_target_") or "") if isinstance(spec, dict) else ".".join(map(str, as_list(spec)))
        for name, spec in specs.items()
    }


def notes_on_layer_specs(fields: Fields) -> list[str]:
    """A user's own spec is code, which may build any layer. Most only choose kernels, so it is no reason to refuse."""
    return [
        f"{name} is {code:.100}, whose code is not known. It is taken to build Megatron's usual layers."
        for name, code in layer_spec_names(fields).items()
        if code and not _NVIDIAS_SPEC.match(code)
    ]
