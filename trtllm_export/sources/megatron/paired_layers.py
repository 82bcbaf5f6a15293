"""Models with RoPE that were saved as hybrids, as Bridge 0.8 saves Qwen3.5.

A hybrid's layer is one block, so each of the model's layers is stored as two: its mixer, then its feed-forward part.
"""

import re

from trtllm_export.base.errors import damaged
from trtllm_export.model.spec import Size
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron.mixer_fields import HYBRID_PATTERNS, stated_pattern
from trtllm_export.sources.megatron.module_names import Tensors
from trtllm_export.sources.megatron.shared_fields import windowed_layers

_PAIRS = re.compile(r"(?:[G*][-E])+")
_BLOCK = re.compile(r"(?<=^decoder\.layers\.)\d{1,6}|(?<=^mtp\.layers\.)\d{1,6}")


def with_blocks_paired(fields: Fields) -> Fields | None:
    """The config that the same model has when it is no hybrid. None for any other model."""
    name, blocks, _ = stated_pattern(fields)
    may_be_nemotron_h = "G" not in blocks and fields.get("position_embedding_type", str, "none") == "none"
    if may_be_nemotron_h or not _PAIRS.fullmatch(blocks):
        return None
    if len(blocks) != (stated := fields.get("num_layers", Size)):
        raise fields.refusal(name, f"It has {len(blocks)} layers, but num_layers is {stated}.")
    # A hybrid builds its RoPE without the first two, and the third would count blocks.
    fields.require_plain(dict.fromkeys(("rope_scaling", "rotary_interleaved", "no_rope_freq"), (False,)))
    variant = fields.get("experimental_attention_variant", str, "gdn" if "G" in blocks else None)
    changes = {
        **dict.fromkeys((*HYBRID_PATTERNS, "is_hybrid_model")),
        "num_layers": len(blocks) // 2,
        "experimental_attention_variant": variant,
        "linear_attention_freq": [int(block == "G") for block in blocks[::2]],
        "moe_layer_freq": [int(block == "E") for block in blocks[1::2]],
        "window_attn_skip_freq": windowed_layers(fields, len(blocks))[::2] or None,
    }
    return fields.respelled({**fields.values, **changes})


def in_paired_layers(tensors: Tensors) -> Tensors:
    paired: Tensors = {}
    for name, tensor in tensors.items():
        new_name = _BLOCK.sub(lambda block: str(int(block[0]) // 2), name)
        new_name = new_name.replace("decoder.final_norm.", "decoder.final_layernorm.")
        if paired.setdefault(new_name, tensor) is not tensor:
            raise damaged(tensor, f"{paired[new_name].name} is the same weight of the same layer")
    return paired
