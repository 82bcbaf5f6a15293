"""Element types by name. Importing ml_dtypes takes longer than converting a gigabyte, so only `numpy_dtype` does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np


class Dtype(NamedTuple):
    size: int
    safetensors: str
    torch_storage: str | None
    zarr: str | None


FP8 = "float8_e4m3fn"
FP8_MAX = 448.0
FP8_SLACK = 1 + 1 / 16  # clipping by this much loses no more than E4M3's rounding does
FLOATS = ("bfloat16", "float16", "float32")
DTYPES = {
    "bfloat16": Dtype(2, "BF16", "BFloat16Storage", "bfloat16"),
    "float16": Dtype(2, "F16", "HalfStorage", "<f2"),
    "float32": Dtype(4, "F32", "FloatStorage", "<f4"),
    "float64": Dtype(8, "F64", "DoubleStorage", "<f8"),
    FP8: Dtype(1, "F8_E4M3", None, None),
    "bool": Dtype(1, "BOOL", "BoolStorage", "|b1"),
    "uint8": Dtype(1, "U8", "ByteStorage", "|u1"),
    "int8": Dtype(1, "I8", "CharStorage", "|i1"),
    "int16": Dtype(2, "I16", "ShortStorage", "<i2"),
    "int32": Dtype(4, "I32", "IntStorage", "<i4"),
    "int64": Dtype(8, "I64", "LongStorage", "<i8"),
}


def dtype_called(notation: str, spelling: object) -> str | None:
    """Our name for the type that `notation`, a field of Dtype, spells so."""
    return next((name for name, dtype in DTYPES.items() if spelling and getattr(dtype, notation) == spelling), None)


def bits_of(dtype: str) -> str:
    """The unsigned NumPy type in which values of `dtype` are moved."""
    return f"<u{DTYPES[dtype].size}"


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    import numpy as np

    if dtype in ("bfloat16", FP8):
        import ml_dtypes  # noqa: F401 - teaches NumPy these names
    return np.dtype(dtype)
