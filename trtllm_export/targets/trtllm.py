"""The TensorRT-LLM checkpoint: config.json and a file for each rank."""

from collections import defaultdict
from typing import Any

from trtllm_export.plan.config_values import write_config
from trtllm_export.plan.matching import require_expressible
from trtllm_export.plan.plan import Plan, PlannedTensor, WeightFile
from trtllm_export.plan.schema import Target
from trtllm_export.plan.slots import Entry, entries, pack
from trtllm_export.plan.views import View, stack
from trtllm_export.sources.binding import Stack
from trtllm_export.sources.checkpoint import Checkpoint
from trtllm_export.spec import ModelSpec
from trtllm_export.targets.quantization import Quantizer
from trtllm_export.targets.splitting import Split, check_split
from trtllm_export.targets.tensors import planned, stored_view

_FIXED_QK_EPSILON = 1e-5


def plan_trtllm(plan: Plan, checkpoint: Checkpoint, split: Split, quantizer: Quantizer) -> None:
    for name, model in checkpoint.stacks.items():
        require_expressible(model.architecture, "trtllm", model.spec, checkpoint)
        target = model.architecture.trtllm
        assert target is not None
        check_split(split, [other.spec for other in checkpoint.stacks.values()], target.pipeline, checkpoint)
        if target.always_parallel_embedding:
            split = split._replace(parallel_embedding=split.tp > 1)
        folder = f"{name}/" if name else ""
        config = _config(target, model.spec, plan.dtype, split) | quantizer.trtllm_config()
        plan.documents[f"{folder}config.json"] = config | (_token_ids(checkpoint) if name == "decoder" else {})
        plan.notes += _notes(target, model.spec, plan.dtype, split)
        for stage in range(split.pp):
            wanted = _entries_of_stage(model, split, stage)
            for tp_rank in range(split.tp):
                rank = stage * split.tp + tp_rank
                tensors = _rank_tensors(model, target, wanted, split, tp_rank, plan.dtype, quantizer)
                plan.files.append(WeightFile(f"{folder}rank{rank}.safetensors", tensors, rank))


def _config(target: Target, spec: ModelSpec, dtype: str, split: Split) -> dict[str, Any]:
    mapping = {"world_size": split.tp * split.pp, "tp_size": split.tp, "pp_size": split.pp}
    if spec.experts:
        mapping |= {"moe_tp_size": split.tp // split.ep, "moe_ep_size": split.ep}
    config = {key: value for key, value in write_config(target, spec).items() if value is not None}
    return (
        {"architecture": config["architecture"], "dtype": dtype, "logits_dtype": "float32"}
        | config
        | {"use_parallel_embedding": split.parallel_embedding, "embedding_sharding_dim": 0, "mapping": mapping}
    )


def _token_ids(checkpoint: Checkpoint) -> dict[str, Any]:
    ids = {f"{kind}_token_id": checkpoint.generation.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    return ids | {"decoder_start_token_id": ids["bos_token_id"]}


def _notes(target: Target, spec: ModelSpec, dtype: str, split: Split) -> list[str]:
    conditions = {
        "The model uses exact GELU, and TensorRT-LLM computes the tanh approximation.": spec.activation == "gelu",
        f"TensorRT-LLM normalises Q and K with an epsilon of {_FIXED_QK_EPSILON:g} instead of {spec.norm_eps:g}.": (
            spec.qk_norm and spec.norm_eps != _FIXED_QK_EPSILON
        ),
        "An engine learns its sliding window only at run time. `trtllm-export build` and `serve` see to that; to use "
        "TensorRT-LLM's tools directly, see 'Sliding windows' in docs/convert.md.": spec.window is not None,
        "Before 1.2, TensorRT-LLM wrongly scales the RoPE of the windowed layers too. Build with 1.2.": (
            spec.local_rope_base is not None and spec.rope_scaling is not None
        ),
        "TensorRT-LLM's own converter makes no pipeline stages for this family, so they are untested there.": (
            split.pp > 1 and target.pipeline == "untested"
        ),
        "Older TensorRT-LLM releases, 0.20 among them, do not pad T5's head. If the build rejects lm_head, use a --tp "
        f"that divides the vocabulary of {spec.vocab:,}.": spec.stack == "decoder" and spec.vocab % split.tp > 0,
        "This can be verified but not built: in float32, TensorRT-LLM leaves out Llama 3's RoPE scaling.": (
            dtype == "float32" and spec.rope_scaling is not None and spec.rope_scaling.kind == "llama3"
        ),
    }
    return [note for note, holds in conditions.items() if holds]


def _entries_of_stage(model: Stack, split: Split, stage: int) -> list[Entry]:
    absent = {"start": stage > 0, "end": stage < split.pp - 1}
    every = entries(model.architecture, model.spec, "trtllm", split.layers_of(stage, model.spec.layers))
    return [entry for entry in every if not absent.get(model.architecture.roles[entry.slots[0].role].at)]


def _rank_tensors(
    model: Stack, target: Target, wanted: list[Entry], split: Split, tp_rank: int, dtype: str, quantizer: Quantizer
) -> dict[str, PlannedTensor]:
    spec, roles = model.spec, model.architecture.roles
    experts = split.experts_of(tp_rank, spec.experts)
    by_name: dict[str, list[tuple[Entry, View]]] = defaultdict(list)  # the rank's experts share a name
    for entry in wanted:
        if entry.slots[0].expert is None or entry.slots[0].expert in experts:
            shards = [
                split.shard(stored_view(model, slot, target.zero_centered), roles[slot.role], slot, tp_rank, spec)
                for slot in entry.slots
            ]
            by_name[entry.name].append((entry, quantizer.divide(pack(entry, shards, spec), entry, model)))
    tensors = {}
    for name, pieces in by_name.items():
        entry, view = pieces[0]
        own_dtype = "float32" if entry.slots[0].role in target.float32 else quantizer.dtype_of(entry, model, dtype)
        tensor = planned(entry, view, model, own_dtype)
        if entry.slots[0].expert is not None:
            tensor = PlannedTensor((len(pieces), *tensor.shape), own_dtype, stack([view for _, view in pieces]))
        tensors[name] = tensor
        tensors |= quantizer.trtllm_scales([entry for entry, _ in pieces], model)
    return tensors
