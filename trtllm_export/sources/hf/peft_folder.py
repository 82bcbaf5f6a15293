"""A PEFT adapter's folder: its config, and its tensors by the module that they belong to."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import msgspec

from trtllm_export.base.dtypes import FLOATS
from trtllm_export.base.errors import ExportError
from trtllm_export.model.spec import Positive, Size
from trtllm_export.sources.hf.folder import HuggingFace
from trtllm_export.sources.hf.weights import read_hf_weights
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import Folder
from trtllm_export.storage.tensors import StoredTensor, Weights

CONFIG_NAME = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PIECE = re.compile(
    r"(?P<module>.+?)(?P<depth>(?:\.base_layer)*)\."
    r"(?P<piece>lora_(?:embedding_)?[AB]|lora_magnitude_vector|token_adapter\.trainable_tokens_delta)(?:\.weight)?"
)
_WRAPPERS = re.compile(r"\.(?:base_layer|token_adapter)(?=\.)")
# Saving the embedding layers, or all biases, leaves two more tensors beside a trained one in modules_to_save.
_SPARE = re.compile(r"(?P<module>.+\.)(?:modules_to_save|original_module)\.")
# The other ways to begin, such as PiSSA and LoftQ, change the base's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias", "megatron_config"),
    *("monteclora_config", "use_bdlora", "use_qalora"),
)
# These say how it was trained, or what its tensors show anyway.
_HARMLESS = {
    *("auto_mapping", "bias", "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out"),
    *("inference_mode", "layers_pattern", "layers_to_transform", "loftq_config", "lora_dropout", "megatron_core"),
    *("peft_version", "qalora_group_size", "revision", "runtime_config", "target_modules", "task_type"),
    "velora_config",
}
_Value = TypeVar("_Value")


class PeftConfig(msgspec.Struct):
    peft_type: str = "LORA"
    r: Size = 8
    lora_alpha: Positive = 8
    rank_pattern: dict[str, Size] = {}
    alpha_pattern: dict[str, Positive] = {}
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] = []
    target_parameters: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    base_model_name_or_path: str = ""

    def rank_and_factor(self, module: str) -> tuple[int, float]:
        rank = _first_match(self.rank_pattern, module, self.r)
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def tokens_of(self, module: str) -> list[int]:
        stated = self.trainable_token_indices
        return stated if isinstance(stated, list) else next((stated[it] for it in stated if module.endswith(it)), [])


def _first_match(patterns: Mapping[str, _Value], module: str, default: _Value) -> _Value:
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def ends_with_any(name: str, endings: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


@dataclass
class PeftAdapter:
    folder: Folder
    config: PeftConfig
    weights: Weights
    unknown_fields: list[str]
    # By module and depth. Where several parameters of one module are adapted, their adapters wrap one another.
    pieces: dict[tuple[str, int], dict[str, StoredTensor]] = field(default_factory=dict)
    whole: dict[str, StoredTensor] = field(default_factory=dict)  # by the name of the base's tensor that it replaces

    @property
    def method(self) -> str:
        return "DoRA" if self.config.use_dora else "rsLoRA" if self.config.use_rslora else "LoRA"


class Peft(HuggingFace):
    """An adapter alone. It says nothing of its base's mathematics, so it is found like a model but not read as one."""

    format = "peft"
    title = "PEFT adapter"
    config_name = CONFIG_NAME

    @classmethod
    def detect_whole(cls, folder: Folder, names: Sequence[str]) -> bool:
        return False  # a search for a model passes over it

    def read_document(self) -> NoReturn:
        raise ExportError(f"{self} is a PEFT adapter, not a model", "Pass its base model as SOURCE and this as --lora.")


def read_peft(folder: Folder) -> PeftAdapter:
    file = folder.require(CONFIG_NAME)
    stated = {name: value for name, value in read_json(file).items() if value is not None}
    config = typed(stated, PeftConfig, f"{file} cannot be used")
    _refuse_variants(config, stated, file)
    name = next(filter(folder.file, _WEIGHT_FILES), None)
    if name is None:
        raise ExportError(f"{folder} has an {CONFIG_NAME} but no adapter's weights", f"Expected {_WEIGHT_FILES[0]}.")
    weights = read_hf_weights(folder, name)
    weights.files.append(file)
    known = {*PeftConfig.__struct_fields__, *_HARMLESS}
    adapter = PeftAdapter(folder, config, weights, [name for name in stated if stated[name] and name not in known])
    trained = [name for name in weights.tensors if not _SPARE.match(name)]
    for name, tensor in weights.tensors.items():
        if tensor.dtype not in FLOATS:
            raise ExportError(f"{tensor} is {tensor.dtype}", "Only bfloat16, float16 and float32 weights can be read.")
        if (spare := _SPARE.match(name)) and any(it.startswith(spare["module"]) for it in trained):
            continue
        name = name.removeprefix("base_model.model.")
        if match := _PIECE.fullmatch(name):
            piece = match["piece"].removeprefix("lora_").removeprefix("embedding_").removeprefix("token_adapter.")
            adapter.pieces.setdefault((match["module"], match["depth"].count(".")), {})[piece] = tensor
        else:
            adapter.whole[_WRAPPERS.sub("", name)] = tensor
    if not adapter.pieces:
        raise ExportError(f"{weights.files[0]} holds no LoRA matrices", "The save went wrong. Use another checkpoint.")
    return adapter


def _refuse_variants(config: PeftConfig, stated: dict[str, Any], file: object) -> None:
    unsupported = [name for name in _VARIANTS if stated.get(name)]
    if config.peft_type != "LORA":
        unsupported.insert(0, "peft_type")
    if unsupported:
        raise ExportError(
            f"{file} has the unsupported setting {unsupported[0]}: {stated[unsupported[0]]!r:.100}",
            "LoRA, rsLoRA and DoRA can be merged. For this one, try peft's merge_and_unload.",
        )
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise ExportError(
            f"{file} has the unsupported setting init_lora_weights: {config.init_lora_weights!r}",
            "That changes the base's weights before training. Merge it with peft's merge_and_unload. If the base "
            "that you pass has been changed already, set it to true.",
        )
    for pattern in (*config.rank_pattern, *config.alpha_pattern):
        try:
            _first_match({pattern: 0}, "", 0)
        except re.error as error:
            raise ExportError(f"{file} cannot be used", f"{pattern!r} is no regular expression: {error}.") from error
