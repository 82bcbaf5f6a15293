"""`open_checkpoint`: any source as a spec, a tokenizer and lazy tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from trtllm_export.base.arguments import normalises_arguments
from trtllm_export.base.dtypes import FLOATS
from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg, SourceOptions, check_options
from trtllm_export.model.stacks import Model, Stack
from trtllm_export.model.tables.loading import built_in_architectures, load_model_map
from trtllm_export.model.tables.matching import choose_architecture
from trtllm_export.model.tables.schema import Architecture
from trtllm_export.model.tables.slots import EMBEDDING
from trtllm_export.sources.adapters.lora import is_adapter, merge_adapter, read_adapter
from trtllm_export.sources.adapters.peft_merge import merge_peft
from trtllm_export.sources.binding import Binder
from trtllm_export.sources.given_tokenizer import given_tokenizer
from trtllm_export.sources.hf.peft_folder import Peft, PeftAdapter, read_peft
from trtllm_export.sources.locate import canonical_name, locate
from trtllm_export.sources.runs import Location
from trtllm_export.sources.sizes import doubt_about_window_order, vocabulary_size, with_context, with_window
from trtllm_export.sources.source import Source
from trtllm_export.sources.stored import Stored, read_located
from trtllm_export.sources.tokenizers import NoTokenizer, Tokenizer
from trtllm_export.sources.tokenizers.folders import read_folder
from trtllm_export.sources.tokenizers.generation import merge_generation
from trtllm_export.storage.pickles import paused_collection
from trtllm_export.storage.tensors import StoredTensor, Weights
from trtllm_export.storage.versions import Versions

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from trtllm_export.storage.reading import Array


class StateDict(Mapping[str, "Array"]):
    """Tensors under their stored names, whole whatever the saving ranks were. Each look-up reads one from disk."""

    def __init__(self, tensors: dict[str, StoredTensor]) -> None:
        self.tensors = tensors

    def __getitem__(self, name: str) -> Array:
        from trtllm_export.storage.reading import read_tensor

        return read_tensor(self.tensors[name])

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


@dataclass(kw_only=True)
class Checkpoint(Model):
    """A model, with all that is known of the source that it came from."""

    source: str  # an absolute path, a URL or a hub name
    commit: str | None = None  # of a hub repository
    kind: type[Source] = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    weights: Weights = field(repr=False)
    tokenizer: Tokenizer | None = None
    missing_tokenizer: ExportError | None = field(default=None, repr=False)  # why there is none, unless by choice
    merged: bool = False  # with an adapter
    unknown_fields: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def format(self) -> str:
        return self.kind.format

    @property
    def state_dict(self) -> StateDict:
        return StateDict(self.weights.tensors)


@normalises_arguments
def open_checkpoint(path: PathArg, *, scratch: Path | None = None, **options: Unpack[SourceOptions]) -> Checkpoint:
    """Read a checkpoint's config and index, and check them against each other. The weights stay on disk.

    A gzip archive is expanded in `scratch`, by default the system's temporary folder.
    """
    check_options(options, SourceOptions)
    with paused_collection(), Versions().watching():
        return open_located(locate(path, scratch), path, scratch, options)


def open_located(location: Location, path: PathArg, scratch: Path | None, options: SourceOptions) -> Checkpoint:
    """`location` is where `path` leads."""
    own_tables = load_model_map(model_map) if (model_map := options.get("model_map")) else []
    overrides = options.get("overrides") or {}
    stored = read_located(location, overrides, [*own_tables, *built_in_architectures()])
    description, weights = stored.contents.description, stored.contents.weights
    takes_precision = weights.main_dtype == "float32" and description.precision in FLOATS
    checkpoint = Checkpoint(
        source=canonical_name(path),
        commit=stored.commit,
        label=str(stored.source),
        kind=type(stored.source),
        config=stored.config,
        weights=weights,
        dtype=str(description.precision) if takes_precision else weights.main_dtype,
        stacks=_choose_stacks(stored, own_tables or built_in_architectures(), options.get("sliding_window")),
        unknown_fields=description.unknown,
        suspects=description.suspects,
    )
    _find_tokenizer(checkpoint, stored, options)
    if is_adapter(stored):
        checkpoint.adapter = read_adapter(stored)
    else:
        _bind(checkpoint, stored, options)
    trained = [stored]
    lora = locate(given, scratch) if (given := options.get("lora")) else None
    beside = stored.source.folder if stored.contents.naming == "hf" and Peft.detect(stored.source.folder) else None
    if beside and lora and str(lora.folder) != str(beside):
        raise ExportError(
            f"{checkpoint} holds an adapter already, in adapter_config.json",
            "Convert it first, and merge --lora into the result.",
        )
    if peft := beside or (lora.folder if lora and Peft.detect(lora.folder) else None):
        _merge_peft(checkpoint, read_peft(peft), stored, options)
    elif lora:
        trained.append(read_located(lora, {}, built_in_architectures()))
        adapter = merge_adapter(trained[-1], stored, checkpoint.last_stack, overrides)
        checkpoint.merged = True
        weights.files += trained[-1].contents.weights.files
        checkpoint.notes.append(
            f"The {adapter.method} adapter (rank {adapter.rank}, alpha {adapter.alpha:g}) is merged in float32."
        )
    doubts = (doubt_about_window_order(it, checkpoint.spec, stored.source, overrides) for it in trained)
    checkpoint.faults = [*description.faults, *filter(None, doubts)]
    for doubt in description.doubts:
        if any((it.source.training_length(it.document) or 0) > doubt.length for it in trained):
            checkpoint.faults.append(doubt.refusal)
    if not options.get("sliding_window"):
        checkpoint.faults += description.window_faults
        description.notes[:0] = description.window_notes
    checkpoint.notes = [*stored.notes, *description.notes, *description.suspects.values(), *checkpoint.notes]
    return checkpoint


def _merge_peft(checkpoint: Checkpoint, adapter: PeftAdapter, base: Stored, options: SourceOptions) -> None:
    if checkpoint.adapter:
        raise ExportError(f"{checkpoint} is an adapter", "Pass the base model as SOURCE, and the adapter as --lora.")
    before, config, notes = checkpoint.spec, adapter.config, checkpoint.notes
    merge_peft(adapter, list(checkpoint.stacks.values()), checkpoint)
    checkpoint.merged = True
    checkpoint.weights.files += adapter.weights.files
    checkpoint.unknown_fields += adapter.unknown_fields
    notes.append(
        f"The {adapter.method} adapter in {adapter.folder} (rank {config.r}, alpha {config.lora_alpha:g}) "
        "is merged in float32."
    )
    if before.tied and not checkpoint.spec.tied:
        notes.append("The adapter makes the head differ from the embedding, so they are no longer tied.")
    if before.vocab != checkpoint.spec.vocab:
        notes.append(f"The adapter changes the vocabulary from {before.vocab:,} tokens to {checkpoint.spec.vocab:,}.")
    is_settled = options.get("tokenizer") or options.get("no_tokenizer") or adapter.folder is base.source.folder
    if not is_settled and (tokenizer := read_folder(adapter.folder)):
        tokenizer.append_unlisted(checkpoint.spec.vocab)
        tokenizer.defaults = merge_generation(tokenizer.defaults, base.source.generation(base.document))
        checkpoint.tokenizer, checkpoint.missing_tokenizer = tokenizer, None
        checkpoint.generation = tokenizer.generation
        notes += ["The tokenizer is the one that was saved with the adapter.", *tokenizer.notes]
    if checkpoint.tokenizer:
        notes += checkpoint.tokenizer.check_fit(checkpoint.spec.vocab, checkpoint)


def _choose_stacks(stored: Stored, tables: Sequence[Architecture], window: int | None) -> dict[str, Stack]:
    description, stacks = stored.contents.description, {}
    for name, spec in description.specs.items():
        architecture = description.architecture
        if window:
            architecture = architecture if spec.window else None  # its own class may have no window
            spec = with_window(spec, window)
        stacks[name] = Stack(spec, architecture or choose_architecture(spec, tables, description.hints, stored.source))
    return stacks


def _find_tokenizer(checkpoint: Checkpoint, stored: Stored, options: SourceOptions) -> None:
    try:
        if not options.get("no_tokenizer"):
            override = given_tokenizer(given) if (given := options.get("tokenizer")) else None
            checkpoint.tokenizer = stored.source.tokenizer(stored.document, override)
    except NoTokenizer as error:
        if options.get("tokenizer"):
            raise
        checkpoint.missing_tokenizer = error
    if tokenizer := checkpoint.tokenizer:
        checkpoint.generation = tokenizer.generation
        checkpoint.notes += tokenizer.notes
    else:
        checkpoint.generation = stored.source.generation(stored.document)


def _bind(checkpoint: Checkpoint, stored: Stored, options: SourceOptions) -> None:
    description = stored.contents.description
    binder = Binder(stored.contents, stored.source)
    stacks = list(checkpoint.stacks.values())
    rows = binder.height_of("embedding", stacks[0])
    vocab = vocabulary_size(rows, checkpoint.tokenizer, description, checkpoint) if rows else 1
    for stack in stacks:
        spec = with_context(
            stack.spec, binder.height_of("positions", stack), options.get("context_length"), description
        )
        predictors = binder.count_predictors(stack)
        like = binder.predictor_layers(stack) if predictors else spec.predictor_layers
        stack.spec = replace(spec, vocab=vocab, predictors=predictors, predictor_layers=like)
        binder.bind(stack)
    binder.finish(stacks)
    checkpoint.weights.ignored |= binder.ignored
    if any(name.startswith("mtp.") for name in binder.ignored):
        description.notes.append(
            f"Of the prediction (MTP) modules only the first is kept, since {checkpoint.model_type} names no more."
            if checkpoint.spec.predictors
            else f"The prediction (MTP) layers are dropped, since {checkpoint.model_type} has no place for them."
        )
    if binder.spare_head and stored.source.tying_field not in (options.get("overrides") or ()):
        _check_tied(checkpoint, binder.spare_head)


def _check_tied(checkpoint: Checkpoint, head: StoredTensor) -> None:
    from trtllm_export.storage.equality import same_rows

    embedding, field = checkpoint.last_stack.views[EMBEDDING], checkpoint.kind.tying_field
    if not same_rows(head, embedding.parts[0].tensor, embedding.height):
        raise ExportError(
            f"the config of {checkpoint} disagrees with its tensors",
            f"{field} is true, but {head.name} is stored and differs from the embedding.",
            f"Pass --set {field}=false to use that head, or --set {field}=true to drop it.",
        )
