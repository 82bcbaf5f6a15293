"""How a Hugging Face folder says that it is quantised: in ModelOpt's way, in DeepSeek's, or in GPT-OSS's."""

from typing import Any

from msgspec import Struct

from trtllm_export.base.errors import ExportError
from trtllm_export.quant.declared import Quantization
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import Folder
from trtllm_export.storage.tensors import StoredTensor, Weights


class _Inline(Struct):
    quant_method: str | None = None
    weight_block_size: tuple[int, int] | None = None
    kv_cache_scheme: Any = None
    ignore: list[str] | None = None


def read_quantization(folder: Folder, inline: Any) -> Quantization:
    """`inline` is config.json's quantization_config, over which hf_quant_config.json wins."""
    if file := folder.file("hf_quant_config.json"):
        return typed(read_json(file).get("quantization"), Quantization, f"{file} cannot be used")
    if not inline:
        return Quantization()
    summary = f"the quantization_config of {folder} cannot be used"
    match typed(inline, _Inline, summary):
        case _Inline(quant_method="modelopt", kv_cache_scheme=cache, ignore=ignore):
            renamed = {"kv_cache_quant_algo": "FP8" if cache else None, "exclude_modules": ignore}
            return typed(inline | renamed, Quantization, summary)
        case _Inline(quant_method="fp8", weight_block_size=(rows, columns)) if rows == columns > 0:
            return Quantization("FP8_BLOCK_SCALES", group_size=rows)
        case _Inline(quant_method="mxfp4"):
            return Quantization("MXFP4")
    raise ExportError(
        summary,
        f"Its quant_method is {inline.get('quant_method')}. Only ModelOpt's formats, FP8 in square blocks and "
        "GPT-OSS's MXFP4 can be read. Pass the 16-bit model.",
    )


def dequantized(weights: Weights, quantization: Quantization) -> dict[str, StoredTensor]:
    """The tensors that the 16-bit model has. Each is decoded as it is read."""
    from trtllm_export.sources.quantized import find_quantized

    found = find_quantized(weights.tensors, quantization.of)
    unused = (name for name in weights.tensors if name.endswith(("input_scale", ".k_scale", ".v_scale")))
    weights.ignored |= dict.fromkeys(unused, "the scales under which kernels round inputs, keys and values")
    taken = {name for weight in found.values() for name in weight.parts} | weights.ignored.keys()
    plain = {name: tensor for name, tensor in weights.tensors.items() if name not in taken}
    return plain | {name: weight.as_tensor() for name, weight in found.items()}
