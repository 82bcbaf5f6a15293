"""Megatron-Bridge: one iteration's folder, which holds its config beside its weights."""

import re

from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron import classes
from trtllm_export.sources.megatron.base import MegatronSource, counts_steps
from trtllm_export.sources.megatron.core_fields import describe_core
from trtllm_export.sources.megatron.expert_fields import Shapes
from trtllm_export.sources.megatron.fsdp import with_fsdp_undone
from trtllm_export.sources.megatron.weights import SavedWeights, read_distributed
from trtllm_export.sources.source import AdapterConfig, Description, Document
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.sources.tokenizers.checkpoints import configured_generation, find_named_tokenizer
from trtllm_export.sources.tokenizers.nemo_section import read_bridge_section
from trtllm_export.storage.files import File


class Bridge(MegatronSource):
    format = "bridge"
    title = "Megatron-Bridge"
    config_name = "run_config.yaml"
    weight_names = r"\.metadata|metadata\.json|.*\.distcp"
    model_section = "model"

    def read_document(self) -> tuple[File, Document]:
        file, document = super().read_document()
        return file, document | {"model": _flattened(Fields(document, file).section("model"))}

    def refuse_other_models(self, fields: Fields, document: Document) -> None:
        classes.refuse_other_models(fields, [fields.get("_target_", str, "")])

    def read_weights(self, fields: Fields) -> SavedWeights:
        return with_fsdp_undone(read_distributed(self.folder), self.folder, fields)

    def describe(self, fields: Fields, document: Document, shapes: Shapes) -> Description:
        return describe_core(fields, [fields.get("_target_", str, "")], shapes)

    def find_tokenizer(self, document: Document, override: Tokenizer | None) -> Tokenizer:
        return find_named_tokenizer(read_bridge_section(document, self.folder), document, self.folder, override)

    def find_generation(self, document: Document) -> Document:
        return configured_generation(document.get("model"), self.folder)

    def adapter_config(self, document: Fields) -> AdapterConfig:
        peft = document.section("peft")
        base = document.section("checkpoint").get("pretrained_checkpoint", str, None)
        return AdapterConfig(peft.get("_target_", str).rpartition(".")[2], peft, "dim", base)

    def training_length(self, document: Document) -> int | None:
        fields = Fields(document, self)
        dataset, is_later_iteration = fields.section("dataset"), re.search(r"iter_0*[1-9]\d*$", str(self))
        if not (dataset.values or is_later_iteration or counts_steps(self.folder.file("common.pt"), "iteration")):
            return None
        lengths = [dataset.get(name, int, None) for name in ("seq_length", "sequence_length")]
        return next(filter(None, [*lengths, fields.section("model").get("seq_length", int, None)]), None)


def _flattened(model: Fields) -> Document:
    """From 0.8 on, most settings lie a level down, and the hub name in a section of its own."""
    inner = {name: model.section(name).values for name in ("transformer", "extra_checkpoint_metadata")}
    own = {name: value for name, value in model.values.items() if name not in inner}
    hub_name = inner["extra_checkpoint_metadata"].get("hf_model_id")
    return {**inner["transformer"], **own, **({"hf_model_id": hub_name} if hub_name else {})}
