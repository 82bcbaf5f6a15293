"""Whether the tensors of a TensorRT-LLM checkpoint have the dtypes for which its graph is built.

The loader only warns of another dtype, and does not cast: the tensor goes into the graph as it is, and meets values
and plugins of the config's dtype. No comparison of values can see that.
"""

from collections import defaultdict

from trtllm_export.base.errors import listing
from trtllm_export.runtime.weights import WeightsByKey

_OWN_DTYPES = {"moe.router": "float32"}  # whatever the config says


def wrong_dtypes(weights: WeightsByKey, dtype: str, prefix: str) -> list[str]:
    """A sentence for each kind of mismatch. `dtype` is the config's."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key, weight in weights.items():
        for tensor in (piece.tensor for piece in weight.pieces if not piece.tensor.quantized):
            names[str(tensor.dtype).removeprefix("torch."), _OWN_DTYPES.get(key.role, dtype)].append(tensor.name)
    return [
        f"the {prefix}config.json calls for {wanted}, but the files have {found} in "
        f"{listing(dict.fromkeys(tensors), 'and', 3)}. TensorRT-LLM warns of that, and casts nothing"
        for (found, wanted), tensors in names.items()
        if found != wanted
    ]
