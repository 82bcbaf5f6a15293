"""The model configs of NeMo 2 and Megatron-Bridge, which both have Megatron-Core's fields."""

from collections.abc import Sequence
from typing import Any

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.facts import build_spec
from trtllm_export.model.flattening import Facts, by_layer
from trtllm_export.model.spec import LinearScaling, Positive, Size
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron import classes, shared_fields
from trtllm_export.sources.megatron.expert_fields import Shapes
from trtllm_export.sources.megatron.mixer_fields import read_mixers
from trtllm_export.sources.megatron.plain_fields import notes_on_layer_specs
from trtllm_export.sources.source import Description

_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "openai_gelu": "gelu_tanh",
    "fast_gelu": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "squared_relu": "relu2",
}


def describe_core(fields: Fields, class_names: Sequence[str], shapes: Shapes) -> Description:
    description = Description(
        {},
        precision=_precision(fields),
        stated_vocab=fields.get("vocab_size", Size, None),
        vocab_multiple=shared_fields.vocab_multiple(fields),
        hints=" ".join([*class_names, str(fields.get("hf_model_id", Any, ""))]).lower(),
    )
    bias, gated = fields.get("add_bias_linear", bool, True), fields.get("gated_linear_unit", bool, False)
    two_bases = isinstance(fields.values.get("rotary_base"), list)
    bases = fields.get("rotary_base", tuple[Positive, Positive] if two_bases else Positive, 10000.0)
    settings = shared_fields.read_layers(fields, description, gated, shapes)
    settings |= {
        "context": shared_fields.context_length(fields, description, "seq_length"),
        "activation": _activation(fields),
        "qkv_bias": fields.get("add_qkv_bias", bool, False) or bias,
        "out_bias": bias,
        "mlp_bias": bias,
        "rope_base": bases,
        "rope_share": fields.get("rotary_percent", Positive, 1.0),
        "rope_scaling": shared_fields.rope_scaling(fields, _llama3_factor(fields), description),
        "window": shared_fields.window(fields, description, settings["layers"]),
    }
    settings |= read_mixers(fields, settings, shapes, description)
    if two_bases:
        settings |= _gemma3(fields, settings, *bases)
    elif "query_pre_attn_scalar" in fields.values:
        settings |= shared_fields.gemma2(fields, fields, settings, description)
    settings["scaled_embedding"] = _scales_embedding(fields, class_names, settings, description)
    description.specs = {"": build_spec(settings, fields.what)}
    description.notes += notes_on_layer_specs(fields)
    description.unknown = fields.unknown("megatron_core")
    if (lost := classes.dropped_on_import(class_names)) and settings["window"] is None:
        description.window_notes.append(
            f"NeMo's importer drops {lost} of this family. If the original has a window, pass --sliding-window."
        )
    return description


def _symbol(fields: Fields, name: str, default: str) -> str:
    """The last component of a function's or dtype's name. --set may give it bare."""
    value = fields.get(name, str | dict[str, Any], default)
    return str(value.get("_target_") if isinstance(value, dict) else value).rpartition(".")[2]


def _precision(fields: Fields) -> str:
    half = {"bfloat16": fields.get("bf16", bool, False), "float16": fields.get("fp16", bool, False)}
    return next((dtype for dtype, chosen in half.items() if chosen), _symbol(fields, "params_dtype", ""))


def _activation(fields: Fields) -> str:
    name = _symbol(fields, "activation_func", "gelu")
    if classes.is_nemotron_h_activation(fields.values.get("activation_func")):
        return "relu2"
    if name not in _ACTIVATIONS:
        raise fields.unsupported("activation_func", f"Supported: {', '.join(_ACTIVATIONS)}.")
    fused = fields.get("bias_activation_fusion", bool, False)  # the fused kernel has only the tanh form
    return "gelu_tanh" if name == "gelu" and fused else _ACTIVATIONS[name]


def _scales_embedding(fields: Fields, class_names: Sequence[str], settings: Facts, description: Description) -> bool:
    """NeMo 1's field for it may be given with --set. Only Gemma 2 and 3 have norms after attention and the MLP."""
    has_gemmas_parts = (description.zero_centered and not settings["output_gate"]) or (
        settings["gated"] and settings["activation"].startswith("gelu")
    )
    by_class = classes.scales_embedding(class_names, settings["norm"] == "rms" and has_gemmas_parts)
    scaled = fields.get("apply_embedding_scaling", bool, settings.get("post_norms") or by_class)
    if scaled is None:
        description.faults.append(
            ExportError(
                f"{fields.what} may or may not be a Gemma",
                f"Gemma multiplies its embedding by the root of the hidden size, and only its class says so. This "
                f"config has Gemma's settings, but names {listing(class_names, 'and') or 'no class'}.",
                "Pass --set apply_embedding_scaling=true for a Gemma, or else --set apply_embedding_scaling=false.",
            )
        )
    return bool(scaled)


def _llama3_factor(fields: Fields) -> float | None:
    bridge_factor = fields.get("rope_scaling_factor", Positive, 8.0)
    factor = fields.get("scale_factor", Positive, bridge_factor if fields.get("rope_scaling", bool, False) else None)
    return None if factor is None else float(factor)


def _gemma3(fields: Fields, settings: Facts, local_base: float, global_base: float) -> Facts:
    """A run of windowed layers, which rotate with a base of their own and unscaled, and then a global one."""
    run, global_run = fields.get("interleaved_attn_pattern", tuple[Size, Size], (5, 1))
    if global_run != 1:
        raise fields.unsupported("interleaved_attn_pattern", "Supported: one global layer in each period.")
    fields.require_plain({"seq_len_interpolation_factor": (1,), "window_attn_skip_freq": (0,)})
    factor = fields.get("rope_scaling_factor", Positive, 1.0)
    scaling = None if factor == 1 else LinearScaling(factor)
    is_local = [(layer + 1) % (run + 1) > 0 for layer in range(settings["layers"])]
    return {
        "post_norms": True,
        "qk_norm": True,
        "window": by_layer(settings["window"] if local else None for local in is_local),
        "rope_base": by_layer(local_base if local else global_base for local in is_local),
        "rope_scaling": by_layer(None if local else scaling for local in is_local),
    }
