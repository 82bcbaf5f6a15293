"""The Hugging Face folder, which TensorRT-LLM 1.3 loads too."""

from typing import Any

from trtllm_export.errors import ExportError
from trtllm_export.plan.config_values import write_config
from trtllm_export.plan.matching import require_expressible
from trtllm_export.plan.plan import Plan, PlannedTensor, WeightFile
from trtllm_export.plan.views import View
from trtllm_export.sources.checkpoint import Checkpoint
from trtllm_export.targets.pytorch_backend import Shortfall, lacks_class, shortfalls
from trtllm_export.targets.quantization import Quantizer
from trtllm_export.targets.tensors import whole_tensors

SHARD_BYTES = 5_000_000_000
_BACKEND = "TensorRT-LLM 1.3's PyTorch backend"


def plan_hf(plan: Plan, checkpoint: Checkpoint, quantizer: Quantizer) -> None:
    model = checkpoint.last_stack
    require_expressible(model.architecture, "hf", model.spec, checkpoint)
    target = model.architecture.hf
    assert target is not None
    config = write_config(target, model.spec) | _token_ids(checkpoint) | {"torch_dtype": plan.dtype}
    if quantizer.active and lacks_class(config, None):
        lack = f"{_BACKEND} has no {config['architectures'][0]}"
        raise ExportError(f"{checkpoint} cannot be exported as hf in FP8", f"{lack}. Use --format trtllm.")
    has_engine = model.architecture.trtllm is not None
    plan.notes += [
        _note(shortfall, has_engine) for shortfall in shortfalls(config, None, f"the config of {checkpoint}")
    ]
    plan.documents |= quantizer.hf_documents(dict(sorted(config.items())), checkpoint)
    tensors: dict[str, PlannedTensor] = {}
    for entry, tensor in whole_tensors(model, "hf", plan.dtype, target.zero_centered):
        assert isinstance(tensor.content, View)
        dtype, content = quantizer.dtype_of(entry, model, plan.dtype), quantizer.divide(tensor.content, entry, model)
        tensors |= {entry.name: PlannedTensor(tensor.shape, dtype, content)} | quantizer.hf_scales(entry, model)
    _shard(plan, tensors)


def _note(shortfall: Shortfall, has_engine: bool) -> str:
    if shortfall.right_up_to:
        outcome = f"So serve, triton and bench limit sequences to {shortfall.right_up_to:,} tokens there."
    else:
        outcome = "So serve, triton and bench refuse the folder there, though it is right for other loaders."
    advice = f" {shortfall.advice}" if has_engine else ""
    return f"{shortfall.sentence(_BACKEND)} {outcome}{advice}"


def _token_ids(checkpoint: Checkpoint) -> dict[str, Any]:
    """All three are written, since a class's default ids belong to another tokenizer."""
    ids = {f"{kind}_token_id": checkpoint.generation.get(f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    has_row = ids["pad_token_id"] in range(checkpoint.spec.vocab)  # torch refuses a padding index that has none
    return ids if has_row else ids | {"pad_token_id": None}


def _shard(plan: Plan, tensors: dict[str, PlannedTensor]) -> None:
    shards: list[dict[str, PlannedTensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if filled and filled + tensor.size > SHARD_BYTES and isinstance(tensor.content, View):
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
