"""Megatron-LM's `--ckpt-format torch`: a file for each tensor-, pipeline- and expert-parallel rank."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from typing import NamedTuple

from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.model.spec import Count, Size
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron.fused_rows import down_projection_heights
from trtllm_export.sources.megatron.module_names import Tensors, as_in_torch_dist, respelled, tensor_parallel_sizes
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.pickles import parsing
from trtllm_export.storage.tensors import StoredTensor, Weights, join
from trtllm_export.storage.torch_zip import TorchFile

LM_RANK_FOLDER = re.compile(r"mp_rank_\d{2,4}(?:_\d{3,4}){0,2}")
LM_RANK_FILE = "model_optim_rng.pt"
_USE_TORCH_DIST = "Have Megatron-LM save it again with --ckpt-convert-format torch_dist."

# How tensor-parallel ranks share a tensor. One that is in none of these is refused.
_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|eh_proj|linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj)|in_proj|conv1d)\.(weight|bias)$"
    r"|mixer\.(norm\.weight|D)$|\.(A_log|dt_bias|softmax_offset)$"
)
_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2|out_proj)\.weight$")
_COPIED = re.compile(
    r"(layernorm|final_norm|out_norm|\.[eh]norm|layers\.\d+\.norm|position_embeddings|router|latent_proj)\.(weight|bias)$"
    r"|\.layer_norm_(weight|bias)$|(linear_proj|linear_fc2|out_proj)\.bias$|\.(expert_bias|gate_weight)$"
)
_DOWN_PROJECTION = re.compile(r"\.(linear_(?:q|kv|qkv)_down_proj)\.weight$")
_LAYER = re.compile(r"(\w+\.layers\.)(\d{1,6})(\..*)")
_EXPERT = re.compile(r"(.*\.experts\.)(\d{1,6})(\.linear_fc[12]\.(?:weight|bias))")


class _Grid(NamedTuple):
    tp: int
    expert_tp: int
    ep: int
    pp: int

    def folder_names(self, stage: int) -> Iterator[str]:
        """By rank. The first TP ranks hold each dense tensor once, and the first expert TP times EP the experts."""
        for rank in range(max(self.tp, self.expert_tp * self.ep)):
            places = ((stage, self.pp), (rank // self.expert_tp % self.ep, self.ep))
            yield f"mp_rank_{rank % self.tp:02}" + "".join(f"_{place:03}" for place, size in places if size > 1)


class _Chunk(NamedTuple):
    """What one rank holds of one run of layers."""

    file: File
    tensors: Tensors


def first_rank_file(folder: Folder) -> File | None:
    files = (folder.file(f"{name}/{LM_RANK_FILE}") for name in folder.names() if LM_RANK_FOLDER.fullmatch(name))
    return next(filter(None, files), None)


def read_lm_rank_files(folder: Folder, fields: Fields) -> Weights:
    grid = _grid(fields)
    weights = Weights("rank files", {}, [])
    advice = f"It was saved at TP {grid.tp}, PP {grid.pp} and EP {grid.ep}, and every rank's file is needed."
    stages = []
    for stage in range(grid.pp):
        files = [folder.require(f"{name}/{LM_RANK_FILE}", advice) for name in grid.folder_names(stage)]
        weights.files += files
        stages.append([_read_chunks(file, weights) for file in files])
    if len({len(chunks) for stage in stages for chunks in stage}) > 1:
        raise damaged(folder, "Its rank files differ in their number of virtual pipeline stages")
    tensors: Tensors = {}
    earlier: Counter[str] = Counter()  # the layers so far, of the decoder and of the prediction block
    # An interleaved pipeline deals the layers out: every stage's first chunk, then every stage's second.
    for virtual in range(len(stages[0][0])):
        for ranks in stages:
            first = earlier.copy()
            for name, tensor in _merged([chunks[virtual] for chunks in ranks], grid, fields):
                if match := _LAYER.fullmatch(name):
                    layer = first[match[1]] + int(match[2])
                    earlier[match[1]] = max(earlier[match[1]], layer + 1)
                    name = f"{match[1]}{layer}{match[3]}"
                tensor.name = name
                tensors.setdefault(name, tensor)  # prediction layers come with a copy of the embedding
    weights.tensors = as_in_torch_dist(tensors, fields)
    return weights


def _grid(fields: Fields) -> _Grid:
    tp, expert_tp = tensor_parallel_sizes(fields)
    ep, pp = (fields.get(f"{kind}_model_parallel_size", Size, 1) for kind in ("expert", "pipeline"))
    for name in ("gtp_weight_remat_size", "expert_gtp_weight_remat_size"):
        if fields.get(name, Size, 1) > 1:
            raise fields.unsupported(name, "The rank files hold only a part of each weight.")
    if not fields.get("num_moe_experts", Count, 0):
        return _Grid(tp, tp, ep, pp)
    if tp % expert_tp:
        raise fields.unsupported(
            "expert_tensor_parallel_size",
            f"At TP {tp}, ranks with different slices of the experts wrote to the same file, so some are lost.",
        )
    return _Grid(tp, expert_tp, ep, pp)


def _read_chunks(file: File, weights: Weights) -> list[_Chunk]:
    saved = TorchFile(file)
    with parsing(file, "a rank file of Megatron-LM"):
        keys = list(takewhile(saved.value.__contains__, (f"model{index}" for index in count()))) or ["model"]
        if "optimizer" in saved.value:
            weights.ignored["optimizer"] = "optimizer state"
        chunks = [_Chunk(file, {}) for _ in keys]
        for key, chunk in zip(keys, chunks, strict=True):
            for name, record in saved.value[key].items():
                if "_extra_state" in name:
                    weights.ignored[name] = "Transformer Engine's state"
                else:
                    chunk.tensors[respelled(name)] = saved.tensor(record, name)
    return chunks


def _merged(ranks: Sequence[_Chunk], grid: _Grid, fields: Fields) -> Iterator[tuple[str, StoredTensor]]:
    """Whole tensors, with the experts numbered across the ranks."""
    for rank in ranks:
        if differing := rank.tensors.keys() ^ ranks[0].tensors.keys():
            raise damaged(rank.file, f"It and {ranks[0].file} do not both hold {min(differing)}")
    experts_each = fields.get("num_moe_experts", Count, 0) // grid.ep
    for name, tensor in ranks[0].tensors.items():
        if ".experts." not in name:
            yield name, _whole(name, ranks[: grid.tp], fields)
            continue
        if not (match := _EXPERT.fullmatch(name)):
            raise ExportError(f"{tensor} holds experts in a form that is not supported", _USE_TORCH_DIST)
        if int(match[2]) >= experts_each:
            raise fields.refusal("num_moe_experts", f"One of {grid.ep} expert ranks alone holds {tensor.name}.")
        for group in range(grid.ep):
            holders = ranks[group * grid.expert_tp : (group + 1) * grid.expert_tp]
            yield f"{match[1]}{group * experts_each + int(match[2])}{match[3]}", _whole(name, holders, fields)


def _whole(name: str, ranks: Sequence[_Chunk], fields: Fields) -> StoredTensor:
    slices = [rank.tensors[name] for rank in ranks]
    if len(slices) == 1 or _COPIED.search(name):
        return slices[0]
    if match := _DOWN_PROJECTION.search(name):  # the layer spec decides whether these are split
        is_copy = slices[0].shape[:1] == (down_projection_heights(fields)[match[1]],)
        return slices[0] if is_copy else join(slices, 0)
    if _BY_ROWS.search(name):
        return join(slices, 0)
    if _BY_COLUMNS.search(name):
        return join(slices, 1)
    raise ExportError(f"{slices[0]} is a tensor whose split between ranks is not known", _USE_TORCH_DIST)
