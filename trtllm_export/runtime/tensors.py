"""Tensors that stay where they are until asked for: in a weight file, or in a source behind a plan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trtllm_export.base.errors import ExportError
from trtllm_export.model.views import Arithmetic
from trtllm_export.quant.declared import Quantization
from trtllm_export.quant.schemes import Fp8
from trtllm_export.runtime.errors import Unloadable
from trtllm_export.sources.quantized import QuantizedWeight, find_quantized
from trtllm_export.storage.files import DiskFolder, Folder
from trtllm_export.storage.reading import read_tensor
from trtllm_export.storage.safetensors import read_safetensors
from trtllm_export.storage.tensors import Placement, StoredTensor, dense_strides
from trtllm_export.targets.plan import PlannedTensor, WeightFile

FP8 = torch.float8_e4m3fn
BLOCK_VALUES = 1 << 20  # worked on at once, so that they stay in the CPU's cache


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """All axes but the last count as rows, so stacked experts lie one below the other. A vector is one column."""
    return (prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (prod(shape), 1)


@dataclass(eq=False)
class LazyTensor:
    """One stored tensor, read by the rows of `as_matrix`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[range], Tensor]  # the rows as they are stored
    rank: int | None = None
    computed: bool = False  # from a source's values, in float32, so it has not been rounded as a stored tensor has
    quantized: QuantizedWeight | None = None  # from which its float32 values are decoded
    scale: float | None = None  # if that is FP8 under one scale
    decode: Callable[[Tensor], Tensor] | None = None  # from stored rows to the values that a kernel computes with
    stand_in: Callable[[range], Tensor] | None = None  # other values to compute with, for as long as it is set

    @property
    def rows(self) -> range:
        return range(as_matrix(self.shape)[0])

    def whole(self) -> Tensor:
        return self.read(self.rows).view(self.shape)

    def own_values(self, rows: range) -> Tensor:
        return self.decode(self.read(rows)) if self.decode else self.read(rows)

    def values(self, rows: range) -> Tensor:
        return self.stand_in(rows) if self.stand_in else self.own_values(rows)

    def unstacked(self) -> list["LazyTensor"]:
        """The matrices of stacked experts."""
        count, height, width = self.shape

        def read(top: int, rows: range) -> Tensor:
            return self.read(shifted(rows, top))

        return [
            replace(
                self, shape=(height, width), read=partial(read, index * height), scale=_fp8_scale(self.quantized, index)
            )
            for index in range(count)
        ]


@dataclass(frozen=True)
class Tensors:
    label: str
    by_name: dict[str, LazyTensor]

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def require(self, name: str, *shape: int) -> LazyTensor:
        tensor = self.by_name.get(name)
        if tensor is None:
            raise Unloadable(f"{self.label} lacks {name}", "Its config calls for it. Convert the model again.")
        if shape and tensor.shape != shape:
            raise Unloadable(
                f"{self.label}: {name} has the shape {list(tensor.shape)}",
                f"Its config calls for {list(shape)}. Convert the model again.",
            )
        return tensor

    def scales(self, name: str, *shape: int) -> Tensor:
        scales = self.require(name, *shape).whole().float()
        if not (scales.isfinite() & (scales > 0)).all():
            raise Unloadable(f"{self.label}: {name} is not a positive, finite scale", "Quantise the model again.")
        return scales

    def largest_scale(self, names: list[str]) -> float:
        return max(self.scales(name).max().item() for name in names)


def file_tensors(
    folder: Path | Folder, name: str, rank: int | None = None, declared: Quantization | None = None
) -> Tensors:
    holder = DiskFolder(folder) if isinstance(folder, Path) else folder
    file = holder.require(name, "Copy the whole folder, or convert the model again.")
    tensors = read_safetensors(file)
    quantized = find_quantized(tensors, lambda _: declared, "trtllm") if declared else {}
    return stored_tensors(file.label, tensors, quantized, rank)


def stored_tensors(
    label: str, tensors: dict[str, StoredTensor], quantized: dict[str, QuantizedWeight], rank: int | None = None
) -> Tensors:
    """Each of the `quantized` weights takes the place of its codes and scales."""
    parts = {name for weight in quantized.values() for name in weight.parts}
    by_name = {
        name: LazyTensor(name, tensor.shape, getattr(torch, tensor.dtype), partial(_read_stored, tensor), rank)
        for name, tensor in tensors.items()
        if name not in parts
    }
    for name, weight in quantized.items():
        read, scale = partial(_read_quantized, weight), _fp8_scale(weight, 0)
        by_name[name] = LazyTensor(name, weight.shape, torch.float32, read, rank, quantized=weight, scale=scale)
    return Tensors(label, by_name)


def _fp8_scale(weight: QuantizedWeight | None, expert: int) -> float | None:
    return float(weight.tensor_scales[expert]) if weight and isinstance(weight.scheme, Fp8) else None


def _read_quantized(weight: QuantizedWeight, rows: range) -> Tensor:
    return torch.from_numpy(weight.rows(rows))


def _read_stored(tensor: StoredTensor, rows: range) -> Tensor:
    (chunk,), shape = tensor.chunks, as_matrix(tensor.shape)
    storage, start, strides = chunk.source.locate()
    if strides == dense_strides(tensor.shape):
        placement = Placement(storage, start, dense_strides(shape))
        tensor = StoredTensor.whole(tensor.name, shape, tensor.dtype, placement, tensor.home)
    if len(tensor.shape) == 2:
        return _as_torch(read_tensor(tensor.take(rows)), tensor.dtype)
    return _as_torch(read_tensor(tensor).reshape(shape)[rows.start : rows.stop], tensor.dtype)


def planned_tensors(label: str, files: list[WeightFile], exact: bool = False) -> Tensors:
    """With `exact`, nothing is rounded: a tensor keeps its source's dtype, or is float32 if it has to be computed."""
    by_name = {}
    for name, tensor in (item for file in files for item in file.tensors.items()):
        dtype, computed = tensor.dtype, False
        if exact:
            parts = tensor.content.parts
            computed = any(part.update or part.arithmetic != Arithmetic() for part in parts)
            dtypes = {part.tensor.dtype for part in parts}
            dtype = dtypes.pop() if len(dtypes) == 1 and not computed else "float32"
        matrix = PlannedTensor(as_matrix(tensor.shape), dtype, tensor.content)
        read = partial(_read_planned, matrix)
        by_name[name] = LazyTensor(name, tensor.shape, getattr(torch, dtype), read, computed=computed)
    return Tensors(label, by_name)


def _read_planned(tensor: PlannedTensor, rows: range) -> Tensor:
    from trtllm_export.stream.memory import read_planned_bits

    return _as_torch(read_planned_bits(tensor, rows), tensor.dtype)


def _as_torch(array: NDArray[Any], dtype: str) -> Tensor:
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(getattr(torch, dtype)).view(array.shape)


def shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


def as_slice(rows: range, origin: int = 0) -> slice:
    """The place of `rows` in a block that begins at `origin`."""
    return slice(rows.start - origin, rows.stop - origin, rows.step)


def row_blocks(rows: range, width: int, values: int = BLOCK_VALUES) -> Iterator[range]:
    step = max(values // max(width, 1), 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def find_device(name: str) -> torch.device:
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ExportError(
            f"torch cannot use the device {name!r}", str(error).partition("\n")[0], "Try --device cpu."
        ) from error
    return torch.device(name)
