"""Checkpoints saved as one torch file for each tensor- and pipeline-parallel rank, merged into whole tensors."""

import re
from collections import Counter
from collections.abc import Callable

from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.pickles import parsing
from trtllm_export.storage.tensors import StoredTensor, Weights, join
from trtllm_export.storage.torch_zip import TorchFile

RANK_FOLDER = re.compile(r"(?:mp|tp)_rank_(\d{1,4})(?:_pp_rank_(\d{1,4}))?")
# How Megatron splits a tensor between ranks. Every rank has a copy of the rest.
_BY_COLUMNS = re.compile(
    r"(linear_proj|linear_fc2|attention\.dense|dense_4h_to_h|(dense_attention|4htoh)_adapter\.linear_in)\.weight$"
)
_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|tokens_head|linear_qkv|linear_fc1|query|key_value|dense_h_to_4h(_2)?|linear_in"
    r"|linear_out)\.(weight|bias)$"
)
_LAYER = re.compile(r"(.*\.layers\.)(\d{1,6})(\..*)")


def read_rank_files(
    folder: Folder, name: str, sizes: tuple[int, int], layers: int, reason_to_skip: Callable[[str], str | None]
) -> tuple[Weights, int]:
    """The weights, and the TP size at which they were saved. `sizes` are the config's TP and PP."""
    stages = _find_files(folder, name, sizes)
    weights = Weights("rank files", {}, [file for stage in stages for file in stage])
    earlier: Counter[str] = Counter()  # layers in the stages so far, by stack
    for number, files in enumerate(stages):
        ranks = [_read_state(file, weights, reason_to_skip) for file in files]
        here: Counter[str] = Counter()
        for file, rank in zip(files, ranks, strict=True):
            if differing := rank.keys() ^ ranks[0].keys():
                raise damaged(file, f"It and {files[0]} do not both hold {min(differing)}")
        for key in ranks[0]:
            axis = 1 if _BY_COLUMNS.search(key) else 0 if _BY_ROWS.search(key) else None
            tensor = ranks[0][key] if axis is None else join([rank[key] for rank in ranks], axis)
            if match := _LAYER.fullmatch(key):
                stack, local, rest = match.groups()
                here[stack] = max(here[stack], int(local) + 1)
                # An adapter may skip layers, so its own cannot be counted.
                first = number * layers // len(stages) if "adapter" in rest else earlier[stack]
                tensor.name = f"{stack}{first + int(local)}{rest}"
            weights.tensors.setdefault(tensor.name, tensor)
        earlier += here
    return weights, len(stages[0])


def _find_files(folder: Folder, name: str, sizes: tuple[int, int]) -> list[list[File]]:
    """By stage, then by TP rank."""
    if single := folder.file(name):
        return [[single]]
    ranks = [(int(match[1]), int(match[2] or 0)) for match in map(RANK_FOLDER.fullmatch, folder.names()) if match]
    if not ranks:
        raise ExportError(f"{folder} holds no weights", f"Expected model_weights/, {name} or mp_rank_00/{name}.")
    tp, pp = (max(size, 1 + max(found)) for size, found in zip(sizes, zip(*ranks, strict=True), strict=True))
    pattern = "tp_rank_{0:02}_pp_rank_{1:03}" if pp > 1 else "mp_rank_{0:02}"
    advice = f"It was saved at TP {tp} and PP {pp}, and every rank's file is needed."
    return [[folder.require(f"{pattern.format(t, p)}/{name}", advice) for t in range(tp)] for p in range(pp)]


def _read_state(file: File, weights: Weights, reason_to_skip: Callable[[str], str | None]) -> dict[str, StoredTensor]:
    saved = TorchFile(file)
    tensors = {}
    with parsing(file, "a state dict"):
        state = saved.value.get("state_dict", saved.value)
        if "model0" in saved.value or "model_0" in saved.value or "model0" in state or "model_0" in state:
            raise ExportError(
                f"{file} was saved with an interleaved pipeline, which is not supported",
                "Save it again from NeMo without virtual_pipeline_model_parallel_size.",
            )
        for name, record in state.items():
            if reason := "Transformer Engine's state" if "_extra_state" in name else reason_to_skip(name):
                weights.ignored[name] = reason
            else:
                tensors[name] = saved.tensor(record, name)
    return tensors
