"""One class for each way to store a linear's [outputs, inputs] matrix in few bits.

Every scale multiplies on the way back: real = the code's value x its block's scale x the tensor's scale.
Arrays of codes and of one-byte scales are uint8, whatever dtype a file gives them.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from trtllm_export.base.dtypes import FP8
from trtllm_export.quant.grids import E2M1, E4M3, INT4, Grid
from trtllm_export.storage.reading import Array

Matrix = tuple[int, int]  # rows and columns
SMALLEST_SCALE = 2.0**-40  # of a block of zeros, for which any scale is right


@dataclass(frozen=True)
class Scheme:
    algorithm: ClassVar[str]  # TensorRT-LLM's quant_algo
    grid: ClassVar[Grid]
    codes_dtype: ClassVar[str] = FP8
    packing: ClassVar[Matrix] = (1, 1)  # the values in one byte; the even index has the low bits
    scales_dtype: ClassVar[str] = "float32"
    # What a Hugging Face folder calls the blocks' scales and the tensor's. None if the scheme has no such scale.
    scales_name: ClassVar[str | None] = "weight_scale"
    tensor_scale_name: ClassVar[str | None] = None
    has_input_scale: ClassVar[bool] = False  # kernels round inputs as the weights are, under a calibrated scale
    has_pre_scale: ClassVar[bool] = False  # kernels multiply each input channel by a stored factor
    span: ClassVar[float] = 1.0  # the largest magnitude that a tensor's scale of 1 can hold

    block: Matrix = (1, 1)  # the values that share a scale

    @property
    def rows_together(self) -> int:
        """That share a byte or a scale, and so are not encoded or decoded apart."""
        return max(self.block[0], self.packing[0])

    def codes_shape(self, rows: int, columns: int) -> Matrix:
        return rows // self.packing[0], columns // self.packing[1]

    def scales_shape(self, rows: int, columns: int) -> Matrix:
        return -(-rows // self.block[0]), -(-columns // self.block[1])

    def tensor_scale(self, peak: float) -> float:
        """For weights or inputs whose largest magnitude is `peak`."""
        return float(np.float32(max(peak / self.span, SMALLEST_SCALE)))

    def scales(self, values: Array, tensor_scale: float = 1.0) -> Array | None:
        """As they are stored. Each takes its block's largest magnitude to the end of the grid."""
        if not self.scales_name:
            return None
        bits = self._blocks(values).view(np.int32)  # magnitudes order as their bits do
        positive, negative = bits.max(1), bits.view(np.uint32).max(1).view(np.int32) & 0x7FFFFFFF
        peaks: Array = np.maximum(positive, negative).max(-1).view(np.float32)
        return self.encode_scales(peaks / np.float32(self.grid.highest * tensor_scale))

    def encode_scales(self, scales: Array) -> Array:
        stored: Array = np.maximum(scales, np.float32(SMALLEST_SCALE))
        return stored

    def decode_scales(self, stored: Array) -> Array:
        return stored

    def encode(self, values: Array, scales: Array | None, tensor_scale: float = 1.0) -> Array:
        """The packed codes of the nearest values that the scales allow."""
        on_grid = self._scaled(np.divide, values, scales, tensor_scale)
        return self.pack(on_grid)

    def pack(self, on_grid: Array) -> Array:
        codes = self.grid.encode(on_grid)
        if self.packing == (1, 1):
            return codes
        low, high = (codes[0::2], codes[1::2]) if self.packing[0] == 2 else (codes[:, 0::2], codes[:, 1::2])
        packed: Array = low | (high << 4)
        return packed

    def decode(self, codes: Array, scales: Array | None, tensor_scale: float = 1.0) -> Array:
        if self.packing != (1, 1):
            nibbles = np.stack([codes & 15, codes >> 4], 1 if self.packing[0] == 2 else 2)
            codes = nibbles.reshape(len(codes) * self.packing[0], -1)
        return self._scaled(np.multiply, self.grid.decode(codes), scales, tensor_scale)

    def _scaled(self, operation: np.ufunc, values: Array, scales: Array | None, tensor_scale: float) -> Array:
        if scales is None:
            return np.asarray(operation(values, np.float32(tensor_scale)))
        blocks, steps = self._blocks(values), self.decode_scales(scales) * np.float32(tensor_scale)
        result = np.asarray(operation(blocks, steps[:, None, :, None])).reshape(len(blocks) * self.block[0], -1)
        return result[: values.shape[0], : values.shape[1]]

    def _blocks(self, values: Array) -> Array:
        """[blocks down, rows of one, blocks across, columns of one], with zeros to fill the last ones."""
        (down, across), (rows, columns) = self.scales_shape(*values.shape), self.block
        if values.shape != (down * rows, across * columns):
            values = np.pad(values, [(0, down * rows - values.shape[0]), (0, across * columns - values.shape[1])])
        return np.ascontiguousarray(values).reshape(down, rows, across, columns)


@dataclass(frozen=True)
class Fp8(Scheme):
    algorithm = "FP8"
    grid = E4M3
    scales_name = None
    tensor_scale_name = "weight_scale"
    has_input_scale = True
    span = E4M3.highest


@dataclass(frozen=True)
class Fp8Rows(Scheme):
    """Its block is a whole row. Kernels scale each token of the input by itself."""

    algorithm = "FP8_PER_CHANNEL_PER_TOKEN"
    grid = E4M3


@dataclass(frozen=True)
class Fp8Block(Scheme):
    """DeepSeek's. Kernels scale each 128 values of the input by themselves."""

    algorithm = "FP8_BLOCK_SCALES"
    grid = E4M3
    scales_name = "weight_scale_inv"  # it multiplies all the same

    block: Matrix = (128, 128)


@dataclass(frozen=True)
class Nvfp4(Scheme):
    algorithm = "NVFP4"
    grid = E2M1
    codes_dtype = "uint8"
    packing = (1, 2)
    scales_dtype = FP8
    tensor_scale_name = "weight_scale_2"
    has_input_scale = True
    span = E2M1.highest * E4M3.highest

    block: Matrix = (1, 16)

    def encode_scales(self, scales: Array) -> Array:
        stored: Array = np.maximum(E4M3.encode(scales), 1)
        return stored

    def decode_scales(self, stored: Array) -> Array:
        return E4M3.decode(stored)


@dataclass(frozen=True)
class Mxfp4(Scheme):
    """Its scales are powers of two."""

    algorithm = "MXFP4"
    grid = E2M1
    codes_dtype = "uint8"
    packing = (1, 2)
    scales_dtype = "uint8"

    block: Matrix = (1, 32)

    def encode_scales(self, scales: Array) -> Array:
        stored: Array = (np.ceil(np.log2(super().encode_scales(scales))) + 127).astype(np.uint8)
        return stored

    def decode_scales(self, stored: Array) -> Array:
        scales: Array = np.ldexp(np.float32(1), stored.astype(np.int32) - 127)
        return scales


INT4_TRIAL_STEP = 0.05  # `--method gptq` shrinks the scale that just holds a block by multiples of this


@dataclass(frozen=True)
class Int4(Scheme):
    """Weights only, with no zero point."""

    algorithm = "W4A16_AWQ"
    grid = INT4
    codes_dtype = "uint8"
    packing = (2, 1)
    has_pre_scale = True

    block: Matrix = (1, 128)
