"""A checkpoint as it is stored: its config read and described, and its tensors found, but no roles given yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from trtllm_export.errors import ExportError, listing
from trtllm_export.options import PathArg
from trtllm_export.plan.schema import Architecture
from trtllm_export.plan.slots import entries
from trtllm_export.sources import nemo1, nemo2
from trtllm_export.sources.fields import Description, Fields, apply_overrides
from trtllm_export.sources.gated_rows import mend_adapter_rows, put_gates_first
from trtllm_export.sources.hf import describe_hf, read_hf_weights
from trtllm_export.sources.interpolation import resolve
from trtllm_export.sources.lightning import read_lightning_config
from trtllm_export.sources.locate import RANK_FOLDER, Location, locate
from trtllm_export.sources.megatron_weights import by_layer_and_expert, read_megatron_weights
from trtllm_export.storage.documents import read_json, read_yaml
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.tensors import StoredTensor, Weights

_CONFIG_FILES = {"nemo1": "model_config.yaml", "nemo2": "context/model.yaml", "bridge": "run_config.yaml"}
_MODEL_SECTIONS = {"nemo2": "config", "bridge": "model"}


@dataclass
class Stored:
    location: Location
    document: dict[str, Any]  # the whole config file
    config: dict[str, Any]  # the model's section of it
    description: Description
    weights: Weights
    tensors: dict[str, StoredTensor]  # under the names that the tables use
    naming: str  # the tables' column for those names
    saved_tp: int = 1

    @property
    def tokenizer_folder(self) -> Folder:
        root = self.location.folder
        return (root.folder("context") if self.location.format == "nemo2" else None) or root


def read_stored(
    source: PathArg, overrides: Mapping[str, Any], candidates: Sequence[Architecture], scratch: Path | None
) -> Stored:
    location = locate(source, scratch)
    file, document = _read_document(location)
    section = _MODEL_SECTIONS.get(location.format)
    original = Fields(document, file).get(section, dict[str, Any]) if section else document
    config = apply_overrides(original, overrides)
    if location.format == "nemo1":
        config = resolve(config)
    document = document | {section: config} if section else config
    fields = Fields(config, file)
    stored = (_read_hf if location.format == "hf" else _read_megatron)(location, document, fields, candidates)
    stored.weights.files.append(file)
    for name in overrides:
        if (field := name.partition(".")[0]) not in original and field not in fields.asked:
            similar = get_close_matches(field, [*original, *fields.asked], 3)
            advice = f"Did you mean {listing(dict.fromkeys(similar))}?" if similar else "Use the source's own names."
            raise ExportError(f"--set {name} would have no effect on {file}", f"There is no such field. {advice}")
    return stored


def _read_document(location: Location) -> tuple[File, dict[str, Any]]:
    folder = location.folder
    if location.format == "hf":
        file = folder.require("config.json")
        document = read_json(file)
        if "architecture" in document or "pretrained_config" in document:
            raise ExportError(f"{folder} is already in TensorRT-LLM's form", "Convert the model that it was made from.")
        return file, document
    if location.format != "lightning":
        file = folder.require(_CONFIG_FILES[location.format])
        return file, read_yaml(file)
    name = location.name or "common.pt"
    first_rank = next(filter(RANK_FOLDER.fullmatch, folder.names()), ".")
    file = folder.file(name) or folder.require(f"{first_rank}/{name}")
    return file, read_lightning_config(file)


def _read_hf(
    location: Location, document: dict[str, Any], fields: Fields, candidates: Sequence[Architecture]
) -> Stored:
    if location.folder.file("hf_quant_config.json"):
        raise ExportError(f"{location} is quantised", "Convert the 16-bit model that it was made from.")
    description = describe_hf(fields, candidates)
    weights = read_hf_weights(location.folder)
    architecture = description.architecture
    assert architecture and architecture.hf
    # Some models are saved without the wrapper that holds the head.
    prefix = architecture.hf.optional_prefix
    wrapped = any(name.startswith(prefix) for name in weights.tensors)
    outside = {entry.name for entry in entries(architecture, description.specs[""], "hf", layers=())}
    tensors = {name if wrapped or name in outside else prefix + name: it for name, it in weights.tensors.items()}
    return Stored(location, document, document, description, weights, tensors, "hf")


def _read_megatron(location: Location, document: dict[str, Any], fields: Fields, _: Sequence[Architecture]) -> Stored:
    is_nemo2 = location.format in _MODEL_SECTIONS
    hints = nemo2.class_names(document, fields)
    if is_nemo2:
        nemo2.refuse_other_models(fields, hints)
    else:
        nemo1.refuse_other_models(fields)
    weights, saved_tp = read_megatron_weights(location, fields)
    is_t5 = any(name.startswith("enc_dec_model.") for name in weights.tensors)
    description = nemo2.describe_nemo2(fields, hints) if is_nemo2 else nemo1.describe_nemo1(fields, is_t5)
    gated = any(spec.gated for spec in description.specs.values())
    if saved_tp > 1 and gated:
        put_gates_first(weights.tensors, saved_tp)
    tensors = by_layer_and_expert(weights)
    mend_adapter_rows(tensors, gated)
    naming = "legacy" if is_t5 or any(name.startswith("language_model.") for name in tensors) else "mcore"
    return Stored(location, document, dict(fields.values), description, weights, tensors, naming, saved_tp)
