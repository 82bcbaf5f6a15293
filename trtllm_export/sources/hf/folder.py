"""A Hugging Face folder."""

import re
from collections.abc import Sequence
from typing import Any

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.tables.schema import Architecture
from trtllm_export.model.tables.slots import EMBEDDING, HEAD, entries
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.hf.config import describe_hf
from trtllm_export.sources.hf.quantization import dequantized, read_quantization
from trtllm_export.sources.hf.t5 import describe_t5
from trtllm_export.sources.hf.weights import read_hf_weights
from trtllm_export.sources.source import Contents, Document, Source
from trtllm_export.sources.tokenizers import NoTokenizer, Tokenizer
from trtllm_export.sources.tokenizers.folders import VOCABULARY_FILES, read_folder
from trtllm_export.sources.tokenizers.generation import read_generation
from trtllm_export.storage.documents import read_json
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.tensors import StoredTensor, Weights

# What torch.compile, activation checkpointing and FSDP put into the names of the modules that they wrap.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class HuggingFace(Source):
    format = "hf"
    title = "Hugging Face"
    config_name = "config.json"
    weight_names = r".*\.safetensors(\.index\.json)?|pytorch_model.*\.bin(\.index\.json)?"
    tying_field = "tie_word_embeddings"
    window_order_field = "layer_types"
    window_orders = ("'[sliding_attention, full_attention]'", "'[full_attention, sliding_attention]'")

    @property
    def config_folder(self) -> Folder:
        return self.folder

    @property
    def tokenizer_folder(self) -> Folder:
        return self.config_folder

    def read_weights(self, stated_file: str | None) -> Weights:
        return read_hf_weights(self.folder, stated_file)

    def read_document(self) -> tuple[File, Document]:
        file = self.config_folder.require(self.config_name)
        document = read_json(file)
        if "architecture" in document or "pretrained_config" in document:
            raise ExportError(
                f"{self} is in TensorRT-LLM's form, but has no rank0.safetensors",
                "An engine cannot be converted. Pass the whole checkpoint that it was built from.",
            )
        return file, document

    def read_contents(self, fields: Fields, document: Document, tables: Sequence[Architecture]) -> Contents:
        quantization = read_quantization(self.folder, fields.get("quantization_config", Any, None))
        stated_file = fields.get("transformers_weights", str, None)
        if fields.get("model_type", str) == "t5":
            weights = self.read_weights(stated_file)
            return Contents(describe_t5(fields, tables, weights.tensors), weights, weights.tensors, "hf")
        description = describe_hf(fields, tables)
        weights = self.read_weights(stated_file)
        assert description.architecture is not None
        stored = weights.tensors
        if quantization.quant_algo:
            stored, weights.quantization = dequantized(weights, quantization), str(quantization)
            description.notes.append(f"It is quantised ({quantization}). An export has what is left of its weights.")
        tensors = _under_table_names(stored, description.architecture, description.specs[""])
        return Contents(description, weights, tensors, "hf")

    def find_tokenizer(self, document: Document, override: Tokenizer | None) -> Tokenizer:
        tokenizer = read_folder(self.tokenizer_folder) if override is None else override
        if tokenizer is None:
            raise NoTokenizer.because(self.folder, f"It has no {listing(VOCABULARY_FILES)}.")
        if isinstance(vocab := document.get("vocab_size"), int):
            tokenizer.append_unlisted(vocab)
        return tokenizer

    def find_generation(self, document: Document) -> Document:
        return read_generation(self.config_folder, document)


def _under_table_names(
    stored: dict[str, StoredTensor], architecture: Architecture, spec: ModelSpec
) -> dict[str, StoredTensor]:
    assert architecture.hf is not None
    tensors = {_WRAPPERS.sub("", name): tensor for name, tensor in stored.items()}
    outside = {entry.slots[0]: entry.name for entry in entries(architecture, spec, "hf", layers=())}
    # Some models are saved without the module that holds the head.
    prefix = architecture.hf.optional_prefix
    if other := architecture.hf.other_prefix:
        tensors = {re.sub(f"^{re.escape(other)}", prefix, name): tensor for name, tensor in tensors.items()}
    if not any(name.startswith(prefix) for name in tensors):
        tensors = {name if name in outside.values() else prefix + name: it for name, it in tensors.items()}
    # Of two tied tensors, a saver may keep either.
    embedding, head = outside.get(EMBEDDING, ""), outside.get(HEAD, "")
    if spec.tied and head in tensors and embedding not in tensors:
        tensors[embedding] = tensors.pop(head)
    return tensors
