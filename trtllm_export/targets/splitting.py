"""TensorRT-LLM's rules for dividing a model among ranks."""

from collections.abc import Callable

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.split import Split
from trtllm_export.model.split_sizes import legal_tp_sizes, split_sizes, tp_problem
from trtllm_export.model.tables.slots import Entry, Slot
from trtllm_export.model.views import View

Shard = Callable[[View, Slot, Entry], View]  # one rank's share of a slot


def check_split(split: Split, specs: list[ModelSpec], pipeline: str, what: object) -> None:
    """`pipeline` is what the table says of the class's pipeline support."""
    experts = specs[0].experts
    if split.ep > 1 and (not experts or experts % split.ep):
        sizes = listing(ep for ep in range(1, experts + 1) if experts % ep == 0)
        cause = f"num_moe_experts is {experts}. Use --ep {sizes}." if experts else "It has no experts. Leave out --ep."
        raise ExportError(f"{what} cannot be split into {split.ep} groups of experts", cause)
    if problem := tp_problem(split_sizes(*specs), split.tp, split.ep):
        sizes = listing(legal_tp_sizes(split_sizes(*specs), split.ep), most=20)
        advice = f"Use --tp {sizes}." if sizes else "Use a smaller --ep."
        raise ExportError(f"{what} cannot be split {split.tp} ways", f"{problem} {advice}")
    for spec in specs:
        if split.pp > 1 and pipeline == "no":
            cause = "TensorRT-LLM's class for it has no pipeline stages. Use --tp instead."
        elif split.pp > spec.layers:
            cause = f"num_layers is {spec.layers}. Use --pp {spec.layers} or less."
        elif pipeline == "even" and spec.layers % split.pp:
            cause = f"num_layers is {spec.layers}, and TensorRT-LLM's class for it needs a --pp that divides that."
        else:
            continue
        raise ExportError(f"{what} cannot be split into {split.pp} pipeline stages", cause)
