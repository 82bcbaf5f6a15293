"""A transformers model as torch.distributed.checkpoint saves it: each rank's part of each tensor, never joined."""

import json
import re

from trtllm_export.base.errors import damaged
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.pickles import parsing
from trtllm_export.storage.safetensors import read_safetensors_with_metadata
from trtllm_export.storage.tensors import Chunk, Shape, StoredTensor, Weights, as_shape

SHARD_FILE = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")


def shard_files(folder: Folder) -> list[File]:
    return [folder.require(name) for name in folder.names() if SHARD_FILE.fullmatch(name)]


def read_shards(files: list[File], home: Folder) -> Weights:
    """No file states a tensor's whole shape. If one is lost, a tensor has a gap or is smaller than the config says."""
    dtypes: dict[str, str] = {}
    chunks: dict[str, dict[Shape, Chunk]] = {}  # by their offsets, since ranks may save copies
    for file in files:
        parts, metadata = read_safetensors_with_metadata(file)
        with parsing(file, "a shard of a distributed checkpoint"):
            places = json.loads(metadata["DCP_SHARDING_INFO"])
            for name, part in parts.items():
                offsets, others = as_shape(places[name]["saved_offsets"]), chunks.setdefault(name, {})
                axes = {len(offsets), len(part.shape), len(next(iter(others), offsets))}
                if dtypes.setdefault(name, part.dtype) != part.dtype or len(axes) > 1:
                    raise damaged(file, f"Its part of {name} does not fit the other shards'")
                if all(part.shape) or not others:
                    others[offsets] = part.chunks[0]._replace(offsets=offsets)
    tensors = {}
    for name, by_offsets in chunks.items():
        ends = (map(sum, zip(chunk.offsets, chunk.sizes, strict=True)) for chunk in by_offsets.values())
        shape = tuple(map(max, zip(*ends, strict=True)))
        tensors[name] = StoredTensor(name, shape, dtypes[name], list(by_offsets.values()), home.label)
    return Weights("safetensors shards", tensors, files)
