"""A NeMo LoRA adapter as a PEFT adapter for the Hugging Face form of its base."""

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import TargetOptions
from trtllm_export.model.stacks import Adapter, Model
from trtllm_export.model.tables.layouts import is_transposed, pack
from trtllm_export.model.tables.matching import require_expressible
from trtllm_export.model.tables.slots import entries
from trtllm_export.targets.plan import Plan, PlannedTensor, WeightFile
from trtllm_export.targets.planning import split_of


def plan_peft(model: Model, adapter: Adapter, options: TargetOptions) -> Plan:
    split_of(options)
    if options.get("quantize") or options.get("kv_cache"):
        raise ExportError(f"{model} is an adapter, which cannot be quantised", "Merge it with --lora to do so.")
    if adapter.replaced:
        raise ExportError(
            f"{model} holds {min(adapter.replaced)}, which a PEFT adapter has no place for",
            "Training changed the routers' biases too. Merge it with --lora instead.",
        )
    stack, plan = model.last_stack, Plan("hf", options.get("dtype") or model.dtype)
    require_expressible(stack.architecture, "hf", stack.spec, model)
    updates = adapter.updates(stack, "its own config")
    tensors, modules, transposed = {}, [], False
    for entry in entries(stack.architecture, stack.spec, "hf"):
        if entry.slots[0] in updates:
            # Q, K and V each get the fused adapter's A, and their own rows of its B.
            unturned = entry._replace(layouts=[layout for layout in entry.layouts if layout != "transposed"])
            b = pack(unturned, [updates[slot].left for slot in entry.slots])
            modules.append(entry.name.removesuffix(".weight"))
            transposed |= is_transposed(entry)
            for letter, view in (("A", updates[entry.slots[0]].right), ("B", b)):
                name = f"base_model.model.{modules[-1]}.lora_{letter}.weight"
                tensors[name] = PlannedTensor((view.height, view.width), plan.dtype, view)
    plan.files.append(WeightFile("adapter_model.safetensors", tensors))
    # A short name would also match modules that the adapter left alone, and PEFT would make up weights for them.
    short = {module.rpartition(".")[2] for module in modules}
    matched = sum(
        entry.name.removesuffix(".weight").rpartition(".")[2] in short
        for entry in entries(stack.architecture, stack.spec, "hf")
    )
    plan.documents["adapter_config.json"] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "lora_dropout": 0.0,
        "use_rslora": False,
        "bias": "none",
        "fan_in_fan_out": transposed,
        "target_modules": sorted(short) if matched == len(modules) else modules,
        "inference_mode": True,
    }
    if any(module.startswith("mtp.") for module in adapter.matrices):
        plan.notes.append("The adapters of the prediction (MTP) layers are dropped. Merge with --lora to keep them.")
    plan.notes.append("This is a PEFT adapter. Load it on the --format hf export of its base, or attach it in `build`.")
    return plan
