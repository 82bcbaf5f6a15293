"""NeMo 1: a .nemo archive, or its unpacked folder."""

import re
from collections.abc import Sequence
from typing import Any

from trtllm_export.base.errors import ExportError
from trtllm_export.model.tables.schema import Architecture
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.megatron.base import MegatronSource, predates_mcore
from trtllm_export.sources.megatron.expert_fields import Shapes
from trtllm_export.sources.megatron.interpolation import resolve
from trtllm_export.sources.megatron.nemo1_fields import describe_nemo1
from trtllm_export.sources.megatron.rank_files import RANK_FOLDER
from trtllm_export.sources.megatron.weights import SavedWeights, read_distributed, read_ranks
from trtllm_export.sources.source import AdapterConfig, Contents, Description, Document
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.sources.tokenizers.checkpoints import find_named_tokenizer, portable_generation
from trtllm_export.sources.tokenizers.nemo_section import read_nemo1_section


class Nemo1(MegatronSource):
    format = "nemo1"
    title = "NeMo 1"
    config_name = "model_config.yaml"
    weight_names = rf"model_weights(\.ckpt)?|{RANK_FOLDER.pattern}"

    def resolved(self, config: Document) -> Document:
        return dict(resolve(config))

    def refuse_other_models(self, fields: Fields, document: Document) -> None:
        target = fields.get("target", str, "")
        if target.startswith("nemo.") and not re.search("GPT|T5", target.rpartition(".")[2]):
            raise ExportError(
                f"{fields.what} holds a {target.rpartition('.')[2]}, which is not supported",
                f"Its target is {target}. Only Megatron GPT and T5 language models can be exported.",
            )
        if fields.get("name", str, "") == "megatron_falcon_gpt":
            raise fields.unsupported("name", "Falcon's parallel attention and MLP have no mapping table.")

    def read_weights(self, fields: Fields) -> SavedWeights:
        if folder := self.folder.folder("model_weights"):
            return read_distributed(folder.folder("weights") or folder)
        return read_ranks(self.folder, "model_weights.ckpt", fields)

    def describe(self, fields: Fields, document: Document, shapes: Shapes) -> Description:
        is_t5 = any(name.startswith("enc_dec_model.") for name in shapes)
        return describe_nemo1(fields, is_t5, is_mcore=not predates_mcore(shapes))

    def read_contents(self, fields: Fields, document: Document, tables: Sequence[Architecture]) -> Contents:
        contents = super().read_contents(fields, document, tables)
        if contents.weights.main_dtype == "float16":
            contents.description.notes.append(
                "The weights are float16, which NeMo's Llama and Qwen2 converters write by default. If the original "
                "is bfloat16, its activations may overflow in float16: `verify` reports that, and --dtype bfloat16 "
                "avoids it."
            )
        return contents

    def find_tokenizer(self, document: Document, override: Tokenizer | None) -> Tokenizer:
        return find_named_tokenizer(read_nemo1_section(document, self.folder), document, self.folder, override)

    def find_generation(self, document: Document) -> Document:
        return portable_generation(read_nemo1_section(document, self.folder), self.folder)

    def adapter_config(self, document: Fields) -> AdapterConfig:
        peft, base = document.section("peft"), document.get("restore_from_path", str, None)
        return AdapterConfig(peft.get("peft_scheme", str), peft.section("lora_tuning"), "adapter_dim", base)

    def training_length(self, document: Document) -> int | None:
        """An import has a `data` section too, from the converter's template, but that names no data set."""
        data = Fields(document, self).section("data")
        fine_tuning = data.section("train_ds")
        if not fine_tuning.values and not data.get("data_prefix", Any, None):
            return None
        return fine_tuning.get("max_seq_length", int, None) or self.sequence_length(document)

    def sequence_length(self, document: Document) -> int | None:
        fields = Fields(document, self)
        lengths = [fields.get(name, int, None) for name in ("encoder_seq_length", "max_position_embeddings")]
        return next(filter(None, [fields.section("data").get("seq_length", int, None), *lengths]), None)
