"""The safetensors header, read and written. The data follows it, tensor after tensor."""

import json
from collections.abc import Iterable
from math import prod
from typing import Any

from trtllm_export.base import limits
from trtllm_export.base.dtypes import DTYPES, dtype_called
from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.storage.documents import check_json_shape
from trtllm_export.storage.files import File
from trtllm_export.storage.pickles import parsing
from trtllm_export.storage.tensors import Placement, Shape, Storage, StoredTensor, as_shape, dense_strides

_ALIGNMENT = 4096  # data that starts on a page is quicker to write and to map


def read_safetensors(file: File) -> dict[str, StoredTensor]:
    return read_safetensors_with_metadata(file)[0]


def read_safetensors_with_metadata(file: File) -> tuple[dict[str, StoredTensor], Any]:
    file.refuse_lfs_pointer()
    length = int.from_bytes(file.part(0, 8).peek(8), "little")
    tensors = {}
    with parsing(file, "a safetensors file"):
        header = file.part(8, length).read(limits.JSON_INDEX_BYTES)
        check_json_shape(header, file, limits.JSON_INDEX_VALUES)
        entries = json.loads(header)
        metadata = entries.pop("__metadata__", None)
        for name, entry in entries.items():
            dtype = dtype_called("safetensors", entry["dtype"])
            if dtype is None:
                raise ExportError(f"{name} in {file} has the unsupported type {entry['dtype']}")
            shape, (start, stop) = as_shape(entry["shape"]), as_shape(entry["data_offsets"])
            if stop - start != prod(shape) * DTYPES[dtype].size:
                raise damaged(file, f"{name} has {stop - start:,} bytes, which do not make {dtype} {list(shape)}")
            placement = Placement(Storage(file.part(8 + length + start, stop - start)), 0, dense_strides(shape))
            tensors[name] = StoredTensor.whole(name, shape, dtype, placement, file)
    return tensors, metadata


def lay_out(tensors: Iterable[tuple[str, str, Shape]]) -> tuple[bytes, dict[str, int]]:
    """The header for tensors given as (name, dtype, shape), and where in the file each one starts."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, position = {}, 0
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -DTYPES[tensor[1]].size):  # keeps each one aligned
        starts[name], position = position, position + prod(shape) * DTYPES[dtype].size
        entries[name] = {"dtype": DTYPES[dtype].safetensors, "shape": shape, "data_offsets": [starts[name], position]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}
