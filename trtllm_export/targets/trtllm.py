"""The TensorRT-LLM checkpoint: config.json and a file for each rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trtllm_export.model.flattening import ByLayer
from trtllm_export.model.spec import Llama3Scaling, ModelSpec, YarnScaling
from trtllm_export.model.split import Split
from trtllm_export.model.stacks import Model, Stack
from trtllm_export.model.tables.configs import write_config
from trtllm_export.model.tables.matching import require_expressible
from trtllm_export.model.tables.schema import Target
from trtllm_export.model.tables.slots import Entry, Slot
from trtllm_export.model.views import View
from trtllm_export.targets.plan import Plan, PlannedTensor, WeightFile
from trtllm_export.targets.splitting import check_split
from trtllm_export.targets.tensors import planned_tensors

if TYPE_CHECKING:
    from trtllm_export.targets.quantization import Quantizer

_FIXED_QK_EPSILON = 1e-5


def plan_trtllm(plan: Plan, model: Model, split: Split, quantizer: Quantizer | None) -> None:
    for name, stack in model.stacks.items():
        require_expressible(stack.architecture, "trtllm", stack.spec, model, model.suspects)
        target = stack.architecture.trtllm
        assert target is not None
        check_split(split, [other.spec for other in model.stacks.values()], target.pipeline, model)
        if target.always_parallel_embedding:
            split = split._replace(parallel_embedding=split.tp > 1)
        folder = f"{name}/" if name else ""
        config = _config(target, stack.spec, plan.dtype, split) | (quantizer.trtllm_config() if quantizer else {})
        plan.documents[f"{folder}config.json"] = config | (_token_ids(model) if name == "decoder" else {})
        plan.notes += _notes(target, stack.spec, plan.dtype, split)
        for stage in range(split.pp):
            wanted = split.entries_of(stage, stack.architecture, stack.spec)
            for tp_rank in range(split.tp):
                rank = stage * split.tp + tp_rank
                tensors = _rank_tensors(stack, target, wanted, split, tp_rank, plan.dtype, quantizer)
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


def _token_ids(model: Model) -> dict[str, Any]:
    ids = {f"{kind}_token_id": model.generation.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    return ids | {"decoder_start_token_id": model.generation.get("decoder_start_token_id", ids["bos_token_id"])}


def _notes(target: Target, spec: ModelSpec, dtype: str, split: Split) -> list[str]:
    conditions = {
        "The model uses exact GELU, and TensorRT-LLM computes the tanh approximation.": spec.activation == "gelu",
        f"TensorRT-LLM normalises Q and K with an epsilon of {_FIXED_QK_EPSILON:g} instead of {spec.norm_eps:g}.": (
            spec.qk_norm and spec.norm_eps != _FIXED_QK_EPSILON
        ),
        "An engine learns its sliding window only at run time. `trtllm-export build` and `serve` see to that; with "
        "TensorRT-LLM's own tools, pass them max_attention_window from config.json.": spec.window is not None,
        "Before 1.2, TensorRT-LLM wrongly scales the RoPE of the windowed layers too. Build with 1.2.": (
            isinstance(spec.rope_scaling, ByLayer)
        ),
        "TensorRT-LLM's own converter makes no pipeline stages for this family, so they are untested there.": (
            split.pp > 1 and target.pipeline == "untested"
        ),
        "Older TensorRT-LLM releases, 0.20 among them, do not pad T5's head. If the build rejects lm_head, use a --tp "
        f"that divides the vocabulary of {spec.vocab:,}.": spec.stack == "decoder" and spec.vocab % split.tp > 0,
        "This can be verified but not built: in float32, TensorRT-LLM leaves out Llama 3's RoPE scaling, and YaRN.": (
            dtype == "float32" and isinstance(spec.rope_scaling, Llama3Scaling | YarnScaling)
        ),
    }
    return [note for note, holds in conditions.items() if holds]


def _rank_tensors(
    stack: Stack,
    target: Target,
    wanted: list[Entry],
    split: Split,
    tp_rank: int,
    dtype: str,
    quantizer: Quantizer | None,
) -> dict[str, PlannedTensor]:
    experts = split.experts_of(tp_rank, stack.spec.experts)
    held = (entry for entry in wanted if entry.slots[0].expert is None or entry.slots[0].expert in experts)

    def shard(view: View, slot: Slot, entry: Entry) -> View:
        return split.shard(view, stack.architecture.roles[slot.role], slot, tp_rank, entry.facts["kv_heads"])

    return planned_tensors(
        stack,
        held,
        dtype,
        quantizer,
        format="trtllm",
        zero_centered=target.zero_centered,
        float32=target.float32,
        shard=shard,
    )
