"""torch.distributed.checkpoint folders: a pickled index, and data files that are runs of torch.save zips."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from trtllm_export.base import limits
from trtllm_export.base.dtypes import DTYPES
from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.storage.blobs import Handle
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.pickles import is_inert, load_pickle, parsing
from trtllm_export.storage.tensors import (
    SMALL_CHUNK,
    Chunk,
    Placement,
    Shape,
    Storage,
    StoredTensor,
    Weights,
    as_shape,
    dense_strides,
)
from trtllm_export.storage.torch_zip import Framing, TorchFile, ends_of

_LOST_INDEX = "It is a hidden file, which `cp *` and some uploads leave behind. Copy the whole folder again."
_framings: dict[tuple[int, Shape, str], Framing | None] = {}  # by length, sizes and dtype


@dataclass(eq=False, slots=True)
class ChunkZip:
    """One chunk's zip, opened when its data is first wanted."""

    file: File  # labelled with the tensor's name
    offset: int
    length: int
    name: str
    sizes: Shape
    dtype: str
    placement: Placement | None = None

    @property
    def unit(self) -> ChunkZip:
        return self

    def framing(self) -> list[File]:
        file = self.file.part(self.offset, self.length)
        if self.length <= SMALL_CHUNK:
            return [file]
        return [] if self.placement else ends_of(file)

    def read_whole(self, handle: Handle, out: memoryview) -> Storage | None:
        """Locate it and fill `out` in one step, if it is like an earlier chunk and `out` is all of it.

        Threads queue for Python after each system call, so with small chunks their number sets the pace.
        """
        framing = _framings.get((self.length, self.sizes, self.dtype))
        if self.placement or not framing or framing.size != len(out) or framing.strides != dense_strides(self.sizes):
            return None
        if placement := framing.read(self.file, self.offset, handle, out):
            self.placement = placement
        return placement.storage if placement else None

    def locate(self) -> Placement:
        if self.placement is None and (framing := _framings.get((self.length, self.sizes, self.dtype))):
            self.placement = framing.locate(self.file, self.offset)
        if self.placement is None:
            file = self.file.part(self.offset, self.length)
            saved = TorchFile(file)
            tensor = saved.tensor(saved.value, self.name)
            if (tensor.shape, tensor.dtype) != (self.sizes, self.dtype):
                found, listed = f"{tensor.dtype} {list(tensor.shape)}", f"{self.dtype} {list(self.sizes)}"
                raise damaged(file, f"A chunk is {found}, where the index says {listed}")
            self.placement = tensor.chunks[0].source.locate()
            _framings[self.length, self.sizes, self.dtype] = saved.framing(self.placement)
        return self.placement


def read_torch_dist(folder: Folder, reason_to_skip: Callable[[str], str | None]) -> Weights:
    index_file = folder.require(".metadata", _LOST_INDEX)
    weights = Weights("torch_dist", {}, [index_file])

    @cache
    def data_file(name: str) -> File:
        weights.files.append(folder.require(name))
        return weights.files[-1]

    @cache
    def labelled(file_name: str, name: str) -> File:
        return replace(data_file(file_name), label=f"{name} in {data_file(file_name)}")

    def span(place: Any, name: str) -> tuple[File, int, int]:
        if place.transform_descriptors:
            raise ExportError(f"{folder} is compressed or encoded", "Save it again without storage extensions.")
        file, (offset, length) = labelled(place.relative_path, name), as_shape((place.offset, place.length))
        if offset + length > file.size:
            file.part(offset, length)  # refuses
        return file, offset, length

    with parsing(index_file, "the index of a torch_dist checkpoint"):
        index = load_pickle(index_file.read(limits.INDEX_BYTES))[0]
        if not is_inert(index, "Metadata"):
            raise TypeError("it holds something else")
        entries = index.state["state_dict_metadata"]
        weights.ignored = {name: reason for name in entries if (reason := reason_to_skip(name))}
        places = {
            (key.fqn, tuple(key.offset or ())): place
            for key, place in index.state["storage_data"].items()
            if key.fqn not in weights.ignored
        }
        for name, entry in entries.items():
            if name in weights.ignored:
                continue
            if is_inert(entry, "BytesStorageMetadata"):
                file, offset, length = span(places[name, ()], name)
                weights.extra_state[name] = file.part(offset, length)
            else:
                shape, dtype = as_shape(entry.state["size"]), _dtype(entry.state["properties"].state, name, folder)
                zeros = (0,) * len(shape)
                chunks: list[Chunk] = []
                for chunk in entry.state["chunks"]:
                    offsets, sizes = as_shape(chunk.offsets), as_shape(chunk.sizes)
                    sizes = chunks[-1].sizes if chunks and chunks[-1].sizes == sizes else sizes  # one copy for all
                    for offset, size, limit in zip(offsets, sizes, shape, strict=True):
                        if offset + size > limit:
                            raise ValueError(f"a chunk of {name} lies outside it")
                    chunks.append(
                        Chunk(offsets, sizes, ChunkZip(*span(places[name, offsets], name), name, sizes, dtype), zeros)
                    )
                weights.tensors[name] = StoredTensor(name, shape, dtype, chunks, folder.label)
    return weights


def _dtype(properties: Any, name: str, folder: Folder) -> str:
    dtype = str((properties["dtype"] if isinstance(properties, dict) else properties[0]).name)
    if dtype not in DTYPES:
        raise ExportError(f"{name} in {folder} has the unsupported type {dtype}")
    return dtype
