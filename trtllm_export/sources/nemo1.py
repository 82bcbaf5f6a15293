"""model_config.yaml of NeMo 1, for GPT and T5 models."""

import re
from typing import Any

from trtllm_export.errors import ExportError
from trtllm_export.sources import megatron
from trtllm_export.sources.fields import Description, Fields, make_spec
from trtllm_export.spec import ModelSpec, Positive, Size

_GATED = {"geglu": "gelu", "swiglu": "silu", "reglu": "relu"}
ACTIVATIONS = {
    "gelu": ("gelu", False),
    "squared-relu": ("relu2", False),
    **{prefix + name: (activation, True) for prefix in ("", "fast-") for name, activation in _GATED.items()},
}
_PRECISIONS = {
    f"{name}{suffix}": dtype
    for name, dtype in (("32", "float32"), ("16", "float16"), ("bf16", "bfloat16"))
    for suffix in ("", "-true", "-mixed")
}


def refuse_other_models(fields: Fields) -> None:
    target = fields.get("target", str, "")
    if target.startswith("nemo.") and not re.search("GPT|T5", target.rpartition(".")[2]):
        raise ExportError(
            f"{fields.what} holds a {target.rpartition('.')[2]}, which is not supported",
            f"Its target is {target}. Only Megatron GPT and T5 language models can be exported.",
        )
    if "falcon" in fields.get("name", str, ""):
        raise fields.unsupported("name", "Falcon's parallel attention and MLP have no mapping table.")


def describe_nemo1(fields: Fields, is_t5: bool) -> Description:
    description = Description(
        {},
        precision=_PRECISIONS.get(str(fields.get("precision", Any, ""))),
        stated_vocab=fields.get("override_vocab_size", Size, None),
        vocab_multiple=megatron.vocab_multiple(fields),
        heads_by_rank=fields.get("megatron_legacy", bool, False),
    )
    fields.asked.add("mcore_gpt")  # the tensors' names tell
    if is_t5:
        description.specs = {stack: _t5_stack(fields, stack, description) for stack in ("encoder", "decoder")}
        _check_t5(fields, *description.specs.values())
    else:
        description.specs = {"": _gpt(fields, description)}
    description.unknown += fields.unknown()
    return description


def _layer_fields(fields: Fields, description: Description) -> dict[str, Any]:
    activation, gated = fields.choice("activation", ACTIVATIONS, "gelu")
    fused = fields.get("bias_activation_fusion", bool, fields.get("bias_gelu_fusion", bool, True))
    tanh = fields.get("openai_gelu", bool, False) or fused  # the fused kernel has only that form
    bias = fields.get("bias", bool, True)
    return megatron.shared_fields(fields, description) | {
        "activation": "gelu_tanh" if activation == "gelu" and tanh else activation,
        "gated": gated,
        "qkv_bias": fields.get("qkv_bias", bool, False) or bias,
        "out_bias": bias,
        "mlp_bias": bias,
    }


def _gpt(fields: Fields, description: Description) -> ModelSpec:
    llama3 = fields.get("scale_positional_embedding", bool, False)
    factor = fields.get("scale_factor", Positive, 8.0)
    values = _layer_fields(fields, description) | {
        "context": megatron.context_length(fields, description, "seq_length", "encoder_seq_length"),
        "rope_base": fields.get("rotary_base", Positive, 10000.0),
        "rope_share": fields.get("rotary_percentage", Positive, 1.0),
        "rope_scaling": megatron.rope_scaling(fields, factor if llama3 else None, description),
        "window": megatron.window(fields, description),
        "scaled_embedding": fields.get("apply_embedding_scaling", bool, False),
    }
    if fields.get("name", str, "") == "megatron_gemma2":
        values |= megatron.gemma2_fields(fields.section("mcore_customization_config"), description)
    else:
        fields.require_plain({"mcore_customization_config": ({},)})
    spec = make_spec(values, fields.what)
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


def _t5_stack(top: Fields, stack: str, description: Description) -> ModelSpec:
    """Up to NeMo 1.10, one flat config serves both stacks."""
    nested = top.section(stack)
    fields = nested if nested.values else top
    top.require_plain({f"{stack}_arch": ("transformer",)})
    fields.require_plain({"arch": ("transformer",), "relative_position_bias_self_attention_only": (True,)})
    top.asked.add("share_token_embeddings")  # both tables are stored either way
    tied = top.get("share_decoder_tokens_head_embeddings", bool, True) and stack == "decoder"
    values = _layer_fields(fields, description) | {
        "stack": stack,
        "context": megatron.context_length(top, description, "seq_length"),
        "tied": tied,
        "head_bias": top.get("tokens_head_bias", bool, True) and tied,
    }
    relative = {
        "relative_buckets": fields.get("relative_attention_num_buckets", Size, 32),
        "relative_distance": fields.get("relative_attention_max_distance", Size, 128),
        "relative_by_layer": fields.get("apply_query_key_layer_scaling", bool, True),
    }
    if nested.values:
        description.unknown += nested.unknown()
    return make_spec(values | (relative if values["positions"] == "relative" else {}), top.what)


def _check_t5(fields: Fields, encoder: ModelSpec, decoder: ModelSpec) -> None:
    if (encoder.hidden, encoder.heads, encoder.head_size) != (decoder.hidden, decoder.heads, decoder.head_size):
        raise ExportError(
            f"{fields.what} is a T5 whose stacks differ in width",
            "hidden_size, num_attention_heads and kv_channels must be the same in the encoder and the decoder.",
        )
