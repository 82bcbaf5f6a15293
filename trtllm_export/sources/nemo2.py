"""The model configs of NeMo 2 and Megatron-Bridge, which have the same fields."""

import re
from typing import Any

from trtllm_export.errors import ExportError
from trtllm_export.sources import megatron
from trtllm_export.sources.fields import Description, Fields, make_spec
from trtllm_export.spec import Positive, Size

_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "openai_gelu": "gelu_tanh",
    "fast_gelu": "gelu_tanh",
    "relu": "relu",
    "squared_relu": "relu2",
}
# Class names decide only here, and for the few facts that no field states.
_UNSUPPORTED = {
    "Mamba": r"\.ssm\.|mamba|nemotron_?h(?!etero)",
    "DeepSeek": "deepseek",
    "Hyena": "hyena",
    "Llama 4": "llama4",
    "GPT-OSS": "gpt_?oss",
    "multimodal": r"\.vlm\.|\.speechlm|\.avlm\.|\.diffusion\.|_vl\b|neva|llava|mllama",
    "BERT": r"\.bert\.",
    "NeMo 2 T5": r"\.t5[._]",
    "embedding or reranker": "embedding|rerank",
}
_IMPORTER_DROPS = {"starcoder2": "the sliding window", "phi3": "the sliding window and any RoPE scaling"}


def class_names(document: dict[str, Any], fields: Fields) -> str:
    return f"{document.get('_target_', '')} {fields.values.get('_target_', '')}".lower()


def refuse_other_models(fields: Fields, hints: str) -> None:
    for kind, pattern in _UNSUPPORTED.items():
        if re.search(pattern, hints):
            raise ExportError(
                f"{fields.what} holds a {kind} model, which is not supported",
                f"Its config is a {fields.values.get('_target_')}. docs/models.md lists what can be exported.",
            )


def describe_nemo2(fields: Fields, hints: str) -> Description:
    description = Description(
        {},
        precision=_precision(fields),
        stated_vocab=fields.get("vocab_size", Size, None),
        vocab_multiple=megatron.vocab_multiple(fields),
        hints=hints,
    )
    bias = fields.get("add_bias_linear", bool, True)
    two_bases = isinstance(fields.values.get("rotary_base"), list)
    bases = fields.get("rotary_base", tuple[Positive, Positive] if two_bases else Positive, 10000.0)
    values = megatron.shared_fields(fields, description) | {
        "context": megatron.context_length(fields, description, "seq_length"),
        "activation": _activation(fields),
        "gated": fields.get("gated_linear_unit", bool, False),
        "qkv_bias": fields.get("add_qkv_bias", bool, False) or bias,
        "out_bias": bias,
        "mlp_bias": bias,
        "rope_base": bases,
        "rope_share": fields.get("rotary_percent", Positive, 1.0),
        "rope_scaling": megatron.rope_scaling(fields, _llama3_factor(fields), description),
        "window": megatron.window(fields, description),
        "scaled_embedding": "gemma" in hints,
    }
    if two_bases:
        values |= _gemma3(fields, *bases)
    elif "query_pre_attn_scalar" in fields.values:
        values |= megatron.gemma2_fields(fields, description)
    description.specs = {"": make_spec(values, fields.what)}
    description.unknown = fields.unknown()
    description.notes += [
        f"NeMo's importer drops {lost} of this family. If the original has a window, pass --sliding-window."
        for hint, lost in _IMPORTER_DROPS.items()
        if hint in hints and values["window"] is None
    ]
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
    if name not in _ACTIVATIONS:
        raise fields.unsupported("activation_func", f"Supported: {', '.join(_ACTIVATIONS)}.")
    fused = fields.get("bias_activation_fusion", bool, False)  # the fused kernel has only the tanh form
    return "gelu_tanh" if name == "gelu" and fused else _ACTIVATIONS[name]


def _llama3_factor(fields: Fields) -> float | None:
    bridge_factor = fields.get("rope_scaling_factor", Positive, 8.0)
    factor = fields.get("scale_factor", Positive, bridge_factor if fields.get("rope_scaling", bool, False) else None)
    return None if factor is None else float(factor)


def _gemma3(fields: Fields, local_base: float, global_base: float) -> dict[str, Any]:
    windowed, unwindowed = fields.get("interleaved_attn_pattern", tuple[Size, Size], (5, 1))
    if unwindowed != 1:
        raise fields.unsupported("interleaved_attn_pattern", "Targets have one global layer in each period.")
    fields.require_plain({"seq_len_interpolation_factor": (1,)})
    factor = fields.get("rope_scaling_factor", Positive, 1.0)
    return {
        "post_norms": True,
        "qk_norm": True,
        "scaled_embedding": True,
        "global_every": windowed + 1,
        "rope_base": global_base,
        "local_rope_base": local_base,
        "rope_scaling": None if factor == 1 else {"kind": "linear", "factor": factor},
    }
