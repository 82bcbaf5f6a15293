"""A NeMo LoRA adapter as a PEFT adapter for the Hugging Face form of its base."""

from statistics import mode

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import TargetOptions
from trtllm_export.model.stacks import Adapter, Model
from trtllm_export.model.tables.layouts import is_transposed, pack, untransposed
from trtllm_export.model.tables.matching import require_expressible
from trtllm_export.model.tables.slots import entries
from trtllm_export.model.views import with_one_right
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
    require_expressible(stack.architecture, "hf", stack.spec, model, model.suspects)
    updates = adapter.updates(stack, "its own config")
    tensors, transposed = {}, False
    modules: dict[str, tuple[int, float]] = {}  # the rank and the alpha of each
    every = list(entries(stack.architecture, stack.spec, "hf"))
    for entry in every:
        if entry.slots[0] not in updates:
            continue
        if entry.stacked:
            raise ExportError(
                f"{model} adapts routed experts, which {model.model_type} stacks in {entry.name}",
                "That cannot be written for PEFT. Merge it with --lora instead.",
            )
        # Q, K and V each get a fused adapter's A, and their own rows of its B.
        own = [updates[slot] for slot in entry.slots]
        module, upright = entry.name.removesuffix(".weight"), untransposed(entry)
        lefts, a = with_one_right([it.low_rank for it in own])
        modules[module] = a.height, round(own[0].low_rank.factor * a.height, 9)
        transposed |= is_transposed(entry)
        for letter, view in (("A", a), ("B", pack(upright, lefts))):
            name = f"base_model.model.{module}.lora_{letter}.weight"
            tensors[name] = PlannedTensor((view.height, view.width), plan.dtype, view)
        if lengths := [it.lengths for it in own if it.lengths]:
            view = pack(upright, lengths)
            tensors[f"base_model.model.{module}.lora_magnitude_vector"] = PlannedTensor(
                (view.height,), plan.dtype, view
            )
    rank, alpha = mode(modules.values()) if modules else (adapter.rank, adapter.alpha)
    plan.files.append(WeightFile("adapter_model.safetensors", tensors))
    # A short name would also match modules that the adapter left alone, and PEFT would make up weights for them.
    short = {module.rpartition(".")[2] for module in modules}
    matched = sum(entry.name.removesuffix(".weight").rpartition(".")[2] in short for entry in every)
    plan.documents["adapter_config.json"] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "use_rslora": False,
        "bias": "none",
        "fan_in_fan_out": transposed,
        "target_modules": sorted(short) if matched == len(modules) else list(modules),
        "inference_mode": True,
    }
    extras = {
        "use_dora": adapter.method == "DoRA",
        "rank_pattern": {module: own for module, (own, _) in modules.items() if own != rank},
        "alpha_pattern": {module: own for module, (_, own) in modules.items() if own != alpha},
    }
    plan.documents["adapter_config.json"] |= {name: value for name, value in extras.items() if value}
    if any(module.startswith("mtp.") for module in adapter.matrices):
        plan.notes.append("The adapters of the prediction (MTP) layers are dropped. Merge with --lora to keep them.")
    plan.notes.append("This is a PEFT adapter. Load it on the --format hf export of its base, or pass it as --adapter.")
    return plan
