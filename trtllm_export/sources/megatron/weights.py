"""Megatron's weights in any storage, brought to one form: a name for each layer's and each expert's own tensor."""

import re
from collections.abc import Container
from typing import Any, NamedTuple

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.model.spec import Size
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron.rank_files import read_rank_files
from trtllm_export.storage.documents import read_json
from trtllm_export.storage.files import Folder
from trtllm_export.storage.tensors import StoredTensor, Weights
from trtllm_export.storage.torch_dist import read_torch_dist
from trtllm_export.storage.zarr import read_zarr

_WRAPPERS = re.compile(r"^(?:(?:model|module)\.)+|(?<=^enc_dec_model\.)module\.")
_PREDICTOR = re.compile(
    r"mtp\.layers\.(?P<module>\d{1,6})\."
    r"(?:(?:transformer_layer|mtp_model_layer)\.(?:layers\.(?P<inner>\d{1,6})\.)?)?(?P<rest>.*)"
)
_STACKED = re.compile(r"(decoder\.layers\.)(\D.*)")
_NUMBERED_EXPERT = re.compile(r"experts\.(?:local_)?experts\.(?=\d)")


def _reason_to_skip(name: str) -> str | None:
    if name.startswith(("optimizer.", "chained_")):
        return "optimizer state"
    return "training state" if name.startswith(("rng_state", "common_state", "rerun_state")) else None


class SavedWeights(NamedTuple):
    weights: Weights
    saved_tp: int  # into how many [gate; up] pairs the saving ranks cut each gated matrix


def read_ranks(folder: Folder, name: str, fields: Fields) -> SavedWeights:
    tp, pp = (fields.get(f"{kind}_model_parallel_size", Size, 1) for kind in ("tensor", "pipeline"))
    return SavedWeights(*read_rank_files(folder, name, (tp, pp), fields.get("num_layers", Size, 0), _reason_to_skip))


def read_distributed(folder: Folder, wanted: Container[str] = ()) -> SavedWeights:
    """`wanted` names entries of the training state that are not to be skipped."""
    description = folder.file("metadata.json")
    backend: Any = read_json(description).get("sharded_backend") if description else "torch_dist"
    if backend == "torch_dist":
        return SavedWeights(read_torch_dist(folder, lambda name: None if name in wanted else _reason_to_skip(name)), 1)
    if backend != "zarr":
        raise ExportError(f"{folder} has the unsupported sharded_backend {backend}", "Supported: torch_dist and zarr.")
    weights = read_zarr(folder, _reason_to_skip)
    # Since November 2023 each rank writes its gate and up rows apart, so fc1 has twice the chunks of QKV.
    qkv, fc1 = (
        next(
            (len(tensor.chunks) // tensor.shape[0] for name, tensor in weights.tensors.items() if name.endswith(end)), 0
        )
        for end in ("layers.self_attention.linear_qkv.weight", "layers.mlp.linear_fc1.weight")
    )
    return SavedWeights(weights, fc1 if fc1 == qkv > 1 else 1)


def bare_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def by_layer_and_expert(weights: Weights) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for stored_name, tensor in weights.tensors.items():
        key = _NUMBERED_EXPERT.sub("experts.", bare_name(stored_name))
        named = {key: tensor}
        if match := _STACKED.fullmatch(key):
            named = {f"{match[1]}{i}.{match[2]}": it for i, it in enumerate(_unstack(tensor, limits.LAYERS, "layers"))}
        if ".adapter." in key and all(len(it.shape) < 3 for it in named.values()):  # one for all experts
            named = {name.replace("experts.experts.", "experts."): it for name, it in named.items()}
        elif "experts.experts." in key:
            named = {
                name.replace("experts.experts.", f"experts.{index}."): expert
                for name, experts in named.items()
                for index, expert in enumerate(_unstack(experts, limits.EXPERTS, "experts"))
            }
        if twice := named.keys() & tensors.keys():
            raise damaged(tensor, f"{min(twice)} is stored twice")
        tensors |= named
    return _with_predictor_layers_in_a_row(tensors)


def _with_predictor_layers_in_a_row(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """As mtp.layers.N, whatever module each is in. A module's own tensors go with its first layer, or its last."""
    found = {name: match for name in tensors if name.startswith("mtp.") and (match := _PREDICTOR.fullmatch(name))}
    each = 1 + max((int(match["inner"] or 0) for match in found.values()), default=0)
    renamed = {}
    for name, match in found.items():
        is_last = match["rest"].startswith("final_layernorm.")
        index = int(match["module"]) * each + (each - 1 if is_last else int(match["inner"] or 0))
        renamed[f"mtp.layers.{index}.{match['rest']}"] = tensors.pop(name)
    return tensors | renamed


def _unstack(tensor: StoredTensor, limit: int, unit: str) -> list[StoredTensor]:
    if len(tensor.shape) < 2:
        raise damaged(tensor, f"Its shape {list(tensor.shape)} has no axis for the {unit}")
    limits.check_limit(tensor, tensor.shape[0], limit, unit)
    return tensor.unstack()
