"""LoRA adapters of NeMo 1, NeMo 2 and Bridge: reading one, and merging it into its base."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trtllm_export.base.dtypes import FLOATS
from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.differences import differing_settings, in_words, with_tanh_gelu
from trtllm_export.model.facts import title
from trtllm_export.model.spec import ModelSpec, Positive, Size
from trtllm_export.model.stacks import Adapter, Stack
from trtllm_export.model.tables.loading import built_in_architectures
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.stored import Stored, read_stored

_NEMO1_ADAPTERS = {
    "adapter_layer.lora_kqv_adapter": "linear_qkv.adapter",
    "adapter_layer.lora_dense_attention_adapter": "linear_proj.adapter",
    "adapter_layer.lora_hto4h_adapter": "linear_fc1.adapter",
    "adapter_layer.lora_4htoh_adapter": "linear_fc2.adapter",
    "language_model.encoder.": "decoder.",
}
_NAME = re.compile(
    r"(?P<module>(?:decoder|mtp)\.layers\.\d+\.(?:\w+\.)*(?:linear_\w+|\w+_proj))"
    r"\.adapter\.linear_(?P<side>in|out)\.weight(?P<piece>\.\w+)?"
)
_ROUTER_BIAS = ".router.expert_bias"
# NeMo's importers change or lose these, so an adapter's config may differ in them from that of its true base.
_LOST_ON_IMPORT = {"vocab", "context", "tied", "window", "rope_scaling", "renormalised"}
_COUNTED_FROM_TENSORS = {"predictors"}


def is_adapter(stored: Stored) -> bool:
    names = [name for name in stored.contents.tensors if not name.endswith(_ROUTER_BIAS)]
    return bool(names) and all("adapter" in name for name in names)


def read_adapter(stored: Stored) -> Adapter:
    label = str(stored.source)
    if "" not in stored.contents.description.specs:
        raise ExportError(f"{label} is an adapter for T5, which is not supported", "Merge it in NeMo first.")
    scheme, fields, rank_field, base = stored.source.adapter_config(Fields(stored.document, label))
    if scheme.lower() != "lora":
        raise ExportError(f"{label} is a {scheme} adapter, which is not supported", "Only plain LoRA can be merged.")
    fields.require_plain({"variant": ("nemo",), "weight_tying": (False,)})
    rank = fields.get(rank_field, Size)
    adapter = Adapter(label, rank, fields.get("alpha", Positive, float(rank)), base)
    for name, tensor in stored.contents.tensors.items():
        if ".experts." in name:
            raise ExportError(
                f"{label} holds {name}, an adapter on routed experts, which is not supported",
                "Merge it with the tool that trained it.",
            )
        match = _NAME.fullmatch(_in_newer_spelling(name))
        if not (match or name.endswith(_ROUTER_BIAS)) or tensor.dtype not in FLOATS:
            raise ExportError(
                f"{label} holds {name}, a kind of adapter that is not supported",
                "LoRA on the linears of mixers, dense MLPs and shared experts can be merged.",
            )
        if match:
            adapter.matrices.setdefault(match["module"], {})[match["side"] + (match["piece"] or "")] = tensor
        else:
            adapter.replaced[name] = tensor
    return adapter


def _in_newer_spelling(name: str) -> str:
    for old, new in _NEMO1_ADAPTERS.items():
        name = name.replace(old, new)
    return name


def merge_adapter(stored: Stored, base: Stored, stack: Stack, overrides: Mapping[str, Any]) -> Adapter:
    """Add the adapter's updates to the views of the base's stack."""
    if not is_adapter(stored) or is_adapter(base):
        culprit, kind = (base, "an adapter") if is_adapter(base) else (stored, "a whole model")
        raise ExportError(f"{culprit.source} is {kind}", "Pass the base model as SOURCE, and the adapter as --lora.")
    adapter, trained_on = read_adapter(stored), stored.contents.description.specs[""]
    differing = _differences(trained_on, stack.spec)
    if differing and overrides:  # what --set changed is meant to differ
        with suppress(ExportError):
            unchanged = read_stored(base.source, {}, [stack.architecture, *built_in_architectures()])
            of_file = _differences(trained_on, list(unchanged.contents.description.specs.values())[-1])
            differing = [name for name in differing if name in of_file]
    if differing:
        contrasts = (
            f"{title(name)} {in_words(trained_on.facts[name])} (here {in_words(stack.spec.facts[name])})"
            for name in differing
        )
        raise adapter.misfit(base.source, f"It was trained on a model with {listing(contrasts, 'and', 6)}.")
    for slot, update in adapter.updates(stack, base.source).items():
        stack.views[slot] = stack.views[slot].add(update)
    stack.views |= adapter.replacements(stack, base.source)
    return adapter


def _differences(trained_on: ModelSpec, base: ModelSpec) -> list[str]:
    differing = differing_settings(with_tanh_gelu(trained_on), with_tanh_gelu(base))
    return [name for name in differing if name not in _LOST_ON_IMPORT | _COUNTED_FROM_TENSORS]
