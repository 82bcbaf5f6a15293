"""The weight files of a Hugging Face folder, chosen as transformers chooses them."""

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import File, Folder, read_each
from trtllm_export.storage.pickles import parsing
from trtllm_export.storage.safetensors import read_safetensors
from trtllm_export.storage.tensors import StoredTensor, Weights
from trtllm_export.storage.torch_zip import TorchFile

_INDEX = ".index.json"
USUAL_FILES = ("model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}")


def weight_files(folder: Folder, stated: str | None = None) -> list[File]:
    """`stated` is the config's `transformers_weights`, which names the file or the index."""
    name = stated or next(filter(folder.file, USUAL_FILES), None)
    if name is None or not name.endswith(_INDEX):
        return [folder.require(name)] if name else []
    index = folder.require(name)
    shards = read_json(index, limits.INDEX_BYTES).get("weight_map")
    names = typed(shards, dict[str, str], f"{index} is not an index of weight files").values()
    return [folder.require(shard) for shard in sorted(set(names))]


def read_hf_weights(folder: Folder, stated: str | None = None) -> Weights:
    if not (files := weight_files(folder, stated)):
        raise ExportError(
            f"{folder} has a config.json but no weights", "Expected model.safetensors or pytorch_model.bin."
        )
    is_safetensors = str(files[0]).endswith(".safetensors")
    weights = Weights("safetensors" if is_safetensors else "torch", {}, files)
    for tensors in read_each(read_safetensors if is_safetensors else _read_torch, files):
        if twice := tensors.keys() & weights.tensors.keys():
            raise damaged(folder, f"{min(twice)} is stored in two files")
        weights.tensors |= tensors
    return weights


def _read_torch(file: File) -> dict[str, StoredTensor]:
    saved = TorchFile(file)
    with parsing(file, "a state dict"):
        return {str(name): saved.tensor(record, name) for name, record in saved.value.items()}
