"""The config fields that NeMo 1, NeMo 2 and Megatron-Bridge share."""

from typing import Any

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.flattening import Facts, by_layer
from trtllm_export.model.rope_scaling import mscale_ratio, yarn_attention_factor
from trtllm_export.model.spec import Count, LinearScaling, Llama3Scaling, Positive, RopeScaling, Size, YarnScaling
from trtllm_export.model.tables.config_values import score_scalar_for
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron import expert_fields
from trtllm_export.sources.megatron.expert_fields import Shapes, layer_pattern
from trtllm_export.sources.megatron.plain_fields import require_plain_fields
from trtllm_export.sources.source import Description

WINDOW_ORDERS = ("google", "nemo")  # Gemma 2's windows are on the even layers, or on the odd ones
_NORMS = {"layernorm": "layer", "layernorm1p": "layer", "low_precision_layernorm": "layer", "rmsnorm": "rms"}
# For text alone, the three axes of mrope have the same position.
_POSITIONS = {
    "learned_absolute": "learned",
    "rope": "rope",
    "yarn": "rope",
    "mrope": "rope",
    "relative": "relative",
    "none": "none",
}
_GPT_OSS_YARN = {
    "yarn_rotary_scaling_factor": "32",
    "yarn_original_max_position_embeddings": "4096",
    "yarn_beta_fast": "32",
    "yarn_beta_slow": "1",
    "yarn_correction_range_round_to_int": "false",
}


def read_layers(fields: Fields, description: Description, gated: bool, shapes: Shapes, is_mcore: bool = True) -> Facts:
    """Settings of the spec. What is not mathematics goes into `description`."""
    layers, hidden, heads = (fields.get(name, Size) for name in ("num_layers", "hidden_size", "num_attention_heads"))
    limits.check_limit(fields.what, layers, limits.LAYERS, "layers")
    has_experts = fields.get("num_moe_experts", Count, 0) > 1  # NeMo 1 writes 1 for a dense model
    require_plain_fields(fields, has_experts=has_experts, is_mcore=is_mcore)
    softmax_scale = fields.get("softmax_scale", Positive, None)
    settings = {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": fields.get("num_query_groups", Size, heads),
        "head_size": fields.get("kv_channels", Size, hidden // heads),
        "ffn": fields.get("ffn_hidden_size", Size, 4 * hidden),
        "gated": gated,
        "tied": fields.get("share_embeddings_and_output_weights", bool, True),
        "norm": fields.choice("normalization", _NORMS, "layernorm"),
        "norm_eps": fields.get("layernorm_epsilon", Positive, 1e-5),
        "qk_norm": fields.get("qk_layernorm", bool, False),
        "positions": fields.choice("position_embedding_type", _POSITIONS, "learned_absolute"),
        "rope_interleaved": fields.get("rotary_interleaved", bool, False),
        "score_scalar": softmax_scale and score_scalar_for(softmax_scale),
    }
    description.zero_centered = fields.get("layernorm_zero_centered_gamma", bool, False) or (
        fields.get("normalization", str, "").lower() == "layernorm1p"
    )
    clamp, offset = (
        fields.get("activation_func_clamp_value", Positive, None),
        fields.get("glu_linear_offset", float, 0.0),
    )
    settings |= {"clamp": clamp, "up_offset": offset} if gated else {}
    fields.asked.update(expert_fields.FIELDS)
    return settings | (expert_fields.read_experts(fields, settings, shapes, description) if has_experts else {})


def vocab_multiple(fields: Fields) -> int:
    return int(
        fields.get("make_vocab_size_divisible_by", Size, 128) * fields.get("tensor_model_parallel_size", Size, 1)
    )


def context_length(fields: Fields, description: Description, *fallbacks: str) -> int:
    stated = {name: fields.get(name, Size, None) for name in ("max_position_embeddings", *fallbacks)}
    description.context_field = next((name for name, length in stated.items() if length), None)
    return int(stated[description.context_field]) if description.context_field else 1024


def window(fields: Fields, description: Description, layers: int) -> Any:
    """The window of every layer, or of each."""
    size = _window_size(fields, description)
    return by_layer(size if is_windowed else None for is_windowed in windowed_layers(fields, layers) or [True])


def windowed_layers(fields: Fields, layers: int) -> list[int]:
    """Zero for each layer that skips the window. Empty if the config names none."""
    pattern = layer_pattern(fields, "window_attn_skip_freq", layers) or []
    return [(layer + 1) % pattern for layer in range(layers)] if isinstance(pattern, int) else pattern


def _window_size(fields: Fields, description: Description) -> int | None:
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
        description.window_notes.append(
            f"window_size {earlier} is exported as a window of {even} tokens, as NeMo's importers mean it. "
            f"NeMo itself attends to {even + 1}: pass --sliding-window {even + 1} to do the same."
        )
    return int(even)


def rope_scaling(fields: Fields, llama3_factor: float | None, description: Description) -> RopeScaling | None:
    linear = fields.get("seq_len_interpolation_factor", Positive, 1.0)
    bands = (
        fields.get("low_freq_factor", Positive, 1.0),
        fields.get("high_freq_factor", Positive, 4.0),
        fields.get("old_context_len", Size, 8192),
    )
    if yarn := _yarn(fields):
        return yarn
    if llama3_factor is None or llama3_factor == 1:
        return None if linear == 1 else LinearScaling(linear)
    if linear != 1:
        description.faults.append(
            ExportError(
                f"{fields.what} scales RoPE twice",
                f"seq_len_interpolation_factor is {linear} on top of Llama 3 scaling, a fault of NeMo 2.0's and 2.1's "
                "converter. To recover the original model, pass --set seq_len_interpolation_factor=null.",
            )
        )
    return Llama3Scaling(llama3_factor, *bands)


def _yarn(fields: Fields) -> YarnScaling | None:
    is_latent = fields.get("multi_latent_attention", bool, False)  # which has YaRN fields of its own
    if is_latent or fields.get("position_embedding_type", str, "").lower() != "yarn":
        fields.asked.update(name for name in fields.values if str(name).startswith("yarn_"))
        return None
    fields.require_plain({"seq_len_interpolation_factor": (1,)})
    if missing := [name for name in _GPT_OSS_YARN if fields.values.get(name) is None]:
        flags = " ".join(f"--set {name}={_GPT_OSS_YARN[name]}" for name in missing)
        raise ExportError(
            f"{fields.what} lacks {listing(missing, 'and')}",
            "position_embedding_type is yarn, whose values Megatron-Bridge 0.3 does not save.",
            f"Pass those that the model was trained with. The published GPT-OSS has {flags}.",
        )
    factor = fields.get("yarn_rotary_scaling_factor", Positive)
    mscale, all_dim = (fields.get(name, float, None) for name in ("yarn_mscale", "yarn_mscale_all_dim"))
    return YarnScaling(
        factor,
        fields.get("yarn_original_max_position_embeddings", Size),
        yarn_attention_factor(factor) if None in (mscale, all_dim) else mscale_ratio(factor, mscale, all_dim),
        fields.get("yarn_beta_fast", Positive),
        fields.get("yarn_beta_slow", Positive),
        fields.get("yarn_correction_range_round_to_int", bool),
    )


def gemma2(fields: Fields, own: Fields, settings: Facts, description: Description) -> Facts:
    """`own` is the section that holds Gemma 2's own fields."""
    fields.require_plain({"window_attn_skip_freq": (0,)})
    first_windowed = fields.choice("window_order", {name: at for at, name in enumerate(WINDOW_ORDERS)}, "google")
    if fields.values.get("window_order") is None:
        description.assumes_window_order = True
        description.notes.append(
            "Gemma 2's window is on layers 0, 2, 4 and so on, as in Google's model. NeMo puts it on the odd layers "
            "(--set window_order=nemo), and fixes the epsilon of the output norms at 1e-5."
        )
    windows = (settings["window"] if layer % 2 == first_windowed else None for layer in range(settings["layers"]))
    return {
        "post_norms": True,
        "scaled_embedding": True,
        "window": by_layer(windows),
        "score_scalar": own.get("query_pre_attn_scalar", Positive),
        "score_cap": own.get("attn_logit_softcapping", float, None) or None,
        "logit_cap": own.get("final_logit_softcapping", float, None) or None,
    }
