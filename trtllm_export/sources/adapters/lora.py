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
    r"\.adapter\.(?:adapter_(?P<branch>(?:q|k|v|gate|up)\.))?"
    r"(?:linear_(?P<side>in|out)\.weight(?P<piece>\.\w+)?|weight_magnitude)"
)
_METHODS = {"lora": "LoRA", "dora": "DoRA", "canonicallora": "canonical LoRA"}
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
    if (method := _METHODS.get(scheme.lower())) is None:
        raise ExportError(
            f"{label} is a {scheme} adapter, which is not supported", "LoRA, canonical LoRA and DoRA can be merged."
        )
    fields.require_plain({"variant": ("nemo",), "weight_tying": (False,), "experts_shared_outer_loras": (False,)})
    rank = fields.get(rank_field, Size)
    adapter = Adapter(label, rank, fields.get("alpha", Positive, float(rank)), base, method)
    for name, tensor in stored.contents.tensors.items():
        match = _NAME.fullmatch(_in_newer_spelling(name))
        if not ((match and _belongs_to(method, match)) or name.endswith(_ROUTER_BIAS)) or tensor.dtype not in FLOATS:
            raise ExportError(
                f"{label} holds {name}, a kind of adapter that is not supported",
                f"{method} on the linears of mixers, MLPs and experts can be merged.",
            )
        if match:
            key = (match["branch"] or "") + (match["side"] or "magnitude") + (match["piece"] or "")
            adapter.matrices.setdefault(match["module"], {})[key] = tensor
        else:
            adapter.replaced[name] = tensor
    if method == "DoRA":
        _check_dora(adapter)
    if any("q.in" in matrices for matrices in adapter.matrices.values()):
        adapter.concatenates_qkv = _concatenates_qkv(stored, fields)
    return adapter


def _belongs_to(method: str, name: re.Match[str]) -> bool:
    return method == "canonical LoRA" if name["branch"] else bool(name["side"]) or method == "DoRA"


def _check_dora(adapter: Adapter) -> None:
    for module, matrices in adapter.matrices.items():
        kind = module.rpartition(".")[2]
        if ".experts." in module or not kind.startswith("linear_"):
            cause = "DoRA can be merged into attention, dense MLPs and shared experts."
        elif kind in ("linear_proj", "linear_fc2") and "in" in matrices and len(matrices["in"].chunks) > 1:
            cause = "Under TP each rank scaled it by the lengths of its own columns, which no one matrix expresses."
        else:
            continue
        raise ExportError(f"{adapter.label} has DoRA on {module}, which cannot be merged", cause)


def _concatenates_qkv(stored: Stored, fields: Fields) -> bool:
    """Bridge stopped in January 2026. Its config first shows that in April, by a new field."""
    if stored.source.format == "nemo2":
        return True
    if "normalize_moe_lora" not in fields.values:
        raise ExportError(
            f"{stored.source} does not say how its canonical LoRA ordered Q, K and V",
            "Bridge changed that on 2 January 2026. If a later one trained it, add normalize_moe_lora: false under "
            "peft in run_config.yaml. Earlier ones are not supported.",
        )
    return False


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
    differing = differences(trained_on, stack.spec)
    if differing and overrides:  # what --set changed is meant to differ
        with suppress(ExportError):
            unchanged = read_stored(base.source, {}, [stack.architecture, *built_in_architectures()])
            of_file = differences(trained_on, list(unchanged.contents.description.specs.values())[-1])
            differing = [name for name in differing if name in of_file]
    refuse_differences(adapter, trained_on, stack.spec, differing, base.source)
    for slot, adaptation in adapter.updates(stack, base.source).items():
        stack.views[slot] = stack.views[slot].add(*adaptation)
    stack.views |= adapter.replacements(stack, base.source)
    return adapter


def refuse_differences(
    adapter: Adapter, trained_on: ModelSpec, spec: ModelSpec, names: list[str], base: object
) -> None:
    if names:
        contrasts = (
            f"{title(name)} {in_words(trained_on.facts[name])} (here {in_words(spec.facts[name])})" for name in names
        )
        raise adapter.misfit(base, f"It was trained on a model with {listing(contrasts, 'and', 6)}.")


def differences(trained_on: ModelSpec, base: ModelSpec) -> list[str]:
    differing = differing_settings(with_tanh_gelu(trained_on), with_tanh_gelu(base))
    return [name for name in differing if name not in _LOST_ON_IMPORT | _COUNTED_FROM_TENSORS]
