"""The values that a few bits can hold, and the way between them and float32."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trtllm_export.storage.reading import Array

_STEP = 1 << 17  # values at once: `take` widens its indices to 64 bits, and this many still fit the cache


@dataclass(frozen=True)
class Grid:
    """A small float: a sign bit, an exponent and a mantissa. It has no infinity, so rounding saturates."""

    bits: int
    mantissa_bits: int
    smallest_normal: float  # below it the values are evenly spaced
    highest: float

    @property
    def lowest(self) -> float:
        return -self.highest

    @cached_property
    def values(self) -> Array:
        """By code. One that means no number has NaN."""
        exponent, mantissa = np.divmod(np.arange(1 << (self.bits - 1)), 1 << self.mantissa_bits)
        fraction = mantissa / (1 << self.mantissa_bits)
        sizes = self.smallest_normal * np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 1), fraction)
        sizes[sizes > self.highest] = np.nan
        return np.concatenate([sizes, -sizes]).astype(np.float32)

    @cached_property
    def _nearest_codes(self) -> Array:
        """For each value that the upper half of a float32 can hold."""
        codes = np.flatnonzero(~np.isnan(self.values))
        codes = codes[np.lexsort((-codes, self.values[codes]))]  # -0 comes before 0
        midpoints = (self.values[codes[1:]] + self.values[codes[:-1]]) / 2
        wanted = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
        below, above = codes[midpoints.searchsorted(wanted, "left")], codes[midpoints.searchsorted(wanted, "right")]
        nearest: Array = np.where(above % 2, below, above).astype(np.uint8)
        nearest[0x8000] = nearest[0x8001]  # -0 keeps its sign
        return nearest

    def encode(self, values: Array) -> Array:
        """The code of the nearest value, with ties to even."""
        bits, codes = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint32), np.empty(values.size, "u1")
        for start in range(0, bits.size, _STEP):
            block = bits[start : start + _STEP]
            # Any bit of the lower half sets the last of the upper half, so that no near miss passes for a tie.
            upper = block & 0xFFFF
            upper += 0xFFFF
            upper |= block
            upper >>= 16
            self._nearest_codes.take(upper, out=codes[start : start + _STEP], mode="wrap")
        return codes.reshape(values.shape)

    def decode(self, codes: Array) -> Array:
        return self.values.take(codes, mode="wrap")


class IntegerGrid(Grid):
    """Two's complement."""

    @property
    def lowest(self) -> float:
        return -self.highest - 1

    @cached_property
    def values(self) -> Array:
        return np.roll(np.arange(self.lowest, self.highest + 1, dtype=np.float32), 1 << (self.bits - 1))


E4M3 = Grid(bits=8, mantissa_bits=3, smallest_normal=2.0**-6, highest=448.0)
E2M1 = Grid(bits=4, mantissa_bits=1, smallest_normal=1.0, highest=6.0)
INT4 = IntegerGrid(bits=4, mantissa_bits=3, smallest_normal=8.0, highest=7.0)
