"""`open_checkpoint`: any source as a spec, a tokenizer and lazy tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from trtllm_export.dtypes import FLOATS
from trtllm_export.errors import ExportError
from trtllm_export.options import PathArg, SourceOptions, check_options
from trtllm_export.plan.matching import choose_architecture
from trtllm_export.plan.schema import Architecture
from trtllm_export.plan.tables import built_in_architectures, load_model_map
from trtllm_export.sources.binding import EMBEDDING, Binder, Stack
from trtllm_export.sources.locate import canonical_name
from trtllm_export.sources.lora import Adapter, is_adapter, read_adapter, updates_by_slot
from trtllm_export.sources.sizes import vocabulary_size, with_lengths
from trtllm_export.sources.stored import Stored, read_stored
from trtllm_export.sources.tokenizers import NoTokenizer, Tokenizer, find_tokenizer, stored_generation
from trtllm_export.spec import ModelSpec
from trtllm_export.storage.pickles import paused_collection
from trtllm_export.storage.tensors import StoredTensor, Weights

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


@dataclass
class Checkpoint:
    source: str  # an absolute path or a hub name
    label: str  # for messages
    format: str
    config: dict[str, Any] = field(repr=False)
    weights: Weights = field(repr=False)
    dtype: str  # that an export has by default
    stacks: dict[str, Stack] = field(default_factory=dict, repr=False)  # "", or "encoder" and "decoder"
    tokenizer: Tokenizer | None = None
    missing_tokenizer: ExportError | None = field(default=None, repr=False)  # why there is none, unless by choice
    generation: dict[str, Any] = field(default_factory=dict)
    adapter: Adapter | None = None  # set if the source itself is an adapter
    merged: Adapter | None = None
    unknown_fields: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    faults: list[ExportError] = field(default_factory=list)

    def __str__(self) -> str:
        return self.label

    @property
    def last_stack(self) -> Stack:
        return list(self.stacks.values())[-1]

    @property
    def spec(self) -> ModelSpec:
        """Of the decoder, if there is an encoder too."""
        return self.last_stack.spec

    @property
    def model_type(self) -> str:
        return self.last_stack.architecture.name.removesuffix("_decoder")

    @property
    def family(self) -> str:
        return self.last_stack.architecture.family

    @property
    def state_dict(self) -> StateDict:
        return StateDict(self.weights.tensors)


def open_checkpoint(path: PathArg, *, scratch: Path | None = None, **options: Unpack[SourceOptions]) -> Checkpoint:
    """Read a checkpoint's config and index, and check them against each other. The weights stay on disk.

    A gzip archive is expanded in `scratch`, by default the system's temporary folder.
    """
    check_options(options, SourceOptions)
    if options.get("tokenizer") and options.get("no_tokenizer"):
        raise ExportError("--tokenizer and --no-tokenizer contradict each other", "Pass one of them.")
    with paused_collection():
        return _open(path, scratch, options)


def _open(path: PathArg, scratch: Path | None, options: SourceOptions) -> Checkpoint:
    own = load_model_map(model_map) if (model_map := options.get("model_map")) else []
    stored = read_stored(path, options.get("overrides") or {}, [*own, *built_in_architectures()], scratch)
    location, description = stored.location, stored.description
    checkpoint = Checkpoint(
        canonical_name(path), str(location), location.format, stored.config, stored.weights, _default_dtype(stored)
    )
    checkpoint.stacks = _choose_stacks(stored, own, options)
    _find_tokenizer(checkpoint, stored, options)
    if is_adapter(stored.tensors):
        checkpoint.adapter = _adapter(stored)
    else:
        _bind(checkpoint, stored, options)
    if lora := options.get("lora"):
        _merge(checkpoint, read_stored(lora, {}, built_in_architectures(), scratch))
    checkpoint.unknown_fields, checkpoint.faults = description.unknown, description.faults
    checkpoint.notes = [*location.notes, *description.notes, *checkpoint.notes]
    return checkpoint


def _default_dtype(stored: Stored) -> str:
    sizes: Counter[str] = Counter()
    for tensor in stored.weights.tensors.values():
        sizes[tensor.dtype] += tensor.size * (tensor.dtype in FLOATS)
    dtype = max(sizes, key=sizes.__getitem__, default="float32")
    precision, notes = stored.description.precision, stored.description.notes
    if dtype == "float16" and stored.location.format == "nemo1":
        notes.append(
            "The weights are float16, which NeMo's Llama and Qwen2 converters write by default. If the original is "
            "bfloat16, its activations may overflow in float16: `verify` reports that, and --dtype bfloat16 avoids it."
        )
    return precision if dtype == "float32" and precision in FLOATS else dtype


def _choose_stacks(stored: Stored, own: list[Architecture], options: SourceOptions) -> dict[str, Stack]:
    description, stacks = stored.description, {}
    for name, spec in description.specs.items():
        architecture = description.architecture
        if window := options.get("sliding_window"):
            description.notes[:] = [note for note in description.notes if "--sliding-window" not in note]
            architecture = architecture if spec.window else None  # its own class may have no window
            spec = replace(spec, window=window)
        candidates = own or built_in_architectures()
        stacks[name] = Stack(
            spec, architecture or choose_architecture(spec, candidates, description.hints, stored.location)
        )
    return stacks


def _find_tokenizer(checkpoint: Checkpoint, stored: Stored, options: SourceOptions) -> None:
    place = (checkpoint.format, stored.document, stored.tokenizer_folder)
    try:
        if not options.get("no_tokenizer"):
            checkpoint.tokenizer = find_tokenizer(*place, options.get("tokenizer"))
    except NoTokenizer as error:
        if options.get("tokenizer"):
            raise
        checkpoint.missing_tokenizer = error
    checkpoint.generation = checkpoint.tokenizer.generation if checkpoint.tokenizer else stored_generation(*place)
    checkpoint.notes += checkpoint.tokenizer.notes if checkpoint.tokenizer else []


def _bind(checkpoint: Checkpoint, stored: Stored, options: SourceOptions) -> None:
    description = stored.description
    binder = Binder(stored.tensors, stored.naming, checkpoint)
    stacks = list(checkpoint.stacks.values())
    rows = binder.height_of("embedding", stacks[0])
    vocab = vocabulary_size(rows, checkpoint.tokenizer, description, checkpoint) if rows else 1
    for stack in stacks:
        spec = with_lengths(stack.spec, binder.height_of("positions", stack), options, description)
        stack.spec = replace(spec, vocab=vocab)
        binder.bind(stack, description.zero_centered, stored.saved_tp if description.heads_by_rank else spec.kv_heads)
    binder.finish(stacks)
    checkpoint.weights.ignored |= binder.ignored
    chosen = {"share_embeddings_and_output_weights", "tie_word_embeddings"} & set(options.get("overrides") or ())
    if binder.spare_head and not chosen:
        _check_tied(checkpoint, binder.spare_head)


def _check_tied(checkpoint: Checkpoint, head: StoredTensor) -> None:
    """A head that was trained apart differs from the embedding in any few rows."""
    from trtllm_export.storage.reading import first_rows_equal

    if not first_rows_equal(head, checkpoint.last_stack.views[EMBEDDING].parts[0].tensor):
        field = "tie_word_embeddings" if checkpoint.format == "hf" else "share_embeddings_and_output_weights"
        raise ExportError(
            f"the config of {checkpoint} disagrees with its tensors",
            f"{field} is true, but {head.name} is stored and differs from the embedding.",
            f"Pass --set {field}=false to use that head, or --set {field}=true to drop it.",
        )


def _adapter(stored: Stored) -> Adapter:
    specs, what = stored.description.specs, str(stored.location)
    if "" not in specs:
        raise ExportError(f"{what} is an adapter for T5, which is not supported", "Merge it in NeMo first.")
    return read_adapter(stored.document, stored.location.format, stored.tensors, specs[""].layers, what)


def _merge(checkpoint: Checkpoint, stored: Stored) -> None:
    if not is_adapter(stored.tensors) or checkpoint.adapter:
        culprit, kind = (checkpoint, "an adapter") if checkpoint.adapter else (stored.location, "a whole model")
        raise ExportError(f"{culprit} is {kind}", "Pass the base model as SOURCE, and the adapter as --lora.")
    checkpoint.merged = adapter = _adapter(stored)
    stack = checkpoint.last_stack
    for slot, update in updates_by_slot(adapter, stack, checkpoint).items():
        stack.views[slot] = stack.views[slot].add(update)
    checkpoint.weights.files += stored.weights.files
    checkpoint.notes.append(f"The LoRA adapter (rank {adapter.rank}, alpha {adapter.alpha:g}) is merged in float32.")
