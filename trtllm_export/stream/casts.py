"""Arithmetic and casts on raw bits. Every rounding is to nearest, ties to even, as in torch."""

import struct
from functools import lru_cache

import numpy as np

from trtllm_export.base.dtypes import FLOATS, bits_of
from trtllm_export.model.views import Arithmetic
from trtllm_export.storage.reading import Array
from trtllm_export.stream.buffers import buffer

_PLAIN = Arithmetic()
_LOOKUP_STEP = 1 << 17  # `take` widens its indices to 64 bits; this many still fit the cache
_CAST_STEP = 1 << 19  # values. With fewer, threads wait on each other's Python; with more, on memory
_LEAST_NORMAL_FLOAT16 = 0x38800000  # as a float32's bits
_GROUP = 8  # values whose flags make one 64-bit word, so that the few that are set are found quickly


def largest_magnitude(bits: Array, dtype: str) -> float:
    """NaN or infinity if any value is. Floats order as their bits do, so two integer maxima tell it."""
    if dtype not in FLOATS:
        return 0.0
    flat = bits.reshape(-1)
    sign = 1 << (8 * bits.itemsize - 1)
    positive = int(np.maximum.reduce(flat.view(f"<i{bits.itemsize}")))
    largest = max(positive, int(np.maximum.reduce(flat)) & (sign - 1))
    if dtype == "float16":
        return float(struct.unpack("<e", largest.to_bytes(2, "little"))[0])
    return float(struct.unpack("<f", (largest << 16 if dtype == "bfloat16" else largest).to_bytes(4, "little"))[0])


def is_copy(source: str, target: str, arithmetic: Arithmetic) -> bool:
    """Codes and one-byte scales are never cast."""
    return source not in FLOATS or (source == target and arithmetic == _PLAIN)


def convert_bits(bits: Array, source: str, target: str, arithmetic: Arithmetic, out: Array) -> None:
    """Both arrays are contiguous. Overflow is the caller's to rule out."""
    bits, out = bits.reshape(-1), out.reshape(-1)
    for start in range(0, bits.size, _CAST_STEP):
        _convert(bits[start : start + _CAST_STEP], source, target, arithmetic, out[start : start + _CAST_STEP])


def _convert(bits: Array, source: str, target: str, arithmetic: Arithmetic, out: Array) -> None:
    if (source, target, arithmetic) == ("bfloat16", "float32", _PLAIN):
        out[...] = bits
        out <<= 16
    elif source != "float16" and (target, arithmetic) == ("float16", _PLAIN) and bits.size % _GROUP == 0:
        _to_float16(bits, source, out)
    else:
        _convert_any(bits, source, target, arithmetic, out)


def _convert_any(bits: Array, source: str, target: str, arithmetic: Arithmetic, out: Array) -> None:
    if bits.itemsize == 2:
        look_up(_lookup_table(source, target, arithmetic), bits, out)
    else:
        _encode(_compute(bits.view(np.float32), arithmetic), target, out)


def _to_float16(bits: Array, source: str, out: Array) -> None:
    """Whole-array integer steps, which beat NumPy's cast and a table. Groups with a subnormal result need those."""
    width = 8 * bits.itemsize
    magnitudes = np.bitwise_and(bits, (1 << (width - 1)) - 1, out=buffer("magnitudes", bits.shape, source))
    is_subnormal = magnitudes < (_LEAST_NORMAL_FLOAT16 >> (32 - width))
    groups = np.flatnonzero(is_subnormal.view(np.uint64) != 0)
    if len(groups) * _GROUP > bits.size // 4:  # as in a pruned model
        _convert_any(bits, source, "float16", _PLAIN, out)
        return
    signs = buffer("signs", bits.shape, "float16")
    if source == "bfloat16":
        np.multiply(magnitudes, 8, out=out)  # three more bits of mantissa
        np.bitwise_and(bits, 0x8000, out=signs)
    else:
        out[...] = _drop_bits(magnitudes, 13)
        signs[...] = np.right_shift(bits, 16, out=magnitudes)
        signs &= 0x8000
    out -= ((127 - 15) << 10) & 0xFFFF  # from float32's exponent bias to float16's, in the 16 bits that are kept
    out |= signs
    redone = np.empty(len(groups) * _GROUP, out.dtype)
    _convert_any(bits.reshape(-1, _GROUP).take(groups, 0).reshape(-1), source, "float16", _PLAIN, redone)
    out.view(f"V{2 * _GROUP}")[groups] = redone.view(f"V{2 * _GROUP}")


def look_up(table: Array, bits: Array, out: Array | None = None) -> Array:
    """Both arrays are contiguous."""
    out = np.empty(bits.shape, table.dtype) if out is None else out
    indices, results = bits.reshape(-1), out.reshape(-1)
    for start in range(0, bits.size, _LOOKUP_STEP):
        table.take(indices[start : start + _LOOKUP_STEP], out=results[start : start + _LOOKUP_STEP], mode="wrap")
    return out


def every_value(dtype: str) -> Array:
    """The 65,536 that a 16-bit float can hold, by their bits, in float32."""
    patterns = np.arange(1 << 16, dtype=np.uint32)
    values = (patterns << 16).view(np.float32) if dtype == "bfloat16" else patterns.astype("<u2").view(np.float16)
    return values.astype(np.float32)


@lru_cache(maxsize=32)
def _lookup_table(source: str, target: str, arithmetic: Arithmetic) -> Array:
    table = np.empty(1 << 16, bits_of(target))
    with np.errstate(all="ignore"):
        _encode(_compute(every_value(source), arithmetic), target, table)
    return table


def _compute(values: Array, arithmetic: Arithmetic) -> Array:
    if arithmetic.shift:
        values = values + np.float32(arithmetic.shift)
    return values * np.float32(arithmetic.scale) if arithmetic.scale != 1 else values


def _encode(values: Array, target: str, out: Array) -> None:
    if target == "bfloat16":
        out[...] = _drop_bits(values.view(np.uint32), 16)
    else:
        out.view(target)[...] = values


def _drop_bits(bits: Array, count: int) -> Array:
    rounded: Array = np.right_shift(bits, count, out=buffer("rounded", bits.shape, "float32"))
    rounded &= 1
    rounded += bits
    rounded += (1 << (count - 1)) - 1
    rounded >>= count
    return rounded
