"""The number formats, against ml_dtypes and against bytes that were worked out by hand."""

import ml_dtypes
import numpy as np
import pytest

from trtllm_export.quant.grids import E2M1, E4M3, INT4
from trtllm_export.quant.schemes import Fp8, Fp8Block, Fp8Rows, Int4, Mxfp4, Nvfp4


def around_every_tie():
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.concatenate([upper + lower for lower in (0, 1, 0x8000, 0xFFFF)]).view(np.float32)
    return values[np.isfinite(values)]


@pytest.mark.parametrize(("grid", "dtype"), [(E4M3, "float8_e4m3fn"), (E2M1, "float4_e2m1fn")])
def test_small_floats_round_to_even_and_saturate(grid, dtype):
    values = around_every_tie()
    expected = values.clip(grid.lowest, grid.highest).astype(getattr(ml_dtypes, dtype))
    np.testing.assert_array_equal(grid.encode(values), expected.view(np.uint8))
    np.testing.assert_array_equal(grid.decode(expected.view(np.uint8)), expected.astype(np.float32))


def test_integers_are_in_twos_complement():
    values = around_every_tie()
    expected = values.clip(-8, 7).round().astype(np.int8)
    np.testing.assert_array_equal(INT4.encode(values), expected.view(np.uint8) & 15)
    np.testing.assert_array_equal(INT4.decode(INT4.encode(values)), expected)


def test_fp4_pairs_inputs_with_the_even_one_low():
    values = np.array([[3, -0.25, 0.75, -2] + [0] * 12], np.float32)
    scales = Nvfp4().scales(values, 0.25)
    assert scales.tolist() == [[0x40]]  # 2 in E4M3
    assert Nvfp4().encode(values, scales, 0.25).tolist() == [[0x97, 0xE3] + [0] * 6]


def test_int4_pairs_outputs_with_the_even_one_low():
    scheme, values = Int4((1, 2)), np.array([[7, -1], [-14, 4]], np.float32)
    assert scheme.scales(values).tolist() == [[1], [2]]
    assert scheme.encode(values, scheme.scales(values)).tolist() == [[0x97, 0x2F]]


@pytest.mark.parametrize(
    ("scheme", "columns", "loss"),
    [
        (Fp8(), 50, 0.03),
        (Fp8Rows((1, 50)), 50, 0.03),
        (Fp8Block(), 200, 0.03),
        (Nvfp4(), 64, 0.1),
        (Mxfp4(), 64, 0.13),
        (Int4((1, 64)), 128, 0.12),
    ],
)
def test_a_scheme_predicts_its_shapes_and_decodes_what_it_encodes(scheme, columns, loss):
    values = np.random.default_rng(0).standard_normal((130, columns), np.float32)
    values[128:] = 0
    tensor_scale = scheme.tensor_scale(np.abs(values).max()) if scheme.tensor_scale_name else 1.0
    scales = scheme.scales(values, tensor_scale)
    codes = scheme.encode(values, scales, tensor_scale)
    assert codes.shape == scheme.codes_shape(*values.shape)
    assert scales is None or scales.shape == scheme.scales_shape(*values.shape)
    decoded = scheme.decode(codes, scales, tensor_scale)
    assert loss / 2 < np.linalg.norm(decoded - values) / np.linalg.norm(values) < loss
    assert not decoded[128:].any()
