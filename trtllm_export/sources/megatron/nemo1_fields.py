"""model_config.yaml of NeMo 1, for GPT and T5 models."""

from typing import Any

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.model.facts import build_spec
from trtllm_export.model.flattening import Facts
from trtllm_export.model.spec import ModelSpec, Positive, Size
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron import plain_fields, shared_fields
from trtllm_export.sources.source import Description

_GATED = {"geglu": "gelu", "swiglu": "silu", "reglu": "relu"}
_ACTIVATIONS = {
    "gelu": ("gelu", False),
    "squared-relu": ("relu2", False),
    **{prefix + name: (activation, True) for prefix in ("", "fast-") for name, activation in _GATED.items()},
}
_PRECISIONS = {
    f"{name}{suffix}": dtype
    for name, dtype in (("32", "float32"), ("16", "float16"), ("bf16", "bfloat16"))
    for suffix in ("", "-true", "-mixed")
}


# In mcore_customization_config: the fields that only Falcon's layers read, and those that only Gemma 2's do.
_OF_ONE_FAMILY = (
    *("new_decoder_architecture", "parallel_attention"),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
)
# Megatron-Core's names for what NeMo 1 calls something else.
_CORE_NAMES = ("add_bias_linear", "add_qkv_bias", "gated_linear_unit", "activation_func")


def describe_nemo1(fields: Fields, is_t5: bool, is_mcore: bool) -> Description:
    description = Description(
        {},
        precision=_PRECISIONS.get(str(fields.get("precision", Any, ""))),
        stated_vocab=fields.get("override_vocab_size", Size, None),
        vocab_multiple=shared_fields.vocab_multiple(fields),
    )
    fields.asked.update(["mcore_gpt", "megatron_legacy"])  # both say how the tensors are stored
    if is_t5:
        description.specs = {stack: _t5_stack(fields, stack, description) for stack in ("encoder", "decoder")}
        _check_t5(fields, *description.specs.values())
    else:
        description.specs = {"": _gpt(fields, description, is_mcore)}
    description.unknown += fields.unknown("nemo1")
    return description


def _layer_settings(fields: Fields, description: Description, is_mcore: bool) -> Facts:
    activation, gated = fields.choice("activation", _ACTIVATIONS, "gelu")
    fused = fields.get("bias_activation_fusion", bool, fields.get("bias_gelu_fusion", bool, True))
    tanh = fields.get("openai_gelu", bool, False) or fused  # the fused kernel has only that form
    bias = fields.get("bias", bool, True)
    no_layer = [0] * min(fields.get("num_layers", Size), limits.LAYERS)
    fields.require_plain(plain_fields.IN_NEMO_1 | {"no_rope_freq": (0, no_layer)})
    return shared_fields.read_layers(fields, description, gated, {}, is_mcore) | {
        "activation": "gelu_tanh" if activation == "gelu" and tanh else activation,
        "qkv_bias": fields.get("qkv_bias", bool, False) or bias,
        "out_bias": bias,
        "mlp_bias": bias,
    }


def _gpt(fields: Fields, description: Description, is_mcore: bool) -> ModelSpec:
    llama3 = fields.get("scale_positional_embedding", bool, False)
    factor = fields.get("scale_factor", Positive, 8.0)
    values = _layer_settings(fields, description, is_mcore)
    values |= {
        "context": shared_fields.context_length(fields, description, "seq_length", "encoder_seq_length"),
        "rope_base": fields.get("rotary_base", Positive, 10000.0),
        "rope_share": fields.get("rotary_percentage", Positive, 1.0),
        "rope_scaling": shared_fields.rope_scaling(fields, factor if llama3 else None, description),
        "window": shared_fields.window(fields, description, values["layers"]),
        "scaled_embedding": fields.get("apply_embedding_scaling", bool, False),
    }
    custom = fields.section("mcore_customization_config")
    if fields.get("name", str, "") == "megatron_gemma2":
        values |= shared_fields.gemma2(fields, custom, values, description)
    if is_mcore:
        _check_customization(fields, custom, description)
    spec = build_spec(values, fields.what)
    if llama3 and spec.context <= 8192:
        description.notes.append(
            f"scale_positional_embedding is true with a context of only {spec.context}. NeMo's converter gave Llama "
            "3.1's RoPE scaling to Llama 2 and 3.0 by default. If that happened here and the model was not trained "
            "since, pass --set scale_positional_embedding=false."
        )
    elif llama3 and "scale_factor" not in fields.values:
        description.notes.append(
            "The Llama 3 RoPE factor is not recorded, so it is 8, as in NeMo. That is right for Llama 3.1 and 3.3. For "
            "a Llama 3.2 1B or 3B that was not trained since its import, pass --set scale_factor=32."
        )
    return spec


def _check_customization(fields: Fields, custom: Fields, description: Description) -> None:
    """NeMo lays this section over Megatron-Core's config, so a field there overrules the one that we have read."""
    custom.asked.update(_OF_ONE_FAMILY)
    custom.require_plain(plain_fields.ALWAYS | plain_fields.IN_NEMO_1)
    for name in custom.values.keys() - custom.asked:
        if name in (*fields.asked, *_CORE_NAMES) and custom.get(name, Any, None) != fields.values.get(name):
            raise custom.unsupported(name, "State it among the model's own fields, and remove it from this section.")
    description.unknown += custom.unknown("nemo1")


def _t5_stack(top: Fields, stack: str, description: Description) -> ModelSpec:
    """Up to NeMo 1.10, one flat config serves both stacks."""
    nested = top.section(stack)
    fields = nested if nested.values else top
    top.require_plain({f"{stack}_arch": ("transformer",)})
    fields.require_plain({"arch": ("transformer",), "relative_position_bias_self_attention_only": (True,)})
    top.asked.add("share_token_embeddings")  # both tables are stored either way
    tied = top.get("share_decoder_tokens_head_embeddings", bool, True) and stack == "decoder"
    values = _layer_settings(fields, description, is_mcore=False) | {
        "stack": stack,
        "context": shared_fields.context_length(top, description, "seq_length"),
        "tied": tied,
        "head_bias": top.get("tokens_head_bias", bool, True) and tied,
    }
    relative = {
        "relative_buckets": fields.get("relative_attention_num_buckets", Size, 32),
        "relative_distance": fields.get("relative_attention_max_distance", Size, 128),
        "relative_by_layer": fields.get("apply_query_key_layer_scaling", bool, True),
    }
    if nested.values:
        description.unknown += nested.unknown("nemo1")
    return build_spec(values | relative, top.what)


def _check_t5(fields: Fields, encoder: ModelSpec, decoder: ModelSpec) -> None:
    if (encoder.hidden, encoder.heads, encoder.head_size) != (decoder.hidden, decoder.heads, decoder.head_size):
        raise ExportError(
            f"{fields.what} is a T5 whose stacks differ in width",
            "hidden_size, num_attention_heads and kv_channels must be the same in the encoder and the decoder.",
        )
