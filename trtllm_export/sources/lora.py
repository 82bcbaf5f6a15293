"""LoRA adapters of NeMo 1 and 2, as a low-rank update for each role."""

import re
from dataclasses import dataclass, field
from typing import Any

from trtllm_export.dtypes import FLOATS
from trtllm_export.errors import ExportError
from trtllm_export.plan.slots import Slot, entries, slot_shape, unpack
from trtllm_export.plan.views import LowRank, View
from trtllm_export.sources.binding import Stack
from trtllm_export.sources.fields import Fields
from trtllm_export.spec import Positive, Size
from trtllm_export.storage.tensors import StoredTensor

SITES = {
    "self_attention.linear_qkv": "qkv",
    "self_attention.linear_proj": "dense",
    "mlp.linear_fc1": "fc",
    "mlp.linear_fc2": "proj",
}
_ADAPTERS = {f"{linear}.adapter": site for linear, site in SITES.items()} | {
    "self_attention.adapter_layer.lora_kqv_adapter": "qkv",
    "self_attention.adapter_layer.lora_dense_attention_adapter": "dense",
    "mlp.adapter_layer.lora_hto4h_adapter": "fc",
    "mlp.adapter_layer.lora_4htoh_adapter": "proj",
}
_NAME = re.compile(r"(?:decoder|language_model\.encoder)\.layers\.(\d{1,6})\.(.*)\.linear_(in|out)\.weight")


@dataclass
class Adapter:
    what: str
    rank: int
    alpha: float
    layers: int
    base: str | None  # where the base model was during training
    matrices: dict[tuple[int, str], dict[str, StoredTensor]] = field(default_factory=dict, repr=False)


def is_adapter(tensors: dict[str, StoredTensor]) -> bool:
    return bool(tensors) and all("adapter" in name for name in tensors)


def read_adapter(
    document: dict[str, Any], format: str, tensors: dict[str, StoredTensor], layers: int, what: str
) -> Adapter:
    top = Fields(document, what)
    if format in ("nemo2", "bridge"):
        settings = top.section("model_transform" if format == "nemo2" else "peft")
        scheme, rank_field, base = settings.get("_target_", str).rpartition(".")[2], "dim", None
    else:
        settings = top.section("peft").section("lora_tuning")
        scheme, rank_field = top.section("peft").get("peft_scheme", str), "adapter_dim"
        base = top.get("restore_from_path", str, None)
    if scheme.lower() != "lora":
        raise ExportError(f"{what} is a {scheme} adapter, which is not supported", "Only plain LoRA can be merged.")
    settings.require_plain({"variant": ("nemo",), "weight_tying": (False,)})
    rank = settings.get(rank_field, Size)
    adapter = Adapter(what, rank, settings.get("alpha", Positive, float(rank)), layers, base)
    for name, tensor in tensors.items():
        match = _NAME.fullmatch(name)
        if not match or match[2] not in _ADAPTERS or tensor.dtype not in FLOATS:
            raise ExportError(
                f"{what} holds {name}, a kind of adapter that is not supported",
                "LoRA on the attention and dense MLP linears can be merged.",
            )
        adapter.matrices.setdefault((int(match[1]), _ADAPTERS[match[2]]), {})[match[3]] = tensor
    return adapter


def updates_by_slot(adapter: Adapter, stack: Stack, base: object) -> dict[Slot, LowRank]:
    """B's rows follow Megatron's fused matrices, whatever form the base is stored in."""
    spec, roles = stack.spec, stack.architecture.roles

    def misfit(cause: str) -> ExportError:
        return ExportError(f"{adapter.what} does not fit {base}", cause, "Pass the model that it was trained on.")

    if adapter.layers != spec.layers:
        raise misfit(f"It was trained on {adapter.layers} layers, and the model has {spec.layers}.")
    pending = dict(adapter.matrices)
    updates = {}
    for entry in entries(stack.architecture, spec, "mcore"):
        first = entry.slots[0]
        site = roles[first.role].site
        if site is None or first != Slot(first.role, "weight", first.layer) or first.layer is None:
            continue
        if (pair := pending.pop((first.layer, site), None)) is None:
            continue
        shapes = [slot_shape(roles[slot.role], "weight", spec) for slot in entry.slots]
        heights = [shape[0] for shape in shapes]
        for side, shape in (("in", (adapter.rank, shapes[0][1])), ("out", (sum(heights), adapter.rank))):
            if side not in pair or pair[side].shape != shape:
                found = list(pair[side].shape) if side in pair else "missing"
                raise misfit(f"linear_{side} for {entry.name} is {found}, but should be {list(shape)}.")
        for slot, left in zip(entry.slots, unpack(entry, View.of(pair["out"]), heights, spec.kv_heads), strict=True):
            updates[slot] = LowRank(left, View.of(pair["in"]), adapter.alpha / adapter.rank)
    if pending:
        layer, linear = min(pending)
        raise misfit(f"It adapts the {linear} linear of layer {layer}, which the model does not have.")
    return updates
