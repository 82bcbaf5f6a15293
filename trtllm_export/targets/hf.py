"""The Hugging Face folder, which TensorRT-LLM 1.3 loads too."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec

from trtllm_export.base.errors import listing
from trtllm_export.model.facts import with_settings
from trtllm_export.model.stacks import Model, Stack
from trtllm_export.model.tables.configs import write_config
from trtllm_export.model.tables.loading import built_in_architectures
from trtllm_export.model.tables.matching import can_express, inexpressible, refuse_target, require_expressible
from trtllm_export.model.tables.slots import Slot
from trtllm_export.model.views import View
from trtllm_export.quant.declared import Quantization
from trtllm_export.targets.plan import Plan, PlannedTensor, WeightFile
from trtllm_export.targets.pytorch_backend import Shortfall, shortfalls
from trtllm_export.targets.pytorch_quantization import QuantizedFolder
from trtllm_export.targets.tensors import planned_tensors, unsplit_entries

if TYPE_CHECKING:
    from trtllm_export.targets.quantization import Quantizer

SHARD_BYTES = 5_000_000_000
_BACKEND = "TensorRT-LLM 1.3's PyTorch backend"
_REFUSED_THERE = "So serve, triton and bench refuse the folder there, though it is right for other loaders."


def plan_hf(plan: Plan, model: Model, quantizer: Quantizer | None) -> None:
    require_expressible(model.last_stack.architecture, "hf", model.spec, model, model.suspects)
    stack = _in_a_class_for_its_tokenizer(model, plan)
    target = stack.architecture.hf
    assert target is not None
    config = write_config(target, stack.spec) | _token_ids(model) | {"dtype": plan.dtype, "torch_dtype": plan.dtype}
    has_engine = can_express(stack.architecture, "trtllm", stack.spec)
    plan.notes += [_note(shortfall, has_engine) for shortfall in shortfalls(config, None, f"the config of {model}")]
    config = dict(sorted(config.items()))
    plan.documents |= quantizer.hf_documents(config) if quantizer else {"config.json": config}
    if quantizer:
        _note_kept_mlps(plan)
    wanted = unsplit_entries(stack, "hf")
    tensors = planned_tensors(
        stack, wanted, plan.dtype, quantizer, format="hf", zero_centered=target.zero_centered, float32=target.float32
    )
    _shard(plan, tensors)


def _note_kept_mlps(plan: Plan) -> None:
    """It goes by the class that is written, which may not be the source's."""
    declared = msgspec.convert(plan.documents["hf_quant_config.json"]["quantization"], Quantization)
    folder = QuantizedFolder(plan.documents["config.json"], declared)
    if cause := folder.kept_mlp_problem(tp=1):
        plan.notes.append(f"{cause} {_REFUSED_THERE} To serve it, keep no gate_proj or up_proj.")
    elif cause := folder.kept_mlp_problem(tp=2):
        plan.notes.append(cause)


def _in_a_class_for_its_tokenizer(model: Model, plan: Plan) -> Stack:
    """transformers 5 imposes their own tokenizers on two of Qwen's classes. Others compute the same models."""
    stack = model.last_stack
    assert stack.architecture.hf is not None
    model_type = stack.architecture.hf.config["model_type"]
    if model.tokenizer is None or not model.tokenizer.is_overruled_by(model_type):
        return stack
    cause = f"Its tokenizer is not {model_type}'s own, which transformers 5 would impose on a folder of that class."
    tables = {table.name: table for table in built_in_architectures()}
    if model_type == "qwen3_5_moe_text":
        plan.notes.append(f"{cause} So it is written as Qwen3-Next, which is the same model.")
        return Stack(stack.spec, tables["qwen3_next"], stack.views)
    llama = tables["llama"]
    spec = with_settings(stack.spec, model, out_bias=stack.spec.qkv_bias)
    if lacking := inexpressible(llama, "hf", spec):
        cause += f" Llama's class cannot stand in, since it lacks {listing(lacking, 'and')}."
        raise refuse_target(stack.architecture, "hf", stack.spec, model, cause)
    plan.notes.append(
        f"{cause} So it is written as Llama with an attention output bias of zero, which is the same model."
    )
    zeros = {Slot("attn.out", "bias", layer): View(spec.hidden, 1, ()) for layer in range(spec.layers)}
    return Stack(spec, llama, zeros | stack.views)


def _note(shortfall: Shortfall, has_engine: bool) -> str:
    if shortfall.right_up_to:
        outcome = f"So serve, triton and bench limit sequences to {shortfall.right_up_to:,} tokens there."
    else:
        outcome = _REFUSED_THERE
    advice = f" {shortfall.advice(has_engine)}" if has_engine or shortfall.remedy else ""
    return f"{shortfall.sentence(_BACKEND)} {outcome}{advice}"


def _token_ids(model: Model) -> dict[str, Any]:
    """All three are written, since a class's default ids belong to another tokenizer."""
    ids = {f"{kind}_token_id": model.generation.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    has_row = ids["pad_token_id"] in range(model.spec.vocab)  # torch refuses a padding index that has none
    return ids if has_row else ids | {"pad_token_id": None}


def _shard(plan: Plan, tensors: dict[str, PlannedTensor]) -> None:
    shards: list[dict[str, PlannedTensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if filled and filled + tensor.size > SHARD_BYTES and tensor.shape:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += tensor.size
    if len(shards) == 1:
        plan.files.append(WeightFile("model.safetensors", tensors))
        return
    for index, shard in enumerate(shards):
        plan.files.append(WeightFile(f"model-{index + 1:05}-of-{len(shards):05}.safetensors", shard, index))
    plan.documents["model.safetensors.index.json"] = {
        "metadata": {"total_size": sum(tensor.size for tensor in tensors.values())},
        "weight_map": {name: file.path for file in plan.files for name in file.tensors},
    }
