"""How far two right models may differ, derived from the dtypes that their weights have passed through."""

import re
from dataclasses import dataclass

import torch

from trtllm_export.runtime.interface import Layer, Stack
from trtllm_export.runtime.stored import FP8

FLOAT32_NOISE = 2e-4  # the same sums in another order
APPROXIMATION = 5e-3  # TensorRT-LLM's tanh GELU, and its fixed QK-norm epsilon
ROUNDINGS = 4  # a part chains up to four matrices, and its softmax or activation can magnify their errors
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)  # coarsest first
_SAMPLES = 64
_MARGIN = 3
_WIDEST = 0.6  # beyond this, a part has little in common with the original


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of rounding to `dtype`."""
    return torch.finfo(dtype).eps / 2


@dataclass(frozen=True)
class Tolerances:
    norms: float
    weights: float  # embedding and head
    attention: float
    mlp: float
    matrix_roundoff: float  # of the coarsest dtype that a layer's matrices went through; 0 if none was rounded

    def of(self, part: str) -> float:
        return self.norms if part.endswith("norm") else self.mlp if part == "MLP" else self.attention


def _precisions(stack: Stack) -> tuple[set[torch.dtype], set[torch.dtype]]:
    """The dtypes of the files, and the coarsest dtypes that hold a sample of the weights exactly.

    A float32 copy of bfloat16 weights is still bfloat16, and has no rounding to be excused.
    """
    weights = [
        (name, stored)
        for file in stack.files
        for name, stored in file.by_name.items()
        if stored.dtype in _FLOATS and name.endswith(("weight", "bias", "table")) and len(stored.shape) in (1, 2)
    ]
    # Norms are left out, since one format stores them with 1 added, and rounds the sum.
    others = [(name, stored) for name, stored in weights if "norm" not in name and "ln_" not in name]
    # The head or a table may be the only tensor that was computed, and the first layer has one of each other kind.
    special = [stored for name, stored in others if not re.search(r"\.[1-9]\d*\.", name) or name.endswith("table")]
    held = set()
    for stored in special + [stored for _, stored in others[:: len(others) // _SAMPLES + 1]]:
        row = stored.read(slice(0, 1) if len(stored.shape) == 2 else None).float()
        if row.any():
            held.add(next((dtype for dtype in _FLOATS if torch.equal(row.to(dtype).float(), row)), torch.float32))
    return {stored.dtype for _, stored in weights}, held


def derive_tolerances(model: Stack, original: Stack, recomputed: bool, fixed_qk_eps: bool) -> Tolerances:
    """`recomputed`: some weights are results, as of a LoRA merge, which two tools need not round alike."""
    (model_files, model_values), (original_files, original_values) = _precisions(model), _precisions(original)

    def allowance(dtypes: set[torch.dtype]) -> float:
        return max([FLOAT32_NOISE, *(ROUNDINGS * roundoff(dtype) for dtype in dtypes)])

    files, values = model_files | original_files, model_values | original_values
    same_values = len(values) == 1 and not recomputed
    weights = FLOAT32_NOISE if same_values else allowance(files | values)
    fp8 = "FP8" in (model.quantization.quant_algo, original.quantization.quant_algo)
    linears = allowance({FP8}) if fp8 else weights
    norms = max(weights, allowance(files))
    return Tolerances(
        norms=norms,
        weights=weights,
        attention=max(linears, norms, APPROXIMATION * fixed_qk_eps) if model.spec.qk_norm else linears,
        mlp=max(linears, APPROXIMATION * (model.spec.activation != original.spec.activation)),
        matrix_roundoff=linears / ROUNDINGS if linears > FLOAT32_NOISE else 0.0,
    )


def shake(layer: Layer, roundoff: float) -> None:
    """Spoil a layer's weights about as much as rounding would, to see how much its parts magnify that."""
    generator = torch.Generator().manual_seed(0)
    for tensor in layer.tensors():
        for block in tensor.split(1 if tensor.ndim == 3 else 1024):
            block *= torch.empty(block.shape).uniform_(1 - roundoff, 1 + roundoff, generator=generator).to(block)


def widened(tolerance: float, shaken_error: float) -> float:
    return max(tolerance, min(_MARGIN * shaken_error, _WIDEST))
