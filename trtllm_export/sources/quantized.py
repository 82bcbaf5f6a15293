"""A quantised weight and its scales, seen as the float32 tensor that they stand for."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from trtllm_export.base.dtypes import DTYPES, FLOATS, FP8
from trtllm_export.base.errors import ExportError, listing
from trtllm_export.quant.declared import Quantization
from trtllm_export.quant.names import INPUT_SCALE, PRE_SCALE, beside
from trtllm_export.quant.schemes import Fp8, Fp8Block, Fp8Rows, Int4, Mxfp4, Nvfp4, Scheme
from trtllm_export.storage.reading import Array, read_tensor
from trtllm_export.storage.tensors import Placement, Shape, Storage, StoredTensor, dense_strides

# By quant_algo, from the size of a group and the number of inputs. Those that differ only in their inputs' rounding
# store their weights alike.
_SCHEMES: dict[str, Callable[[int, int], Scheme]] = {
    "FP8": lambda *_: Fp8(),
    "FP8_PER_CHANNEL_PER_TOKEN": lambda _, inputs: Fp8Rows((1, inputs)),
    **dict.fromkeys(["FP8_BLOCK_SCALES", "FP8_PB_WO"], lambda group, _: Fp8Block((group, group))),
    **dict.fromkeys(["NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"], lambda *_: Nvfp4()),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8"], lambda *_: Mxfp4()),
    **dict.fromkeys(["W4A16_AWQ", "W4A8_AWQ"], lambda group, _: Int4((1, group))),
}
_GPT_OSS_CODES, _GPT_OSS_SCALES = "_blocks", "_scales"
_last_turned = threading.local()


class WronglyQuantized(ExportError):
    """The tensors of a quantised weight do not go together, or not with the config."""


@dataclass(eq=False)
class QuantizedWeight:
    """One matrix, or those of stacked experts."""

    name: str
    scheme: Scheme
    shape: Shape  # that it would have in 16 bits
    codes: list[StoredTensor]  # for each matrix, as bytes
    scales: list[StoredTensor]
    tensor_scale: StoredTensor | None = None
    pre_scale: StoredTensor | None = None
    input_scale: StoredTensor | None = None
    stored_turned: bool = False  # codes and scales have a row for each input
    turned: bool = False  # so has `shape`
    parts: list[str] = field(default_factory=list)  # the names of all the stored tensors that are its own

    @cached_property
    def tensor_scales(self) -> Array:
        """For each matrix."""
        return np.broadcast_to(read_scales(self.tensor_scale) if self.tensor_scale else 1.0, len(self.codes))

    @cached_property
    def pre_scales(self) -> Array | None:
        return read_scales(self.pre_scale) if self.pre_scale else None

    def as_tensor(self) -> StoredTensor:
        storage = Storage(self.codes[0].chunks[0].source.locate().storage.file, compute=self._fill)
        placement = Placement(storage, 0, dense_strides(self.shape))
        return StoredTensor.whole(self.name, self.shape, "float32", placement, self.codes[0].home)

    def _fill(self, start: int, strides: tuple[int, int], out: Array) -> None:
        width = self.shape[-1]
        last = start + sum((size - 1) * stride for size, stride in zip(out.shape, strides, strict=True))
        values = self.rows(range(start // width, last // width + 1)).reshape(-1)[start % width :]
        out.view(np.float32)[...] = as_strided(values, out.shape, [stride * values.itemsize for stride in strides])

    def rows(self, rows: range) -> Array:
        """Of the matrices, one below the other. They multiply the input as it comes, with no factor on it."""
        height, blocks = self.shape[-2], []
        for index in range(rows.start // height, -(-rows.stop // height)):
            own = range(max(rows.start - index * height, 0), min(rows.stop - index * height, height))
            blocks.append(self._turned(index)[own.start : own.stop] if self.turned else self._decode(index, own))
        return np.concatenate(blocks)

    def _turned(self, index: int) -> Array:
        """Each of its rows needs the whole matrix, so a thread keeps the last one."""
        if getattr(_last_turned, "key", None) != (self, index):
            _last_turned.values = np.ascontiguousarray(self._decode(index, range(self.shape[-1])).T)
            _last_turned.key = self, index
        values: Array = _last_turned.values
        return values

    def _decode(self, index: int, outputs: range) -> Array:
        def read(tensor: StoredTensor, each: int) -> Array:
            if self.stored_turned:
                return np.ascontiguousarray(read_tensor(tensor).T)
            return read_tensor(tensor.take(range(top // each, min(-(-bottom // each), tensor.shape[0]))))

        scheme, whole = self.scheme, self.scheme.rows_together
        top, bottom = outputs.start // whole * whole, -(-outputs.stop // whole) * whole
        scales = read(self.scales[index], scheme.block[0]) if self.scales else None
        if scales is not None and scheme.scales_dtype in FLOATS:
            scales = scales.astype(np.float32)
        with np.errstate(all="ignore"):  # whoever reads the values refuses those that are not finite
            values = scheme.decode(read(self.codes[index], scheme.packing[0]), scales, self.tensor_scales[index])
        values = values[outputs.start - top : outputs.stop - top]
        return values if self.pre_scales is None else values * self.pre_scales


def read_scales(tensor: StoredTensor) -> Array:
    scales = read_tensor(tensor).astype(np.float32).reshape(-1)
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise WronglyQuantized(f"{tensor} is not a positive, finite scale", "Quantise the model again.")
    return scales


def find_quantized(
    tensors: Mapping[str, StoredTensor], declared: Callable[[str], Quantization], format: str = "hf"
) -> dict[str, QuantizedWeight]:
    """By the name that each has in 16 bits. `declared` gives what the config says of a module."""
    found = {}
    for name, tensor in tensors.items():
        if tensor.dtype in (FP8, "uint8", "int8") and name.endswith((".weight", "_proj", _GPT_OSS_CODES)):
            weight = name.removesuffix(_GPT_OSS_CODES)
            found[weight] = _Finder(tensors, tensor, weight, format).find(declared(weight.removesuffix(".weight")))
    return found


class _Finder:
    """Collects one weight's tensors, and holds each to the shape that its scheme predicts."""

    def __init__(self, tensors: Mapping[str, StoredTensor], codes: StoredTensor, name: str, format: str) -> None:
        self.tensors, self.codes, self.name, self.format = tensors, codes, name, format
        self.is_gpt_oss = name not in tensors
        self.parts = [name + _GPT_OSS_CODES if self.is_gpt_oss else name]

    def find(self, declared: Quantization) -> QuantizedWeight:
        codes, algorithm = self.codes, (declared.quant_algo or "").upper()
        shape = (*codes.shape[:2], prod(codes.shape[2:])) if self.is_gpt_oss else codes.shape
        if algorithm not in _SCHEMES or len(shape) not in (2, 3) or not prod(shape):
            raise WronglyQuantized(
                f"{codes} is {codes.dtype} {list(codes.shape)}, and its quant_algo is {algorithm or 'null'}",
                f"These can be read: {listing(_SCHEMES, 'and', 20)}.",
            )
        scheme = _SCHEMES[algorithm](declared.group_size or 128, shape[-1])
        if codes.dtype not in (scheme.codes_dtype, "int8"):  # a TensorRT-LLM checkpoint may call any bytes int8
            raise WronglyQuantized(
                f"{codes} is {codes.dtype}", f"Its quant_algo, {algorithm}, has {scheme.codes_dtype}."
            )
        *experts, rows, columns = shape
        stored_turned = bool(experts) and self.format == "hf" and isinstance(scheme, Nvfp4)
        if stored_turned:
            rows, columns = columns, rows
        outputs, inputs, count = rows * scheme.packing[0], columns * scheme.packing[1], prod(experts)
        turned = stored_turned or self.is_gpt_oss
        size = (inputs, outputs) if turned else (outputs, inputs)
        weight = QuantizedWeight(self.name, scheme, (*experts, *size), _matrices(codes, count, shape[-2:]), [])
        weight.turned, weight.stored_turned, weight.parts = turned, stored_turned, self.parts
        if scheme.scales_name:
            blocks = scheme.scales_shape(outputs, inputs)[:: -1 if stored_turned else 1]
            kinds = [_GPT_OSS_SCALES[1:]] if self.is_gpt_oss else [scheme.scales_name, "weight_scale"]
            scales = self._require(kinds, scheme.scales_dtype, (*experts, *blocks))
            weight.scales = _matrices(scales, count, blocks)
        if scheme.tensor_scale_name:
            weight.tensor_scale = self._require([scheme.tensor_scale_name], "float32", (), (count,))
        else:
            self._optional("weight_scale_2", (), (count,))  # W4A8's, which cancels out
        weight.input_scale = self._optional(INPUT_SCALE, (), (count,))
        weight.pre_scale = self._optional(PRE_SCALE, (inputs,))
        return weight

    def _optional(self, kind: str, *shapes: Shape) -> StoredTensor | None:
        is_there = beside(self.name, kind, self.format) in self.tensors
        return self._require([kind], "float32", *shapes) if is_there else None

    def _require(self, kinds: list[str], dtype: str, *shapes: Shape) -> StoredTensor:
        """Under the first of these names that is there. Axes of size 1 do not count."""
        names = [beside(self.name, kind, self.format) for kind in kinds]
        if (name := next((name for name in names if name in self.tensors), None)) is None:
            raise WronglyQuantized(f"{self.codes.home} lacks {names[0]}", "Its config calls for it.")
        tensor = self.tensors[name]
        fits = tensor.dtype == dtype or (tensor.dtype in FLOATS and dtype in FLOATS)
        if not fits or _squeezed(tensor.shape) not in map(_squeezed, shapes):
            raise WronglyQuantized(
                f"{tensor} is {tensor.dtype} {list(tensor.shape)}", f"Its config calls for {dtype} {list(shapes[0])}."
            )
        self.parts.append(name)
        return tensor


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _matrices(tensor: StoredTensor, count: int, shape: Shape) -> list[StoredTensor]:
    storage, start, strides = tensor.chunks[0].source.locate()
    if strides != dense_strides(tensor.shape):
        raise ExportError(f"{tensor} is not stored contiguously", "Save the model again, as safetensors.")
    dtype = "uint8" if DTYPES[tensor.dtype].size == 1 else tensor.dtype
    placements = (Placement(storage, start + index * prod(shape), dense_strides(shape)) for index in range(count))
    return [StoredTensor.whole(tensor.name, shape, dtype, placement, tensor.home) for placement in placements]
