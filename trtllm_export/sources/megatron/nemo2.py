"""NeMo 2: a folder with context/ and weights/."""

from typing import Any

from trtllm_export.base.errors import ExportError
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron import classes
from trtllm_export.sources.megatron.base import MegatronSource, counts_steps
from trtllm_export.sources.megatron.core_fields import describe_core
from trtllm_export.sources.megatron.expert_fields import Shapes
from trtllm_export.sources.megatron.weights import SavedWeights, read_distributed
from trtllm_export.sources.source import AdapterConfig, Description, Document
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.sources.tokenizers.checkpoints import configured_generation, find_named_tokenizer
from trtllm_export.sources.tokenizers.nemo_section import read_nemo2_section
from trtllm_export.storage.documents import read_json
from trtllm_export.storage.files import Folder
from trtllm_export.storage.pickles import parsing


class Nemo2(MegatronSource):
    format = "nemo2"
    title = "NeMo 2"
    config_name = "context/model.yaml"
    weight_names = r"weights|\.metadata"
    model_section = "config"

    @property
    def tokenizer_folder(self) -> Folder:
        return self.folder.folder("context") or self.folder

    @property
    def weight_folder(self) -> Folder:
        folder = self.folder.folder("weights") or (self.folder if self.folder.file(".metadata") else None)
        if folder is None:
            raise ExportError(f"{self.folder} lacks weights/", "Copy the whole checkpoint again.")
        return folder

    def refuse_other_models(self, fields: Fields, document: Document) -> None:
        classes.refuse_other_models(fields, _class_names(fields, document))

    def read_weights(self, fields: Fields) -> SavedWeights:
        return read_distributed(self.weight_folder)

    def describe(self, fields: Fields, document: Document, shapes: Shapes) -> Description:
        return describe_core(fields, _class_names(fields, document), shapes)

    def find_tokenizer(self, document: Document, override: Tokenizer | None) -> Tokenizer:
        return find_named_tokenizer(
            read_nemo2_section(document, self.tokenizer_folder), document, self.tokenizer_folder, override
        )

    def find_generation(self, document: Document) -> Document:
        return configured_generation(document.get("config"), self.tokenizer_folder)

    def adapter_config(self, document: Fields) -> AdapterConfig:
        transform = document.section("model_transform")
        return AdapterConfig(transform.get("_target_", str).rpartition(".")[2], transform, "dim")

    def training_length(self, document: Document) -> int | None:
        data_module = self._data_module()
        if data_module is None and not counts_steps(self.weight_folder.file("common.pt"), "global_step"):
            return None
        stated = (data_module or {}).get("seq_length")
        return (
            stated if isinstance(stated, int) else Fields(document, self).section("config").get("seq_length", int, None)
        )

    def _data_module(self) -> dict[str, Any] | None:
        """The arguments that the trainer's data module was given, from Fiddle's graph of objects."""
        if (file := self.folder.file("context/io.json")) is None:
            return None
        with parsing(file, "Fiddle's graph of objects"):
            for key, node in read_json(file).get("objects", {}).items():
                if "data_module" in key or "<root>.extra['datamodule']" in node.get("paths", ()):
                    arguments = dict(node.get("items", ()))
                    return {"seq_length": arguments.get("Attr(name='seq_length')", {}).get("value")}
        return None


def _class_names(fields: Fields, document: Document) -> list[str]:
    """Of the model, and of its config."""
    return [str(part["_target_"]) for part in (document, fields.values) if part.get("_target_")]
