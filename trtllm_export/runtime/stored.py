"""Tensors that stay where they are until asked for: in a safetensors file, or in a source behind a plan."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from trtllm_export.errors import ExportError, damaged
from trtllm_export.storage.files import DiskFolder

if TYPE_CHECKING:
    from trtllm_export.targets.planning import WeightFile

FP8 = torch.float8_e4m3fn
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": FP8, "I8": torch.int8}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for one that no weight has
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


def file_tensors(folder: Path, name: str) -> Tensors:
    file = DiskFolder(folder).require(name, "Copy the whole folder, or convert the model again.")
    file.refuse_lfs_pointer()
    with _opened(file.path) as content:
        views = {key: content.get_slice(key) for key in content.keys()}  # noqa: SIM118
        by_name = {
            key: Stored(tuple(view.get_shape()), _DTYPES.get(view.get_dtype()), partial(_read_file, file.path, key))
            for key, view in views.items()
        }
    return Tensors(file.label, by_name)


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as content:
            yield content
    except SafetensorError as error:
        raise damaged(path, str(error)) from error


def _read_file(path: str, name: str, rows: slice | None) -> torch.Tensor:
    # The file is mapped anew for each tensor: one lasting map would keep every page that was ever read.
    with _opened(path) as content:
        tensor: torch.Tensor = content.get_tensor(name)
    return tensor if rows is None else tensor[rows]


def planned_tensors(label: str, file: "WeightFile") -> Tensors:
    from trtllm_export.stream.memory import read_planned

    def read(tensor: Any, dtype: torch.dtype, rows: slice | None) -> torch.Tensor:
        array = np.ascontiguousarray(read_planned(tensor, rows and range(rows.start, rows.stop)))
        return torch.from_numpy(array.view(np.uint8)).view(dtype)

    by_name = {}
    for name, tensor in file.tensors.items():
        dtype = getattr(torch, str(tensor.dtype))
        by_name[name] = Stored(tuple(tensor.shape), dtype, partial(read, tensor, dtype))
    return Tensors(label, by_name)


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
    return torch.cat([table.read(slice(row, row + 1)).clone() for row in unique.tolist()])[places]


def find_device(name: str) -> torch.device:
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ExportError(
            f"torch cannot use the device {name!r}", str(error).partition("\n")[0], "Try --device cpu."
        ) from error
    return torch.device(name)
