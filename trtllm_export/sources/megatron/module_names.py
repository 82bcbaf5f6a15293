"""From the tensors of a model's own modules, which rank files and FSDP save, to those that torch_dist saves."""

import re

from trtllm_export.model.spec import Size
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron.fused_rows import down_projection_heights, piece_heights, split_pieces
from trtllm_export.sources.megatron.gated_rows import transpose_blocks
from trtllm_export.storage.tensors import StoredTensor

Tensors = dict[str, StoredTensor]

_GROUPED_EXPERT = re.compile(r"\.experts\.(linear_fc[12]\.(?:weight|bias))(\d+)")
_RESPELLINGS = {
    ".experts.local_experts.": ".experts.",
    ".conv1d_": ".conv1d.",
    ".self_attention.linear_qkv_down_proj.layer_norm_": ".input_layernorm.",
}


def tensor_parallel_sizes(fields: Fields) -> tuple[int, int]:
    """The model's, and that of its routed experts."""
    dense = fields.get("tensor_model_parallel_size", Size, 1)
    return dense, fields.get("expert_tensor_parallel_size", Size, dense)


def respelled(name: str) -> str:
    """Both kinds of expert module become `experts.N.linear_fc1.weight`."""
    for old, new in _RESPELLINGS.items():
        name = name.replace(old, new)
    return _GROUPED_EXPERT.sub(r".experts.\2.\1", name)


def as_in_torch_dist(tensors: Tensors, fields: Fields) -> Tensors:
    """`tensors` have respelled names, and each is the tensor-parallel ranks' slices, end to end."""
    tp, expert_tp = tensor_parallel_sizes(fields)
    gated = fields.get("gated_linear_unit", bool, False)
    result: Tensors = {}
    for name, tensor in tensors.items():
        module, _, parameter = name.rpartition(".")
        is_plain = parameter in ("weight", "bias")
        if is_plain and gated and module.endswith("linear_fc1"):
            ranks = expert_tp if ".experts." in name else tp
            result[name] = transpose_blocks(tensor, ranks, 2) if ranks > 1 else tensor
        elif is_plain and module.endswith("linear_qkv_down_proj"):
            heights = down_projection_heights(fields)
            del heights["linear_qkv_down_proj"]
            pieces = split_pieces(tensor, heights, tp)
            result |= {name.replace("linear_qkv_down_proj", linear): it for linear, it in pieces.items()}
        elif is_plain and (fused := piece_heights(module, fields)):
            result |= {f"{name}.{piece}": it for piece, it in split_pieces(tensor, fused, tp).items()}
        else:
            result[name] = tensor
    return result
