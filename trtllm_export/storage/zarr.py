"""The uncompressed zarr (version 2) arrays that Megatron wrote: a folder for each tensor, a file for each chunk."""

from collections.abc import Callable
from itertools import product
from math import prod

from trtllm_export.base.dtypes import DTYPES, dtype_called
from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.storage.documents import read_json
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.pickles import parsing
from trtllm_export.storage.remote import RemoteFolder, prefetched
from trtllm_export.storage.requests import concurrently
from trtllm_export.storage.tensors import Chunk, Placement, Storage, StoredTensor, Weights, as_shape, dense_strides

_PLAIN = {"zarr_format": 2, "compressor": None, "filters": None, "order": "C", "dimension_separator": "."}
_PREFETCH_BYTES = 8 << 20


def read_zarr(folder: Folder, reason_to_skip: Callable[[str], str | None]) -> Weights:
    arrays = {name: array for name in folder.names() if not name.startswith(".") and (array := folder.folder(name))}
    weights = Weights("zarr", {}, [])
    weights.ignored = {name: reason for name in arrays if (reason := reason_to_skip(name))}
    arrays = {name: array for name, array in arrays.items() if name not in weights.ignored}
    concurrently(RemoteFolder.names, [array for array in arrays.values() if isinstance(array, RemoteFolder)])
    with prefetched(filter(None, (array.file(".zarray") for array in arrays.values())), _PREFETCH_BYTES):
        for name, array in arrays.items():
            if name.endswith("_extra_state"):
                shards = (shard for shard in array.names() if shard.endswith(".pt"))
                weights.extra_state |= {f"{name}/{it.removesuffix('.pt')}": array.require(it) for it in shards}
            else:
                weights.tensors[name] = _read_array(array, name, folder, weights.files)
    return weights


def _read_array(array: Folder, name: str, home: Folder, files: list[File]) -> StoredTensor:
    description = array.require(".zarray", "It is a hidden file, which some copies leave behind. Copy it again.")
    fields = read_json(description)
    dtype = dtype_called("zarr", fields.get("dtype"))
    unusual = [key for key, plain in _PLAIN.items() if fields.get(key, plain) != plain]
    if unusual or dtype is None:
        key = unusual[0] if unusual else "dtype"
        raise ExportError(f"{description} has the unsupported {key} {fields.get(key)}", "NeMo writes no such arrays.")
    chunks = []
    with parsing(description, "the description of a zarr array"):
        shape, steps = as_shape(fields["shape"]), as_shape(fields["chunks"])
        strides, expected = dense_strides(steps), prod(steps) * DTYPES[dtype].size
        counts = [-(-size // step) for size, step in zip(shape, steps, strict=True)]
        if max([prod(counts), *counts]) > (present := len(array.names())):
            raise damaged(array, f"It should hold {prod(counts):,} chunks, but holds {present - 1:,}")
        for cell in product(*map(range, counts)):
            file = array.require(".".join(map(str, cell)) or "0")
            if file.size != expected:
                file.refuse_lfs_pointer()
                raise damaged(file, f"It has {file.size:,} bytes instead of {expected:,}")
            files.append(file)
            offsets = tuple(index * step for index, step in zip(cell, steps, strict=True))
            sizes = tuple(min(step, size - offset) for step, size, offset in zip(steps, shape, offsets, strict=True))
            chunks.append(Chunk(offsets, sizes, Placement(Storage(file), 0, strides), (0,) * len(shape)))
    return StoredTensor(name, shape, dtype, chunks, home.label)
