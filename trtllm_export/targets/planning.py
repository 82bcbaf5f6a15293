"""`plan_export`: check the options against the model, and plan every file."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trtllm_export.errors import ExportError
from trtllm_export.options import TargetOptions, check_options
from trtllm_export.plan.plan import Plan
from trtllm_export.sources.checkpoint import Checkpoint
from trtllm_export.storage.pickles import paused_collection
from trtllm_export.targets.hf import plan_hf
from trtllm_export.targets.nemo import plan_nemo
from trtllm_export.targets.quantization import Quantizer, Scales, check_quantization
from trtllm_export.targets.splitting import Split
from trtllm_export.targets.trtllm import plan_trtllm

if TYPE_CHECKING:
    from typing_extensions import Unpack


def plan_export(checkpoint: Checkpoint, *, scales: Scales | None = None, **options: Unpack[TargetOptions]) -> Plan:
    """Without `scales`, an FP8 plan has the right shapes and sizes but cannot be written."""
    check_options(options, TargetOptions)
    if checkpoint.adapter:
        base = f" It was trained on {checkpoint.adapter.base}." if checkpoint.adapter.base else ""
        raise ExportError(
            f"{checkpoint} is a LoRA adapter, not a model",
            f"Pass its base model as SOURCE and this as --lora.{base}",
            "To keep it apart as a PEFT adapter, convert it with --format hf.",
        )
    if checkpoint.faults:
        raise checkpoint.faults[0]
    plan = Plan(options.get("format", "trtllm"), options.get("dtype") or checkpoint.dtype)
    split = split_of(options)
    check_quantization(checkpoint, plan, split, options)
    quantizer = Quantizer(options.get("quantize"), options.get("kv_cache"), scales)
    with paused_collection():
        if plan.format == "trtllm":
            plan_trtllm(plan, checkpoint, split, quantizer)
        elif plan.format == "hf":
            plan_hf(plan, checkpoint, quantizer)
        else:
            plan_nemo(plan, checkpoint)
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
