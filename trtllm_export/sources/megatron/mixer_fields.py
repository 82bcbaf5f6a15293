"""Megatron-Core's fields for whatever mixes tokens as Llama does not. Each reader gives settings of the spec."""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

from trtllm_export.base.errors import ExportError
from trtllm_export.model.flattening import Facts, by_layer
from trtllm_export.model.rope_scaling import latent_score_scalar, mscale_ratio
from trtllm_export.model.spec import Count, Positive, Size, YarnScaling
from trtllm_export.model.tables.values import block_configs, chunks, hybrids
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron.expert_fields import Shapes, layer_pattern
from trtllm_export.sources.source import Description, Doubt

# Each is read only with the switch for its kind of mixer.
_OPTIONAL_FIELDS = """
    attention_latent_norm_epsilon beta_fast beta_slow kv_lora_rank mscale mscale_all_dim q_lora_rank qk_head_dim
    original_max_position_embeddings qk_pos_emb_head_dim rope_type rotary_scaling_factor v_head_dim
    hybrid_attention_ratio hybrid_mlp_ratio mamba_head_dim mamba_num_groups mamba_num_heads mamba_state_dim
    mtp_hybrid_override_pattern linear_attention_freq linear_conv_kernel_dim linear_key_head_dim linear_num_key_heads
    linear_num_value_heads linear_value_head_dim heterogeneous_layers_config_path
""".split()  # noqa: SIM905
HYBRID_PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")
_BLOCK_MARKS = {  # a tensor that only this kind of block has
    "M": "mixer.A_log",
    "*": "self_attention.linear_proj.weight",
    "-": "mlp.linear_fc2.weight",
    "E": "mlp.router.weight",
}
_FIXED_EPS = 1e-6  # of the latent norms in transformers, and of the L2 norm in NeMo
_TOLERATED_EPS = 1e-5  # which published models have in its place
_LLAMA4_TEMPERATURE = {"temperature": 0.1, "temperature_period": 8192}


def read_mixers(fields: Fields, settings: Facts, shapes: Shapes, description: Description) -> Facts:
    fields.asked.update(_OPTIONAL_FIELDS)
    found = _attention(fields, settings, shapes) | _llama4(fields, settings, description)
    if fields.get("multi_latent_attention", bool, False):
        found |= _latent_attention(fields, settings, description)
    found |= _delta_rule(fields, settings, description)
    return found | _hybrid(fields, settings, shapes) | _heterogeneous(fields, settings)


def _parsed(fields: Fields, name: str, read: Callable[[], Facts]) -> Facts:
    try:
        return read()
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise fields.unsupported(name, f"{str(error).rstrip('.')}.") from error


def _last_size(shapes: Shapes, suffix: str) -> int | None:
    return next((shape[-1] for name, shape in shapes.items() if name.endswith(suffix) and shape), None)


def _attention(fields: Fields, settings: Facts, shapes: Shapes) -> Facts:
    # No field tells OLMoE's norms. An adapter has none to measure, but names the same layers.
    norm_size = _last_size(shapes, "self_attention.q_layernorm.weight")
    is_olmoe = "olmoe" in str(fields.get("transformer_layer_spec", Any, "")).lower()
    spans_heads = (
        norm_size == settings["heads"] * settings["head_size"] > settings["head_size"] if norm_size else is_olmoe
    )
    return {
        "qk_norm_spans_heads": settings["qk_norm"] and spans_heads,
        "sinks": fields.choice("softmax_type", {"vanilla": False, "learnable": True}, "vanilla"),
        "output_gate": fields.get("attention_output_gate", bool, False),
    }


def _llama4(fields: Fields, settings: Facts, description: Description) -> Facts:
    """NeMo's Llama 4 differs from Meta's on long sequences. An import is Meta's model, so that is the default."""
    interval, skipped = (
        fields.get("nope_layer_interval", Size, None),
        layer_pattern(fields, "no_rope_freq", settings["layers"]),
    )
    has_l2_norm, chunk = fields.get("qk_l2_norm", bool, False), fields.get("attention_chunk_size", Count, 0) or None
    is_metas = fields.choice("long_attention", {"meta": True, "nemo": False}, "meta")
    if not (interval or skipped or has_l2_norm or chunk) or settings["positions"] != "rope":
        return {}
    if isinstance(skipped, list):
        found = {"rope": by_layer(None if flag else "rope" for flag in skipped)}
    else:
        found = chunks.read_rope_period(skipped or interval or settings["layers"] + 1, settings)
    layers = settings | found
    eps = settings["norm_eps"] if _FIXED_EPS <= settings["norm_eps"] <= _TOLERATED_EPS else _FIXED_EPS
    if has_l2_norm and eps != _FIXED_EPS:
        description.notes.append(
            f"The L2 norm of Q and K gets an epsilon of {eps:g}, as in Meta's model. NeMo's is 1e-06."
        )
    # Only NeMo's own spec spares the layers without RoPE.
    found["qk_l2_eps"] = chunks.by_use_of_rope(layers, eps, None if interval else eps) if has_l2_norm else None
    if not (interval and is_metas):
        return found | {"chunk": chunk}
    if fields.values.get("long_attention") is None:
        _doubt_long_attention(fields, min(chunk or 8191, 8191), description)
    temperature = {name: chunks.by_use_of_rope(layers, None, value) for name, value in _LLAMA4_TEMPERATURE.items()}
    return found | temperature | {"chunk": chunks.by_use_of_rope(layers, chunk, None)}


def _doubt_long_attention(fields: Fields, agreed: int, description: Description) -> None:
    difference = (
        f"Beyond {agreed:,} tokens, Meta's Llama 4 lets the layers without RoPE see everything, with a temperature, "
        "and NeMo's gives every layer one chunk."
    )
    description.notes.append(f"{difference} The export follows Meta's; --set long_attention=nemo follows NeMo's.")
    refusal = ExportError(
        f"{fields.what} does not say how it attends to long sequences",
        f"{difference} This one was trained on longer sequences.",
        "Pass --set long_attention=nemo for the way that NeMo trained it, or --set long_attention=meta.",
    )
    description.doubts.append(Doubt(agreed + 1, refusal))


def _latent_attention(fields: Fields, settings: Facts, description: Description) -> Facts:
    """It pairs neighbouring channels by itself, and has its own fields for RoPE."""
    fields.require_plain({"rotary_interleaved": (False,), "rotary_percent": (1,), "softmax_scale": ()})
    fields.require_plain({"window_size": (), "add_qkv_bias": (False,), "add_bias_linear": (False,)})
    if not settings["qk_norm"]:
        raise fields.unsupported("qk_layernorm", "transformers always normalises the latent vectors.")
    nope, rotated = fields.get("qk_head_dim", Size, 128), fields.get("qk_pos_emb_head_dim", Size, 64)
    eps = fields.get("attention_latent_norm_epsilon", Positive, settings["norm_eps"])
    if eps == _TOLERATED_EPS:
        description.notes.append(f"transformers gives the latent norms an epsilon of 1e-06 instead of {eps:g}.")
    factor, mscale = fields.get("rotary_scaling_factor", Positive, 40.0), fields.get("mscale", float, 1.0)
    all_dim, is_old = fields.get("mscale_all_dim", float, 0.0), "original_max_position_embeddings" not in fields.values
    original = fields.get("max_position_embeddings" if is_old else "original_max_position_embeddings", Size, 4096)
    betas = fields.get("beta_fast", Positive, 32.0), fields.get("beta_slow", Positive, 1.0)
    is_yarn = fields.choice("rope_type", {"yarn": True, "rope": False}, "yarn") and factor != 1
    found = {
        "mixer": "latent_attention",
        "q_rank": fields.get("q_lora_rank", Size, None),
        "kv_rank": fields.get("kv_lora_rank", Size, 512),
        "nope_size": nope,
        "rotated_size": rotated,
        "value_size": fields.get("v_head_dim", Size, 128),
        "latent_eps": eps,
        "positions": "rope" if settings["positions"] == "none" else settings["positions"],  # it always rotates
        "rope_interleaved": True,
        "rope_scaling": YarnScaling(factor, original, mscale_ratio(factor, mscale, all_dim), *betas)
        if is_yarn
        else None,
        "score_scalar": latent_score_scalar(nope + rotated, factor, mscale if is_old else all_dim),
    }
    if fields.values.get("max_position_embeddings") == original and (length := fields.get("seq_length", Size, None)):
        description.context_field = "seq_length"  # the other is an old name for YaRN's original length
        found["context"] = max(length, original)
    return found


def _delta_rule(fields: Fields, settings: Facts, description: Description) -> Facts:
    variants = {"gdn": True, "gated_delta_net": True, "none": False}
    if not fields.choice("experimental_attention_variant", variants, "none"):
        return {}
    if settings.get("experts") and not re.search("qwen3.?(next|5|6)", description.hints):
        description.notes.append(
            "Nothing says whether this is a Qwen3-Next or a Qwen3.5, which compute the same, so it is taken for the "
            "first. For Qwen3.5's class and tensor names, pass --set hf_model_id=Qwen3.5."
        )
    pattern = layer_pattern(fields, "linear_attention_freq", settings["layers"]) or [True]
    if isinstance(pattern, int):
        mixers = hybrids.read_attention_period(pattern, settings)
    else:
        mixers = {"mixer": by_layer("delta_rule" if is_linear else "attention" for is_linear in pattern)}
    return mixers | {
        "delta_key_heads": fields.get("linear_num_key_heads", Size, 16),
        "delta_value_heads": fields.get("linear_num_value_heads", Size, 32),
        "delta_key_size": fields.get("linear_key_head_dim", Size, 128),
        "delta_value_size": fields.get("linear_value_head_dim", Size, 128),
        "delta_kernel": fields.get("linear_conv_kernel_dim", Size, 4),
    }


def stated_pattern(fields: Fields) -> tuple[str, str, list[str]]:
    """The field that holds a hybrid's pattern, the model's blocks, and those of each prediction module.

    In the pattern, | parts pipeline stages, and / comes before each prediction module.
    """
    stated = {name: pattern for name in HYBRID_PATTERNS if (pattern := fields.get(name, str, None))}
    name = min(stated, key=lambda name: name not in fields.overridden, default=HYBRID_PATTERNS[-1])
    main, *predictors = stated.get(name, "").replace("|", "").split("/")
    return name, main, predictors


def _stored_pattern(shapes: Shapes, layers: int) -> str:
    """For a run that gave only hybrid_attention_ratio and hybrid_mlp_ratio. Empty unless each layer is one block."""
    blocks = [
        [letter for letter, mark in _BLOCK_MARKS.items() if f"decoder.layers.{layer}.{mark}" in shapes]
        for layer in range(layers)
    ]
    return "".join(letters[0] for letters in blocks) if all(len(letters) == 1 for letters in blocks) else ""


def _hybrid(fields: Fields, settings: Facts, shapes: Shapes) -> Facts:
    name, main, predictors = stated_pattern(fields)
    is_hybrid = fields.get("is_hybrid_model", bool, False)
    if not (main or predictors or is_hybrid or any(".mixer." in name for name in shapes)):
        return {}
    if not (main := main or _stored_pattern(shapes, settings["layers"])):
        raise fields.refusal(name, "It says which layers of a Mamba hybrid have which block.")
    found = _parsed(fields, name, lambda: hybrids.read_pattern(main))
    if found["layers"] != settings["layers"]:
        raise fields.refusal(name, f"It has {found['layers']} layers, but num_layers is {settings['layers']}.")
    if "*" not in main:
        raise fields.unsupported(name, "It is a pure Mamba, and Nemotron-H's class cannot generate without attention.")
    predictor = predictors[0] if predictors else fields.get("mtp_hybrid_override_pattern", str, "")
    head_size = fields.get("mamba_head_dim", Size, 64)
    return {
        **found,
        **hybrids.read_predictor_pattern(predictor, found),
        "mamba_heads": fields.get("mamba_num_heads", Size, 2 * settings["hidden"] // head_size),
        "mamba_head_size": head_size,
        "mamba_state": fields.get("mamba_state_dim", Size, 128),
        "mamba_groups": fields.get("mamba_num_groups", Size, 8),
        "mamba_kernel": _last_size(shapes, "mixer.conv1d.weight.x") or 4,
    }


def _heterogeneous(fields: Fields, settings: Facts) -> Facts:
    name = "heterogeneous_layers_config_encoded_json"
    text = fields.get(name, str, None)
    if fields.get("heterogeneous_block_specs", bool, False) and not text:
        raise fields.refusal(name, "It has the sizes of a Llama-Nemotron's layers.")
    if not text:
        return {}

    def read() -> Facts:
        document = msgspec.convert(json.loads(text), dict[str, Any])
        return block_configs.read_block_configs(document.get("block_configs"), settings)

    return _parsed(fields, name, read)
