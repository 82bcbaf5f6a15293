"""The saves of NeMo Automodel and of NeMo-RL's DTensor backend, which train transformers' own classes."""

import os
from collections.abc import Sequence

from trtllm_export.base.errors import ExportError
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.hf.folder import HuggingFace
from trtllm_export.sources.hf.shards import SHARD_FILE, read_shards, shard_files
from trtllm_export.sources.hf.weights import USUAL_FILES, read_hf_weights
from trtllm_export.sources.source import Document
from trtllm_export.storage.documents import read_yaml
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.tensors import Weights
from trtllm_export.storage.torch_dist import read_torch_dist

_ADAPTER_CONFIG = "automodel_peft_config.json"


class Automodel(HuggingFace):
    """One step's model/ folder. Its shards are preferred to a consolidated copy, which may be unfinished."""

    format = "automodel"
    title = "NeMo Automodel"

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        names = folder.names()
        if any(map(SHARD_FILE.fullmatch, names)) or _ADAPTER_CONFIG in names:
            return True
        if ".metadata" not in names or not {"metadata.json", "run_config.yaml", *USUAL_FILES}.isdisjoint(names):
            return False
        return cls.config_name in names or os.path.basename(os.path.abspath(folder.label)) == "model"

    @classmethod
    def detect_whole(cls, folder: Folder, names: Sequence[str]) -> bool:
        return cls.detect(folder)

    @property
    def weight_folder(self) -> Folder:
        return self.folder

    @property
    def config_folder(self) -> Folder:
        """A config.json that the user has put in the source's own folder comes first."""
        saved = map(self.weight_folder.folder, (".hf_metadata", "consolidated"))
        return next((it for it in (self.folder, *saved) if it and it.file(self.config_name)), self.folder)

    def base_model(self) -> str:
        return "the model that it was trained from"

    def read_document(self) -> tuple[File, Document]:
        if self.weight_folder.file(_ADAPTER_CONFIG):
            raise ExportError(
                f"{self} is a {self.title} adapter, not a model",
                f"Pass its base model as SOURCE, and {self.weight_folder} as --lora.",
            )
        if not self.config_folder.file(self.config_name):
            raise ExportError(
                f"{self} has weights but no config",
                f"{self.title} saved none. Copy the config.json of {self.base_model()} into {self}.",
            )
        return super().read_document()

    def read_weights(self, stated_file: str | None) -> Weights:
        folder = self.weight_folder
        if files := shard_files(folder):
            return read_shards(files, folder)
        if folder.file(".metadata"):
            return read_torch_dist(folder, lambda name: None)
        return read_hf_weights(folder.folder("consolidated") or folder, stated_file)


class NemoRL(Automodel):
    """One step's folder. Its second DTensor backend saves with Automodel, and its Megatron backend with Bridge."""

    format = "nemo-rl"
    title = "NeMo-RL"

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        weights = folder.folder("policy/weights")
        return weights is not None and bool(weights.file(".metadata") or weights.folder("model"))

    @property
    def weight_folder(self) -> Folder:
        return self.folder.folder("policy/weights/model") or self.folder.folder("policy/weights") or self.folder

    @property
    def tokenizer_folder(self) -> Folder:
        return self.folder.folder("policy/tokenizer") or self.config_folder

    def _policy(self) -> Fields:
        file = self.folder.file("config.yaml")
        return Fields(read_yaml(file) if file else {}, file).section("policy")

    def base_model(self) -> str:
        return str(self._policy().get("model_name", str, super().base_model()))

    def read_document(self) -> tuple[File, Document]:
        file, document = super().read_document()
        is_base_models = self.config_folder is self.folder
        return file, document | (dict(self._policy().section("hf_overrides").values) if is_base_models else {})

    def read_weights(self, stated_file: str | None) -> Weights:
        weights = super().read_weights(stated_file)
        if self.folder.file("policy/weights/.metadata"):  # the first backend saves {"model": state}
            weights.tensors = {name.removeprefix("model."): tensor for name, tensor in weights.tensors.items()}
        return weights
