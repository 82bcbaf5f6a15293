"""A TensorRT-LLM checkpoint as any tool wrote it: a folder, or ModelOpt's .qnemo archive. No weight is read."""

from dataclasses import dataclass
from typing import Any, Literal

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.sources.trtllm.config import STACKS, ModelConfig
from trtllm_export.storage.archive import open_archive, open_in_place
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.places import Place, as_place, entry_at

# Where this toolkit, NeMo 2 and NeMo 1 leave the tokenizer.
TOKENIZER_FOLDERS = ("tokenizer", "huggingface_tokenizer", "nemo_context")
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer_config.yaml", "tokenizer.json")


@dataclass(frozen=True)
class Component:
    """What one run of trtllm-build takes: the whole model, or one of T5's stacks."""

    config: dict[str, Any]
    model: ModelConfig
    rank_bytes: list[int]

    @property
    def buildable_config(self) -> dict[str, Any]:
        """trtllm-build cannot copy a config that holds runtime_defaults, and 1.2 knows no mapping.auto_parallel."""
        config = {key: value for key, value in self.config.items() if key != "runtime_defaults" or value is None}
        if self.model.windows:  # so that the engine's own config keeps them
            config["max_attention_window"] = self.model.windows
        if "mapping" in config:
            config["mapping"] = {key: value for key, value in config["mapping"].items() if key != "auto_parallel"}
        return config


@dataclass(frozen=True)
class TrtllmCheckpoint:
    path: Place
    root: Folder
    parts: dict[str, Component]  # by subfolder: "" alone, or "encoder" and "decoder"

    @property
    def config(self) -> dict[str, Any]:
        return main_part(self.parts).config

    @property
    def model(self) -> ModelConfig:
        return main_part(self.parts).model

    @property
    def format(self) -> Literal["trtllm", "qnemo"]:
        return "qnemo" if self.model.from_modelopt or str(self.path).endswith(".qnemo") else "trtllm"

    @property
    def tp(self) -> int:
        return self.model.mapping.tp_size

    @property
    def pp(self) -> int:
        return self.model.mapping.pp_size

    @property
    def quantization(self) -> str | None:
        return self.model.quantization.quant_algo

    @property
    def kv_quantization(self) -> str | None:
        return self.model.quantization.kv_cache_quant_algo

    @property
    def rank_bytes(self) -> list[int]:
        return [sum(sizes) for sizes in zip(*(part.rank_bytes for part in self.parts.values()), strict=True)]

    @property
    def tokenizer_origin(self) -> str | None:
        return next((name for name in (*TOKENIZER_FOLDERS, *TOKENIZER_FILES) if name in self.root.names()), None)

    def rank_files(self, part: str) -> list[File]:
        return _rank_files(self.root, part, self.parts[part].model)

    def check_split(self, tp: int | None, pp: int | None) -> None:
        for option, wanted, fixed in (("--tp", tp, self.tp), ("--pp", pp, self.pp)):
            if wanted not in (None, fixed):
                redo = "quantise the original" if str(self.model.quantization) else "`convert` it"
                raise ExportError(
                    f"{self.path} cannot be built with {option} {wanted}",
                    f"It is already split, at TP {self.tp} and PP {self.pp}.",
                    f"Leave {option} out, or {redo} again with the split that you want.",
                )


def main_part(parts: dict[str, Component]) -> Component:
    """The part that generates tokens."""
    return parts.get("decoder") or parts[""]


def open_trtllm_checkpoint(path: PathArg) -> TrtllmCheckpoint | None:
    """None for anything else, such as a NeMo checkpoint, a Hugging Face folder, an engine or a hub name."""
    path = as_place(path)
    archive = entry_at(path) if str(path).endswith(".qnemo") else None
    root = open_archive(archive) if isinstance(archive, File) else open_in_place(path)
    return read_trtllm_checkpoint(root, path) if root else None


def read_trtllm_checkpoint(root: Folder, path: Place) -> TrtllmCheckpoint | None:
    if all(root.file(f"{stack}/config.json") for stack in STACKS):
        names: tuple[str, ...] = STACKS
    elif root.file("config.json"):
        names = ("",)
    else:
        return None
    parts = {}
    for name in names:
        file = root.require(f"./{name}/config.json")
        config = read_json(file)
        if "architecture" not in config:
            return None
        model = typed(config, ModelConfig, f"{file} cannot be used")
        parts[name] = Component(config, model, [rank.size for rank in _rank_files(root, name, model)])
    if len({len(part.rank_bytes) for part in parts.values()}) > 1:
        raise ExportError(f"{path} has an encoder and a decoder that are split differently", "Convert it again.")
    return TrtllmCheckpoint(path, root, parts)


def _rank_files(root: Folder, part: str, model: ModelConfig) -> list[File]:
    prefix = f"{part}/" if part else ""
    advice = f"Its config.json names {model.mapping.world_size} ranks. Copy or convert the checkpoint again."
    return [root.require(f"{prefix}rank{rank}.safetensors", advice) for rank in range(model.mapping.world_size)]
