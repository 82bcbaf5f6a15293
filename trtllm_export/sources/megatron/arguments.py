"""Megatron-LM's `args`, the command line of a training run, in the names of Megatron-Core's config."""

from collections.abc import Mapping
from typing import Any

from trtllm_export.sources.fields import Fields

_RENAMED = {
    "num_experts": "num_moe_experts",
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
}
_ACTIVATIONS = {"squared_relu": ("squared_relu", False), "quick_geglu": ("quick_gelu", True), "swiglu": ("silu", True)}
_YARN_FLAGS = {
    "rotary_scaling_factor": "yarn_rotary_scaling_factor",
    "mscale": "yarn_mscale",
    "mscale_all_dim": "yarn_mscale_all_dim",
}
# The config fields that each flag decides, where they have other names.
_DECIDES = {flag: [name] for flag, name in (_RENAMED | _YARN_FLAGS).items()} | {
    "untie_embeddings_and_output_weights": ["share_embeddings_and_output_weights"],
    "group_query_attention": ["num_query_groups"],
    "bias_gelu_fusion": ["bias_activation_fusion"],
    **{flag: ["activation_func", "gated_linear_unit"] for flag in _ACTIVATIONS},
}
# Megatron's own values, for what has no flag or was left unset.
_LATENT_DEFAULTS = {"original_max_position_embeddings": 4096}
_YARN_DEFAULTS = {
    "yarn_original_max_position_embeddings": 4096,
    "yarn_beta_fast": 32,
    "yarn_beta_slow": 1,
    "yarn_correction_range_round_to_int": True,
}


def in_core_names(args: Fields, built: Mapping[str, Any]) -> Fields:
    """`built` is the config that the run made of its `args`, if it saved that too. It wins, but not over --set."""
    args.asked.update(_DECIDES)
    outdated = {name for flag in args.overridden for name in _DECIDES.get(flag, ())}
    values = {
        **args.values,
        **_derived(args),
        **{name: value for name, value in built.items() if name not in outdated},
        # A saved config holds the padded size, and `args` one that most tokenizers ignore.
        "vocab_size": args.values["padded_vocab_size"] if "padded_vocab_size" in args.overridden else None,
        **{name: args.values[name] for name in args.overridden},
    }
    return args.respelled(values)


def _derived(args: Fields) -> dict[str, Any]:
    values = {
        name: args.values[flag]
        for flag, name in _RENAMED.items()
        if flag in args.overridden or (flag in args.values and name not in args.values)
    }
    chosen = [flag for flag in _ACTIVATIONS if args.get(flag, bool, False)]
    chosen.sort(key=lambda flag: flag not in args.overridden)
    values["activation_func"], values["gated_linear_unit"] = _ACTIVATIONS[chosen[0]] if chosen else ("gelu", False)
    values["bias_activation_fusion"] = args.get("bias_gelu_fusion", bool, False)
    values["share_embeddings_and_output_weights"] = not args.get("untie_embeddings_and_output_weights", bool, False)
    if not args.get("group_query_attention", bool, False):
        values["num_query_groups"] = None
    if args.values.get("heterogeneous_layers_config_path"):
        values["heterogeneous_block_specs"] = True
    if args.get("multi_latent_attention", bool, False):
        values |= _unset(args, _LATENT_DEFAULTS)
    elif "yarn_beta_fast" in args.values:  # before these flags, each script had values of its own
        values |= _unset(args, _YARN_DEFAULTS) | {name: args.values.get(flag) for flag, name in _YARN_FLAGS.items()}
    return values


def _unset(args: Fields, defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if args.values.get(name) is None}
