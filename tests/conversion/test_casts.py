import numpy as np
import pytest
import torch

from trtllm_export.base.dtypes import bits_of
from trtllm_export.model.views import Arithmetic
from trtllm_export.stream.casts import convert_bits, largest_magnitude

PLAIN = Arithmetic()


def finite_values(dtype):
    """Every one of a 16-bit type. For float32: those, the midpoints between them, and the midpoints' neighbours."""
    patterns = torch.arange(1 << 16, dtype=torch.int32)
    if dtype == "float32":
        values = torch.cat([(patterns << 16) + low for low in (0, 1, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001)])
    else:
        values = patterns.to(torch.int16)
    values = values.view(getattr(torch, dtype))
    return values[values.isfinite()]


def bits(tensor):
    return tensor.view(torch.uint8).numpy().view(f"<u{tensor.element_size()}")


def converted(values, source, target, arithmetic=PLAIN):
    out = np.empty(len(values), bits_of(target))
    with np.errstate(over="ignore"):
        convert_bits(bits(values), source, target, arithmetic, out)
    return out


@pytest.mark.parametrize("shift", [0.0, 1.0, -1.0])
@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("source", ["bfloat16", "float16", "float32"])
def test_casts_equal_torchs(source, target, shift):
    values = finite_values(source)
    expected = (values.float() + shift if shift else values).to(getattr(torch, target))
    np.testing.assert_array_equal(converted(values, source, target, Arithmetic(shift)), bits(expected))


@pytest.mark.parametrize("source", ["bfloat16", "float32"])
def test_casts_to_float16_equal_torchs_where_few_values_are_tiny(source):
    """As in real weights. Those take another way than all values in order do."""
    values = finite_values(source)
    if source == "float32":  # the ties of float16 that lie between bfloat16's values
        values = torch.cat([values, (values.view(torch.int32) | 0x6000).view(torch.float32)])
    values = values[values.half().isfinite()]
    among_ones = torch.ones(len(values), 40, dtype=values.dtype)
    among_ones[:, 0] = values
    values = among_ones.flatten()
    np.testing.assert_array_equal(converted(values, source, "float16"), bits(values.half()))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("values", [[1, -3, 2], [-1, -2], [0.5, 4], [0], [1, -np.inf], [np.nan, -np.inf], [2, -np.nan]])
def test_the_largest_magnitude_shows_nan_and_infinity(dtype, values):
    tensor = torch.tensor(values, dtype=getattr(torch, dtype))
    np.testing.assert_equal(largest_magnitude(bits(tensor), dtype), np.abs(values).max())
