"""A TensorRT-LLM checkpoint as a source, to be split anew or written in another format."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from trtllm_export.base.errors import ExportError
from trtllm_export.model.spec import ModelSpec
from trtllm_export.model.split import Split
from trtllm_export.model.tables.schema import Architecture, Target
from trtllm_export.model.tables.slots import EMBEDDING, HEAD, entries
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.source import Contents, Description, Document, Source
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.sources.tokenizers.generation import read_generation, read_settings
from trtllm_export.sources.trtllm.checkpoint import TrtllmCheckpoint, read_trtllm_checkpoint
from trtllm_export.sources.trtllm.config import STACKS, ModelConfig
from trtllm_export.sources.trtllm.description import ask_what_was_lost, has_qkv_by_head, read_spec, table_of
from trtllm_export.sources.trtllm.ranks import check_mapping, join_ranks
from trtllm_export.sources.trtllm.tokenizer import stored_tokenizer
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.tensors import StoredTensor, Weights


class Trtllm(Source):
    format = "trtllm"
    title = "TensorRT-LLM checkpoint"
    config_name = "config.json"
    weight_names = r"rank\d+\.safetensors"
    tying_field = "share_embedding_table"
    window_order_field = "max_attention_window"
    window_orders = ("'[WINDOW, CONTEXT]'", "'[CONTEXT, WINDOW]'")

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        return cls.detect_whole(folder, folder.names())

    @classmethod
    def detect_whole(cls, folder: Folder, names: Sequence[str]) -> bool:
        if set(STACKS) <= set(names):
            return all(folder.file(f"{stack}/rank0.safetensors") for stack in STACKS)
        return cls.config_name in names and any(re.fullmatch(cls.weight_names, name) for name in names)

    def as_stored(self) -> TrtllmCheckpoint:
        if checkpoint := read_trtllm_checkpoint(self.folder, str(self)):
            return checkpoint
        raise ExportError(f"{self} has rank files, but its config.json names no architecture", "Restore that file.")

    def read_document(self) -> tuple[File, Document]:
        file = self.folder.file(self.config_name) or self.folder.require(f"decoder/{self.config_name}")
        return file, read_json(file)

    def read_contents(self, fields: Fields, document: Document, tables: Sequence[Architecture]) -> Contents:
        checkpoint = self.as_stored()
        weights, description = Weights("safetensors", {}, []), Description({})
        for name in checkpoint.parts:
            own = fields
            if name == "encoder":
                file = self.folder.require(f"{name}/{self.config_name}")
                own = Fields(read_json(file), file)
                weights.files.append(file)
            table = self._read_part(name, own, checkpoint.rank_files(name), tables, description, weights)
        # A class serves several tables, and its name breaks the tie.
        description.hints = checkpoint.model.architecture.lower()
        description.stated_vocab = fields.get("vocab_size", int)
        if "" in checkpoint.parts and not self._is_our_export():
            ask_what_was_lost(description, fields, table)
        prefixes = {name: f"{name}/" for name in checkpoint.parts if name}
        return Contents(description, weights, weights.tensors, "trtllm", prefixes=prefixes)

    def _read_part(
        self,
        name: str,
        fields: Fields,
        files: list[File],
        tables: Sequence[Architecture],
        description: Description,
        weights: Weights,
    ) -> Architecture:
        """Adds one stack to `description` and `weights`, and gives the table of its class."""
        model = typed(fields.values, ModelConfig, f"{fields.what} cannot be used")
        if quantization := str(model.quantization):
            raise ExportError(
                f"{self} is quantised, as {quantization}",
                "`build` takes it as it is. For another split or format, convert the model that it was made from.",
            )
        table, target = table_of(fields, tables)
        spec = read_spec(fields, model, target)
        split = _split(model, target, spec)
        check_mapping(split, len(files), spec, fields.what)
        fields.require_plain({"embedding_sharding_dim": (0, 1)})
        table_axis = fields.get("embedding_sharding_dim", int, 0)
        by_head = not has_qkv_by_head(spec) or fields.get("qkv_by_head", bool, True)
        tensors = join_ranks(files, table, spec, split, table_axis, by_head)
        description.specs[name] = replace(spec, tied=_drop_tied_head(tensors, table, spec))
        description.unknown += fields.unknown("trtllm")
        weights.tensors |= {f"{name}/{key}" if name else key: tensor for key, tensor in tensors.items()}
        weights.files += files
        return table

    def _is_our_export(self) -> bool:
        return str(read_settings(self.folder.file("export.json")).get("producer")).startswith("trtllm-export")

    def find_tokenizer(self, document: Document, override: Tokenizer | None) -> Tokenizer:
        return stored_tokenizer(self.as_stored()) if override is None else override

    def find_generation(self, document: Document) -> Document:
        return read_generation(self.folder.folder("tokenizer") or self.folder, document)


def _split(model: ModelConfig, target: Target, spec: ModelSpec) -> Split:
    tp, ep = model.mapping.tp_size, model.mapping.moe_ep_size
    if ep <= 0 < model.mapping.moe_tp_size:
        ep = tp // model.mapping.moe_tp_size
    is_parallel = target.always_parallel_embedding or model.use_parallel_embedding
    return Split(tp, model.mapping.pp_size, max(ep, 1) if spec.experts else 1, is_parallel)


def _drop_tied_head(tensors: dict[str, StoredTensor], table: Architecture, spec: ModelSpec) -> bool:
    """Whether it is tied. As a rule the head is stored even then, and the config does not say, so the values decide."""
    from trtllm_export.storage.equality import same_rows

    names = {entry.slots[0]: entry.name for entry in entries(table, spec, "trtllm", layers=())}
    if HEAD not in names or names[EMBEDDING] not in tensors:
        return False
    head = tensors.get(names[HEAD])
    if head and not same_rows(head, tensors[names[EMBEDDING]], spec.vocab):
        return False
    tensors.pop(names[HEAD], None)
    return True
