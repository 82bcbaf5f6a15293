"""A TensorRT-LLM config, read by running its table's config backwards."""

from collections.abc import Sequence
from typing import Any

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.facts import with_settings
from trtllm_export.model.flattening import ByLayer, by_layer
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.tables.configs import UnreadableKey, read_config
from trtllm_export.model.tables.schema import Architecture, Target
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.source import Description
from trtllm_export.sources.trtllm.config import NEUTRAL_KEYS, ModelConfig

# Keys that change the mathematics, with the values that a class whose table does not read them may have.
_PLAIN: dict[str, tuple[Any, ...]] = {
    **{key: (value,) for key, value in NEUTRAL_KEYS.items()},
    **dict.fromkeys(
        ["qk_layernorm", "apply_query_key_layer_scaling", "lm_head_bias", "rescale_before_lm_head"], (False,)
    ),
    **dict.fromkeys(["rotary_pct", "q_scaling", "embedding_scale", "num_labels"], (1,)),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"], (0,)),
    **dict.fromkeys(["rotary_scaling", "longrope_short_mscale", "longrope_long_mscale"], ()),
}
# Where the tables write one word, and others mean the same.
_EQUIVALENT = {"chatglm_version": ("chatglm2", "chatglm3", "glm4")}
_POSITIONS = ("learned_absolute", "relative", "rope_gpt_neox", "rope_gptj", "long_rope")
# Upstream's converters drop these families' windows. The list says which layers have one, and repeats.
_WINDOWED_LAYERS = {
    **dict.fromkeys(["mistral", "phi3", "starcoder2"], (True,)),
    "gemma2": (True, False),
    "gemma3": (True, True, True, True, True, False),
}
_UNSCALED_GEMMA3_CONTEXT = 32768  # the 1B model's; the larger ones reach theirs by scaling RoPE


def table_of(fields: Fields, tables: Sequence[Architecture]) -> tuple[Architecture, Target]:
    """The first table that names the config's class."""
    name = fields.get("architecture", str)
    if name in ("LlamaForCausalLM", "MistralForCausalLM") and fields.section("moe").get("num_experts", int, 0):
        name = "MixtralForCausalLM"  # upstream has one class for all three
    targets = [(table, table.trtllm) for table in reversed(tables) if table.trtllm]
    known = {
        it: (table, target) for table, target in targets for it in (target.config["architecture"], *target.other_types)
    }
    if name not in known:
        raise fields.unsupported("architecture", f"There are tables for {listing(sorted(known), 'and', 50)}.")
    return known[name]


def read_spec(fields: Fields, model: ModelConfig, target: Target) -> ModelSpec:
    stated = {key: _EQUIVALENT.get(key, (value,)) for key, value in target.literals.items() if key != "architecture"}
    plain = {key: values for key, values in _PLAIN.items() if key not in target.meanings}
    if model.position_embedding_type == "long_rope":  # its factors have keys of their own, which this one repeats
        plain.pop("rotary_scaling", None)
    fields.require_plain(plain | stated)
    fields.asked.update(target.meanings, ModelConfig.__struct_fields__)
    if model.position_embedding_type not in _POSITIONS:
        raise fields.unsupported("position_embedding_type", f"Supported: {', '.join(_POSITIONS)}.")
    values = {**fields.values, "max_attention_window": model.windows, "moe": _experts(fields, target)}
    values.pop("seq_length", None)  # upstream writes 8192, whatever the context
    try:
        spec = read_config(target, values, fields.what)
    except UnreadableKey as error:
        raise fields.unsupported(error.key, error.cause) from error
    fields.require_plain({"head_size": (spec.head_size,)})
    if isinstance(spec.window, ByLayer):  # a layer without a window is listed with the context's length
        windows = by_layer(None if window == spec.context else window for window in spec.window)
        spec = with_settings(spec, fields.what, window=windows)
    return spec


def _experts(fields: Fields, target: Target) -> dict[str, Any]:
    moe = fields.section("moe")
    if "moe" not in target.meanings:
        moe.require_plain({"num_experts": (0,)})
        return {}
    moe.require_plain({"normalization_mode": (0, 1), "shared_expert_intermediate_size": (0,)})
    counts = {key: moe.get(key, int) for key in ("num_experts", "top_k")}
    return counts | {"normalization_mode": moe.get("normalization_mode", int, 1)}


def ask_what_was_lost(description: Description, fields: Fields, table: Architecture) -> None:
    """For another tool's checkpoint, whose silence need not mean that the model lacks a feature."""
    spec, what = description.specs[""], fields.what
    if table.name in _WINDOWED_LAYERS and not spec.window and "max_attention_window" not in fields.overridden:
        flags = _WINDOWED_LAYERS[table.name]
        windows = by_layer(spec.context if flags[layer % len(flags)] else None for layer in range(spec.layers))
        description.specs[""] = with_settings(spec, what, window=windows)  # for --sliding-window to resize
        description.window_faults.append(
            ExportError(
                f"{what} does not say whether the model has a sliding window",
                f"TensorRT-LLM's converter leaves out the window of a {table.name} model.",
                "Pass the original's sliding_window as --sliding-window, or --set max_attention_window=null for none.",
            )
        )
    is_unscaled = not spec.rope_scaling and "rotary_scaling" not in fields.overridden
    if table.name == "gemma3" and is_unscaled and spec.context > _UNSCALED_GEMMA3_CONTEXT:
        description.faults.append(
            ExportError(
                f"{what} does not say whether the model's RoPE is scaled",
                "TensorRT-LLM's converter leaves out Gemma 3's scaling, which Google's models have from 4B up.",
                "Pass --set rotary_scaling='{type: linear, factor: 8}' for theirs, or --set rotary_scaling=null.",
            )
        )
    if table.name == "qwen3_moe" and not spec.renormalised and "moe" not in fields.overridden:
        description.faults.append(
            ExportError(
                f"{what} does not say whether the weights of the chosen experts sum to 1",
                "TensorRT-LLM's converter writes moe.normalization_mode 0 whatever the model's norm_topk_prob is.",
                "Pass --set moe.normalization_mode=1 if that was true, as in Qwen's models, or else =0.",
            )
        )
    if has_qkv_by_head(spec) and fields.values.get("qkv_by_head") is None:
        description.faults.append(
            ExportError(
                f"{what} does not say in which order Q, K and V are stored",
                "An engine reads this model's head by head, but TensorRT-LLM's converter stores each whole.",
                "Pass --set qkv_by_head=false if that converter wrote it, or =true if its engine gave sound text.",
            )
        )


def has_qkv_by_head(spec: ModelSpec) -> bool:
    """Whether an engine reads q0, k0, v0, q1 and so on."""
    return bool(spec.qk_norm and spec.heads == spec.kv_heads)
