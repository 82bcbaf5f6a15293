"""A Hugging Face config, read by running its table's config backwards."""

import re
from collections.abc import Container, Sequence
from typing import Any

from msgspec.structs import replace

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.tables.config_values import DERIVED, is_reference
from trtllm_export.model.tables.configs import UnreadableKey, read_config
from trtllm_export.model.tables.loading import built_in_architectures
from trtllm_export.model.tables.matching import describe_facts, unmet_where_present
from trtllm_export.model.tables.schema import HF_CLASS_KEYS, Architecture, Target
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.hf.spellings import in_table_keys
from trtllm_export.sources.source import Description
from trtllm_export.storage.documents import as_list

# Keys that transformers heeds in any class, or that other loaders do, with the values that leave the model as it is.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "configuration_files": ([],),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({}, []),
    "pruned_heads": ({},),
}
# Never unknown, since they are idle in most classes.
_WINDOW_KEYS = ("sliding_window", "max_window_layers", "layer_types")


def describe_hf(original: Fields, tables: Sequence[Architecture]) -> Description:
    architecture, target = _table_of(original, tables)
    _require_language_model(original, target)
    fields = original.respelled(in_table_keys(original, target))
    literals = {key: (value,) for key, value in (target.plain | target.literals).items() if key not in HF_CLASS_KEYS}
    fields.require_plain({key: values for key, values in _PLAIN.items() if key not in target.meanings} | literals)
    for key, (value,) in literals.items():
        if value is True and fields.values.get(key, True) is None:
            raise fields.unsupported(key, "transformers takes null for false, which no target expresses.")
    fields.asked.update(target.meanings, target.harmless)
    try:
        spec = read_config(target, fields.values, fields.what)
    except UnreadableKey as error:
        raise fields.unsupported(error.key, error.cause) from error
    if wrong := unmet_where_present(spec, architecture.when):
        keys = [key for key, name in target.meanings.items() if name[1:].removeprefix("hf_") in wrong]
        see = f" See {listing(keys, 'and')}." if keys else ""
        raise ExportError(
            f"{fields.what} does not fit the {architecture.name} table", f"It has {describe_facts(spec, wrong)}.{see}"
        )
    kinds = fields.get("layer_types", Any, None)
    if "layer_types" not in target.meanings and kinds not in (None, DERIVED["layer_types"].write(spec)):
        raise fields.unsupported("layer_types", "This class gives all its layers the same window.")
    fields.asked.add("sliding_window")  # a class without windows pays it no heed
    precision = fields.get("dtype", str, fields.get("torch_dtype", str, None))
    unknown = [name for name in fields.unknown("transformers") if name in original.values]
    return Description(
        {"": spec},
        precision=precision,
        stated_vocab=spec.vocab,
        architecture=_with_unread_keys(architecture, target, original, unknown),
        zero_centered=target.zero_centered,
        unknown=unknown,
    )


def class_for(model_type: str, keys: Container[str]) -> str:
    """The type that transformers' AutoConfig takes a config file for."""
    return "ministral" if model_type == "mistral" and "layer_types" in keys else model_type


def _with_unread_keys(architecture: Architecture, target: Target, fields: Fields, unknown: list[str]) -> Architecture:
    """Only a shipped table is tested to name every key that its class reads. For any other class, none is dropped."""
    if any(
        table.hf and table.hf.config["model_type"] == target.config["model_type"] for table in built_in_architectures()
    ):
        return architecture
    keys = (key for key in (*unknown, *_WINDOW_KEYS) if key in fields.values and key not in target.meanings)
    unread = {key: fields.values[key] for key in keys if not is_reference(fields.values[key])}
    return replace(architecture, hf=replace(target, harmless=unread | target.harmless))


def _table_of(fields: Fields, tables: Sequence[Architecture]) -> tuple[Architecture, Target]:
    model_type = class_for(fields.get("model_type", str), fields.values)
    targets = [(table, table.hf) for table in reversed(tables) if table.hf]
    known = {name: (table, hf) for table, hf in targets for name in (hf.config["model_type"], *hf.other_types)}
    if model_type not in known and fields.values.get("vision_config"):
        raise fields.unsupported(
            "model_type", "It has a vision tower, in vision_config. Only text models can be exported."
        )
    if model_type not in known:
        raise fields.unsupported("model_type", f"There are tables for {listing(sorted(map(str, known)), 'and', 50)}.")
    return known[model_type]


def _require_language_model(fields: Fields, target: Target) -> None:
    """transformers goes by model_type alone, and trainers save the names of their wrappers, such as FSDP's."""
    usual = str(as_list(target.config["architectures"])[0])
    without_head = re.sub("(ForCausalLM|LMHeadModel)$", "(Text)?Model", usual)
    for name in fields.get("architectures", list[str], []):
        if not re.search(f"(ForCausalLM|LMHeadModel|{without_head})$", name, re.IGNORECASE):
            raise fields.unsupported("architectures", f"Only {usual}, the language model, can be exported.")
    own_class = fields.get("auto_map", dict[str, Any], {}).get("AutoModelForCausalLM", usual)
    if str(own_class).rpartition(".")[2] != usual:
        raise fields.unsupported(
            "auto_map",
            f"The model has code of its own, which is never run. If it computes just what {usual} does, "
            "pass --set auto_map=null.",
        )
