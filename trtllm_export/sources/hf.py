"""Hugging Face models: the table's config read backwards, and the weight files."""

from collections.abc import Sequence
from typing import Any

from trtllm_export import limits
from trtllm_export.errors import ExportError, damaged, listing
from trtllm_export.plan.config_values import layer_types, reference
from trtllm_export.plan.schema import Architecture, Target
from trtllm_export.plan.slots import allowed_values, unmet
from trtllm_export.sources.fields import Description, Fields, make_spec
from trtllm_export.spec import ModelSpec, Size, describe_field
from trtllm_export.storage.documents import read_json
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.pickles import parsing
from trtllm_export.storage.safetensors import read_safetensors
from trtllm_export.storage.tensors import StoredTensor, Weights
from trtllm_export.storage.torch_zip import TorchFile

_RENAMED = {"_sliding_window_pattern": "sliding_window_pattern", "num_local_experts": "num_experts"}


def describe_hf(original: Fields, candidates: Sequence[Architecture]) -> Description:
    model_type = original.get("model_type", str)
    known = {found.hf.config.get("model_type"): (found, found.hf) for found in reversed(candidates) if found.hf}
    if model_type not in known:
        raise original.unsupported("model_type", f"There are tables for {listing(sorted(map(str, known)), 'and', 30)}.")
    architecture, target = known[model_type]
    original.require_plain({"quantization_config": (), "add_cross_attention": (False,)})
    fields = Fields(target.defaults | _in_old_style(original), original.what)
    fields.asked = original.asked
    spec = _read_spec(fields, architecture, target)
    if wrong := unmet(architecture.when, spec):
        found = listing((describe_field(spec, name) for name in wrong), "and")
        raise ExportError(f"{fields.what} does not fit the {architecture.name} table", f"It has {found}.")
    if fields.get("layer_types", list[str], None) not in (None, layer_types(spec)):
        raise fields.unsupported("layer_types", "The windowed layers must repeat in the pattern of the model's class.")
    fields.asked.update(target.harmless)
    fields.asked.add("sliding_window")  # where the class has none, layer_types or use_sliding_window would show it
    return Description(
        {"": spec},
        precision=fields.get("dtype", str, fields.get("torch_dtype", str, None)),
        stated_vocab=spec.vocab,
        architecture=architecture,
        zero_centered=target.zero_centered,
        unknown=[name for name in fields.unknown() if name in original.values],
    )


def _in_old_style(fields: Fields) -> dict[str, Any]:
    """The tables use transformers 4's keys. Version 5 renames a few, and gathers the RoPE settings in a section."""
    config = dict(fields.values)
    rope = fields.section("rope_parameters")
    if "full_attention" in rope.values:
        local = rope.section("sliding_attention")
        local.require_plain({"rope_type": ("default",)})
        config["rope_local_base_freq"] = local.get("rope_theta", float)
        rope = rope.section("full_attention")
    if rope.values:
        spread = {key: rope.values[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope.values}
        scaling = {key: value for key, value in rope.values.items() if key not in spread}
        spread["rope_scaling"] = None if scaling.get("rope_type", scaling.get("type")) in (None, "default") else scaling
        for key, value in spread.items():
            if config.setdefault(key, value) != value:
                raise ExportError(
                    f"{fields.what} contradicts itself",
                    f"{key} is {config[key]}, but {rope.prefix[:-1]} gives {value}. Set it only there.",
                )
    for new, old in _RENAMED.items():
        if new in config:
            fields.asked.add(new)
            config.setdefault(old, config[new])
    return config


def _read_spec(fields: Fields, architecture: Architecture, target: Target) -> ModelSpec:
    facts = architecture.when | target.allows
    values = {name: allowed_values(fact)[0] for name, fact in facts.items() if name in ModelSpec.__struct_fields__}
    for key, template in target.config.items():
        found = fields.get(key, Any, None)
        if (value := reference(template)) is None:
            if key == "architectures" and found not in (None, template):
                raise fields.unsupported(key, f"Only {template[0]}, the language model, can be exported.")
            fields.require_plain({key: (template,)})
        elif found is not None:
            try:
                values |= value.read(found)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise fields.unsupported(key, "No target of this tool expresses it.") from error
    keys = {template: key for key, template in target.config.items() if isinstance(template, str)}
    for name in ("layers", "hidden", "heads", "vocab", "context"):
        values[name] = fields.get(keys.get(f"${name}", name), Size)
    derived = {
        "kv_heads": values["heads"],
        "head_size": values["hidden"] // values["heads"],
        "ffn": 4 * values["hidden"],
    }
    return make_spec(derived | values, fields.what)


def read_hf_weights(folder: Folder) -> Weights:
    kinds = (("safetensors", "model.safetensors", read_safetensors), ("torch", "pytorch_model.bin", _read_torch))
    for storage, single, read in kinds:
        if folder.file(single):
            names = [single]
        elif index := folder.file(f"{single}.index.json"):
            with parsing(index, "an index of weight files"):
                names = sorted(set(map(str, read_json(index, limits.INDEX_BYTES)["weight_map"].values())))
        else:
            continue
        weights = Weights(storage, {}, [])
        for name in names:
            weights.files.append(folder.require(name))
            tensors = read(weights.files[-1])
            if twice := tensors.keys() & weights.tensors.keys():
                raise damaged(folder, f"{min(twice)} is stored in two files")
            weights.tensors |= tensors
        return weights
    raise ExportError(f"{folder} has a config.json but no weights", "Expected model.safetensors or pytorch_model.bin.")


def _read_torch(file: File) -> dict[str, StoredTensor]:
    saved = TorchFile(file)
    with parsing(file, "a state dict"):
        return {str(name): saved.tensor(record, name) for name, record in saved.value.items()}
