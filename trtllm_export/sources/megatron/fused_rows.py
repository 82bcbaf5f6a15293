"""Matrices that hold several projections, of which each tensor-parallel rank has a slice, one after another."""

from itertools import accumulate

from trtllm_export.base.errors import ExportError
from trtllm_export.model.spec import Size
from trtllm_export.sources.fields import Fields
from trtllm_export.storage.tensors import StoredTensor, join

_ADAPTER_B = ".adapter.linear_out.weight"


def piece_heights(module: str, fields: Fields) -> dict[str, int] | None:
    """The rows of each projection in a fused module, by torch_dist's name for it. None for any other module."""
    if module.endswith(("mixer.in_proj", "mixer.conv1d")):
        head_size = fields.get("mamba_head_dim", Size, 64)
        heads = fields.get("mamba_num_heads", Size, 2 * fields.get("hidden_size", Size) // head_size)
        state = fields.get("mamba_num_groups", Size, 8) * fields.get("mamba_state_dim", Size, 128)
        convolved = {"x": heads * head_size, "B": state, "C": state}
        return convolved if module.endswith("conv1d") else {"z": heads * head_size, **convolved, "dt": heads}
    if module.endswith(("self_attention.in_proj", "self_attention.conv1d")):
        heads = fields.get("linear_num_value_heads", Size)
        key = fields.get("linear_num_key_heads", Size) * fields.get("linear_key_head_dim", Size)
        value = heads * fields.get("linear_value_head_dim", Size)
        convolved = {"query": key, "key": key, "value": value}
        return convolved if module.endswith("conv1d") else {**convolved, "z": value, "beta": heads, "alpha": heads}
    return None


def down_projection_heights(fields: Fields) -> dict[str, int]:
    """Latent attention's first linears, apart and fused."""
    query = fields.get("q_lora_rank", Size, 0)
    key_value = fields.get("kv_lora_rank", Size) + fields.get("qk_pos_emb_head_dim", Size)
    return {"linear_q_down_proj": query, "linear_kv_down_proj": key_value, "linear_qkv_down_proj": query + key_value}


def split_pieces(tensor: StoredTensor, heights: dict[str, int], ranks: int) -> dict[str, StoredTensor]:
    """Each projection whole, from a tensor that is the ranks' own, end to end."""
    total = sum(heights.values())
    if tensor.shape[:1] != (total,) or any(height % ranks for height in heights.values()):
        rows = ", ".join(f"{height} for {piece}" for piece, height in heights.items())
        raise ExportError(
            f"{tensor} disagrees with its config",
            f"Its shape is {list(tensor.shape)}, but the config gives these rows, each split {ranks} ways: {rows}.",
            "Mend the config, or pass --set FIELD=VALUE.",
        )
    pieces = {}
    for (piece, height), above in zip(heights.items(), accumulate(heights.values(), initial=0), strict=False):
        tops = range(above // ranks, total, total // ranks)
        pieces[piece] = join([tensor.take(range(top, top + height // ranks)) for top in tops], 0)
    return pieces


def split_adapter_pieces(tensors: dict[str, StoredTensor], fields: Fields) -> None:
    """Bridge saves the B of Mamba's adapter in pieces. Any other fused B has a chunk for each rank."""
    for name in [name for name in tensors if name.endswith(_ADAPTER_B)]:
        if heights := piece_heights(name.removesuffix(_ADAPTER_B), fields):
            b = tensors.pop(name)
            tensors |= {f"{name}.{piece}": it for piece, it in split_pieces(b, heights, len(b.chunks) or 1).items()}
