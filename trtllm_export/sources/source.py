"""What every kind of source does: detect itself, and give its config, its weights and its tokenizer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from trtllm_export.base.errors import ExportError
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.tables.schema import Architecture
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.sources.tokenizers.generation import merge_generation, within
from trtllm_export.storage.documents import read_yaml
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.tensors import StoredTensor, Weights

Document = dict[str, Any]


class Doubt(NamedTuple):
    """A question that matters only if the model was trained on sequences longer than `length`."""

    length: int
    refusal: ExportError


@dataclass
class Description:
    """What a config says. The vocabulary, and a learned table's length, are settled later from the tensors."""

    specs: dict[str, ModelSpec]
    precision: str | None = None
    stated_vocab: int | None = None
    vocab_multiple: int = 1  # unstated vocabularies are padded to it
    context_field: str | None = "max_position_embeddings"  # where the context length came from
    hints: str = ""  # class names, in lower case
    architecture: Architecture | None = None  # where the config names it
    zero_centered: bool = False
    assumes_window_order: bool = False  # Gemma 2's, on which NeMo and Google differ
    doubts: list[Doubt] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    suspects: dict[str, str] = field(default_factory=dict)  # notes on facts that a converter may have got wrong
    window_notes: list[str] = field(default_factory=list)  # notes that --sliding-window settles
    window_faults: list[ExportError] = field(default_factory=list)  # and faults
    faults: list[ExportError] = field(default_factory=list)  # `inspect` shows these, and an export is refused


@dataclass
class Contents:
    """A described config and the tensors that go with it, before any has a role."""

    description: Description
    weights: Weights
    tensors: dict[str, StoredTensor]  # under the names that the tables use
    naming: str  # the tables' column for those names
    kv_groups: int | None = None  # into how many groups QKV's rows fall, if not one for each KV head
    prefixes: dict[str, str] = field(default_factory=dict)  # of the names in `tensors`, by kind of stack


class AdapterConfig(NamedTuple):
    scheme: str
    fields: Fields
    rank_field: str
    base: str | None = None  # where the base model was during training


@dataclass(frozen=True)
class Source(ABC):
    """A checkpoint that has been found. Making one reads nothing."""

    folder: Folder
    name: str = ""  # of its file within the folder, for a kind that is one file

    format: ClassVar[str]  # as `inspect --json` and export.json call it
    title: ClassVar[str]
    config_name: ClassVar[str]
    weight_names: ClassVar[str]  # a pattern for the files or folders of weights that lie beside the config
    model_section: ClassVar[str | None] = None  # the part of the config file that describes the model
    tying_field: ClassVar[str]
    window_order_field: ClassVar[str]
    window_orders: ClassVar[tuple[str, str]]  # its values that window the even layers, and the odd ones

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}" if self.name else str(self.folder)

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        return folder.file(cls.config_name) is not None

    @classmethod
    def detect_whole(cls, folder: Folder, names: Sequence[str]) -> bool:
        """Loggers and trainers leave configs about. Only one with weights among `names` is a checkpoint."""
        return cls.detect(folder) and any(re.fullmatch(cls.weight_names, name) for name in names)

    def read_document(self) -> tuple[File, Document]:
        """The whole config file."""
        file = self.folder.require(self.config_name)
        return file, read_yaml(file)

    def resolved(self, config: Document) -> Document:
        """The model's config once --set has been applied to it, with any references filled in."""
        return config

    @abstractmethod
    def read_contents(self, fields: Fields, document: Document, tables: Sequence[Architecture]) -> Contents: ...

    @abstractmethod
    def find_tokenizer(self, document: Document, override: Tokenizer | None) -> Tokenizer:
        """Raises NoTokenizer."""

    @abstractmethod
    def find_generation(self, document: Document) -> Document:
        """The generation defaults and special ids that it stores apart from its tokenizer."""

    def generation(self, document: Document) -> Document:
        return within(self.find_generation(document), 1 << 32)

    def tokenizer(self, document: Document, override: Tokenizer | None = None) -> Tokenizer:
        """With the source's generation defaults, which hold for an `override` too."""
        tokenizer = self.find_tokenizer(document, override)
        tokenizer.defaults = merge_generation(tokenizer.defaults, self.generation(document))
        return tokenizer

    def adapter_config(self, document: Fields) -> AdapterConfig:
        raise ExportError(f"{self} is a {self.title} adapter, which is not supported", "Merge it with peft first.")

    def training_length(self, document: Document) -> int | None:
        """The length of the sequences that it was trained on, if it records any training."""
        return None
