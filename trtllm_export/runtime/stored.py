"""Tensors that stay where they are until asked for: in a safetensors file, or in a source behind a plan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtllm_export.errors import ExportError
from trtllm_export.plan.plan import PlannedTensor, WeightFile
from trtllm_export.storage.files import DiskFolder, Folder
from trtllm_export.storage.reading import read_tensor
from trtllm_export.storage.safetensors import read_safetensors
from trtllm_export.storage.tensors import StoredTensor

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[slice | None], torch.Tensor]  # a range of rows, or everything


class Unloadable(ExportError):
    """The files do not hold the model that their config describes."""


@dataclass(frozen=True)
class Tensors:
    label: str
    by_name: dict[str, Stored]

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def require(self, name: str, *shape: int) -> Stored:
        stored = self.by_name.get(name)
        if stored is None:
            raise Unloadable(f"{self.label} lacks {name}", "Its config calls for it. Convert the model again.")
        if shape and stored.shape != shape:
            raise Unloadable(
                f"{self.label}: {name} has the shape {list(stored.shape)}",
                f"Its config calls for {list(shape)}. Convert the model again.",
            )
        return stored


def file_tensors(folder: Path | Folder, name: str) -> Tensors:
    holder = DiskFolder(folder) if isinstance(folder, Path) else folder
    file = holder.require(name, "Copy the whole folder, or convert the model again.")

    def read(tensor: StoredTensor, rows: range | None) -> NDArray[Any]:
        return read_tensor(tensor if rows is None else tensor.take(rows))

    return Tensors(file.label, {name: _lazy(tensor, read) for name, tensor in read_safetensors(file).items()})


def planned_tensors(label: str, file: WeightFile) -> Tensors:
    from trtllm_export.stream.memory import read_planned

    return Tensors(label, {name: _lazy(tensor, read_planned) for name, tensor in file.tensors.items()})


def _lazy(tensor: StoredTensor | PlannedTensor, read: Callable[[Any, range | None], NDArray[Any]]) -> Stored:
    dtype = getattr(torch, tensor.dtype)

    def read_rows(rows: slice | None) -> torch.Tensor:
        array = read(tensor, rows and range(rows.start, rows.stop))
        return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).view(array.shape)

    return Stored(tensor.shape, dtype, read_rows)


def joined(pieces: list[Stored], axis: int = 0) -> Stored:
    """Pieces of equal shape, seen as one tensor."""
    first = pieces[0]
    if len(pieces) == 1:
        return first
    shape = tuple(size * len(pieces) if index == axis else size for index, size in enumerate(first.shape))

    def read(rows: slice | None) -> torch.Tensor:
        if axis or rows is None:
            return torch.cat([piece.read(rows) for piece in pieces], axis)
        share = first.shape[0]
        spans = [(max(rows.start - at, 0), min(rows.stop - at, share)) for at in range(0, shape[0], share)]
        return torch.cat(
            [piece.read(slice(*span)) for piece, span in zip(pieces, spans, strict=True) if span[0] < span[1]]
        )

    return Stored(shape, first.dtype, read)


def row_blocks(rows: int, width: int, values: int = 1 << 21) -> Iterator[slice]:
    step = max(values // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def look_up(table: Stored, ids: torch.Tensor) -> torch.Tensor:
    """Rows of a table, without reading the rest."""
    unique, places = ids.cpu().unique(return_inverse=True)
    return torch.cat([table.read(slice(row, row + 1)) for row in unique.tolist()])[places]


def find_device(name: str) -> torch.device:
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ExportError(
            f"torch cannot use the device {name!r}", str(error).partition("\n")[0], "Try --device cpu."
        ) from error
    return torch.device(name)
