"""Llama-Nemotron's `block_configs`: the kind and size of each layer's two parts. Megatron stores the same list."""

from typing import Any

import msgspec
from msgspec import Struct

from trtllm_export.model.facts import facts_at
from trtllm_export.model.flattening import Facts, by_layer
from trtllm_export.model.spec import ModelSpec, Positive, Size
from trtllm_export.model.tables.values.basics import Value

_FFN_MULTIPLE = 256


class _Part(Struct, forbid_unknown_fields=True, kw_only=True):
    no_op: bool = False
    replace_with_linear: bool = False
    sparsify: None = None


class _Attention(_Part, forbid_unknown_fields=True, kw_only=True):
    n_heads_in_group: Size | None = None
    num_query_groups: Size | None = None  # Megatron's other spelling
    window_length: None = None
    num_sink_tokens: None = None
    unshifted_sink: bool = False
    use_prefill_window_in_sink_attention: bool = False


class _FeedForward(_Part, forbid_unknown_fields=True, kw_only=True):
    ffn_mult: Positive | None = None
    ffn_hidden_size: Size | None = None


class _BlockConfig(Struct, forbid_unknown_fields=True):
    attention: _Attention
    ffn: _FeedForward | None = None
    mlp: _FeedForward | None = None


def _block_configs(spec: ModelSpec) -> list[dict[str, Any]]:
    def part(kind: str | None, linear: str) -> dict[str, Any]:
        return {"no_op": kind is None, "replace_with_linear": kind == linear}

    def block(facts: Facts) -> dict[str, Any]:
        group = facts["heads"] // facts["kv_heads"] if facts["kv_heads"] else None
        return {
            "attention": part(facts["mixer"], "linear_mixer") | {"n_heads_in_group": group},
            "ffn": part(facts["feed_forward"], "linear_feed_forward")
            | {"ffn_mult": 1.5 * facts["ffn"] / spec.hidden or None},
        }

    return [block(facts_at(spec, layer)) for layer in range(spec.layers)]


def read_block_configs(blocks: Any, settings: Facts) -> Facts:
    """Raises ValueError, or msgspec's ValidationError."""
    layers = [_read_block(block, settings) for block in msgspec.convert(blocks, list[_BlockConfig])]
    if len(layers) != settings["layers"]:
        raise ValueError(f"Expected one for each of the {settings['layers']} layers.")
    return {name: by_layer(layer[name] for layer in layers) for name in layers[0]}


def _read_block(block: _BlockConfig, settings: Facts) -> Facts:
    attention, feed_forward, heads = block.attention, block.ffn or block.mlp or _FeedForward(), settings["heads"]
    kv_heads, ffn = attention.num_query_groups, feed_forward.ffn_hidden_size
    if group := attention.n_heads_in_group:
        if heads % group:
            raise ValueError(f"n_heads_in_group is {group}, which does not divide the {heads} heads.")
        kv_heads = kv_heads or heads // group
    if feed_forward.ffn_mult and not ffn:
        ffn = -(-int(2 * feed_forward.ffn_mult * settings["hidden"] / 3) // _FFN_MULTIPLE) * _FFN_MULTIPLE
    return {
        "mixer": _kind(attention, "attention", "linear_mixer"),
        "kv_heads": kv_heads or settings.get("kv_heads", heads),
        "feed_forward": _kind(feed_forward, "mlp", "linear_feed_forward"),
        "ffn": ffn or settings.get("ffn"),
    }


def _kind(part: _Part, usual: str, linear: str) -> str | None:
    if part.no_op:
        return None
    return linear if part.replace_with_linear else usual


VALUES = {"block_configs": Value(_block_configs, read_block_configs)}
