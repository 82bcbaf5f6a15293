"""`plan_export`: check the options against the model, and plan every file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import TargetOptions, check_options
from trtllm_export.model.split import Split
from trtllm_export.model.stacks import Model
from trtllm_export.storage.pickles import paused_collection
from trtllm_export.targets.hf import plan_hf
from trtllm_export.targets.nemo import plan_nemo
from trtllm_export.targets.plan import Plan
from trtllm_export.targets.trtllm import plan_trtllm

if TYPE_CHECKING:
    from typing_extensions import Unpack


def plan_export(model: Model, *, store: Path = Path(), **options: Unpack[TargetOptions]) -> Plan:
    """`store` is the folder in which calibration is to leave what a quantised plan points at."""
    check_options(options, TargetOptions)
    if model.adapter:
        base = f" It was trained on {model.adapter.base}." if model.adapter.base else ""
        raise ExportError(
            f"{model} is a LoRA adapter, not a model",
            f"Pass its base model as SOURCE and this as --lora.{base}",
            "To keep it apart as a PEFT adapter, convert it with --format hf.",
        )
    if model.faults:
        raise model.faults[0]
    plan = Plan(options.get("format", "trtllm"), options.get("dtype") or model.dtype)
    split = split_of(options)
    for name in ("method", "keep") if options.get("kv_cache") else ("method", "keep", "calibration"):
        if options.get(name) and not options.get("quantize"):
            raise ExportError(f"--{name} would have no effect", "It goes with --quantize.")
    quantizer = None
    if options.get("quantize") or options.get("kv_cache"):
        from trtllm_export.targets.kernels import choose_recipe
        from trtllm_export.targets.quantization import Quantizer

        plan.recipe = choose_recipe(model, plan, split, options, store)
        quantizer = Quantizer(plan.recipe)
    with paused_collection():
        if plan.format == "trtllm":
            plan_trtllm(plan, model, split, quantizer)
        elif plan.format == "hf":
            plan_hf(plan, model, quantizer)
        else:
            plan_nemo(plan, model)
    plan.notes = list(dict.fromkeys(plan.notes))
    return plan


def split_of(options: TargetOptions) -> Split:
    split = Split(
        options.get("tp", 1), options.get("pp", 1), options.get("ep", 1), options.get("parallel_embedding", False)
    )
    if split != Split() and (format := options.get("format", "trtllm")) != "trtllm":
        raise ExportError(
            f"--format {format} is not split into ranks",
            "Its parallelism is chosen when it is loaded. Leave out --tp, --pp, --ep and --parallel-embedding.",
        )
    return split
