"""The mathematics of a transformers config, read from the config object so that the defaults are transformers' own."""

from typing import Any

import msgspec
import transformers

from trtllm_export import limits
from trtllm_export.errors import ExportError
from trtllm_export.runtime.trtllm_config import expect, read_rope_scaling
from trtllm_export.spec import ModelSpec

_GEMMA = {"scaled_embedding": True}
_GPT = {"norm": "layer", "gated": False}
_BIASED = {"qkv_bias": True, "out_bias": True, "mlp_bias": True}
# What each class does whatever its config says.
MODEL_TYPES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {},
    "mixtral": {},
    "phi3": {},
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
    "qwen3_moe": {"qk_norm": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"post_norms": True},
    "gemma3_text": _GEMMA | {"post_norms": True, "qk_norm": True, "score_cap": None},
    "gpt2": _GPT | _BIASED | {"positions": "learned"},
    "gpt_bigcode": _GPT | _BIASED | {"positions": "learned"},
    "starcoder2": _GPT,
    "nemotron": _GPT,
    "stablelm": {"norm": "layer"},
    "glm": {"rope_interleaved": True, "out_bias": False},
}
_WINDOWED_THROUGHOUT = ("mistral", "mixtral", "phi3", "starcoder2", "qwen3_moe")
_PARTLY_ROTATED = ("phi3", "nemotron", "stablelm", "glm")
_ACTIVATIONS = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"),
    **{name: name for name in ("silu", "gelu", "relu", "relu2")},
    "swish": "silu",
}
_NEUTRAL = {"use_parallel_residual": False, "qk_layernorm": False, "scale_attn_by_inverse_layer_idx": False}


def load_config(document: dict[str, Any], label: object) -> Any:
    """Only classes that transformers ships: nothing that the config names is imported."""
    expect(label, "model_type", document.get("model_type"), list(MODEL_TYPES))
    fields = {key: value for key, value in document.items() if key not in ("auto_map", "quantization_config")}
    for key in ("num_hidden_layers", "n_layer"):
        if isinstance(fields.get(key), int):
            limits.check_limit(label, fields[key], limits.LAYERS, "layers")
    try:
        return transformers.AutoConfig.for_model(**fields)
    except Exception as error:  # its validators raise many kinds
        raise ExportError(f"transformers refuses the config of {label}", " ".join(str(error).split())) from error


def _first(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def read_windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    if config.model_type in _WINDOWED_THROUGHOUT:
        return (window,) * int(config.num_hidden_layers)
    by_layer = config.model_type in ("qwen2", "qwen3", "gemma2", "gemma3_text")
    kinds = config.layer_types if by_layer else [None] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def read_spec(config: Any, label: object) -> ModelSpec:
    for key, neutral in _NEUTRAL.items():
        expect(label, key, getattr(config, key, neutral), [neutral])
    kind, heads = config.model_type, config.num_attention_heads
    names = ("hidden_activation",) if kind in ("gemma2", "gemma3_text") else ("activation_function", "hidden_act")
    activation = _first(config, *names)
    expect(label, names[-1], activation, list(_ACTIVATIONS))
    experts = _first(config, "num_local_experts", "num_experts") or 0
    fields = {
        "layers": config.num_hidden_layers,
        "hidden": config.hidden_size,
        "heads": heads,
        "kv_heads": _first(config, "num_key_value_heads") or heads,
        "head_size": _first(config, "head_dim") or config.hidden_size // heads,
        "ffn": _first(config, "moe_intermediate_size", "n_inner", "intermediate_size") or 4 * config.hidden_size,
        "vocab": config.vocab_size,
        "context": config.max_position_embeddings,
        "norm_eps": _first(config, "rms_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps", "layer_norm_eps"),
        "activation": _ACTIVATIONS[activation],
        "qkv_bias": bool(_first(config, "use_qkv_bias", "use_bias", "attention_bias")),
        "out_bias": bool(_first(config, "use_bias", "attention_bias")),
        "mlp_bias": bool(_first(config, "use_bias", "mlp_bias")),
        "score_scalar": _first(config, "query_pre_attn_scalar") if getattr(config, "scale_attn_weights", True) else 1,
        "score_cap": _first(config, "attn_logit_softcapping"),
        "logit_cap": _first(config, "final_logit_softcapping"),
        "experts": experts,
        "top_k": config.num_experts_per_tok if experts else 0,
        "renormalised": config.norm_topk_prob if kind == "qwen3_moe" else True,
        **MODEL_TYPES[kind],
    }
    try:
        return msgspec.convert(fields if "positions" in fields else fields | _rope(config, label), ModelSpec)
    except msgspec.ValidationError as error:
        raise ExportError(f"the config of {label} is not valid", f"{error}.") from error


def _rope(config: Any, label: object) -> dict[str, Any]:
    if int(transformers.__version__.partition(".")[0]) >= 5:
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        local_base = config.rope_parameters.get("sliding_attention", {}).get("rope_theta")
    else:
        rope = {"rope_theta": config.rope_theta, **(_first(config, "rope_scaling") or {})}
        local_base = _first(config, "rope_local_base_freq")
    share = rope.get("partial_rotary_factor") or _first(config, "partial_rotary_factor") or 1.0
    scaled = (rope.get("rope_type") or rope.get("type") or "default") != "default"
    kinds = config.layer_types if local_base else []
    return {
        "rope_base": rope["rope_theta"],
        "rope_share": share if config.model_type in _PARTLY_ROTATED else 1.0,
        "rope_scaling": read_rope_scaling(label, rope) if scaled else None,
        "local_rope_base": local_base,
        "global_every": [*kinds, "full_attention"].index("full_attention") + 1 if kinds else None,
    }
