"""Settle what a config alone does not: the vocabulary, the context and the windows."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from trtllm_export.base.errors import ExportError
from trtllm_export.model.facts import with_settings
from trtllm_export.model.flattening import ByLayer, by_layer, in_layers
from trtllm_export.model.spec import ModelSpec
from trtllm_export.sources.source import Description, Source
from trtllm_export.sources.stored import Stored
from trtllm_export.sources.tokenizers import Tokenizer


def vocabulary_size(rows: int, tokenizer: Tokenizer | None, description: Description, what: object) -> int:
    """A stated size is kept. Otherwise the rows beyond the tokenizer's are padding, which is not zero."""
    stated, notes = description.stated_vocab, description.notes
    size = stated or (tokenizer.size if tokenizer else rows)
    if tokenizer:
        notes += tokenizer.check_fit(stated or rows, what, may_exceed=bool(stated))
    if size < rows:
        notes.append(f"The embedding's {rows:,} rows are trimmed to the vocabulary of {size:,}; the rest is padding.")
    if not stated and rows - size >= description.vocab_multiple:
        notes.append(
            f"{rows - size:,} rows are more padding than the config explains. Check that this is the right tokenizer."
        )
    return size


def with_context(spec: ModelSpec, table_rows: int | None, given: int | None, description: Description) -> ModelSpec:
    """`table_rows` is the length of a learned table of positions, and `given` is --context-length."""
    if table_rows and given and given > table_rows:
        raise ExportError(
            f"--context-length {given} is beyond the model's reach",
            f"It has learned embeddings for {table_rows} positions. Use that or less.",
        )
    return replace(spec, context=given or table_rows or _stated_context(spec, description))


def _stated_context(spec: ModelSpec, description: Description) -> int:
    field = description.context_field
    if field == "max_position_embeddings" or spec.positions == "relative":
        return spec.context
    original = max(getattr(scaling, "original_context", 0) for scaling in in_layers(spec.rope_scaling, spec.layers))
    advice = "If the model takes longer sequences, pass --context-length."
    if field is None:
        description.faults.append(
            ExportError(
                "the config states no context length",
                "NeMo's Mistral importer loses it when a model has no window. Pass the original's as --context-length.",
            )
        )
    elif spec.context < original:
        description.notes.append(
            f"The context length is RoPE's original length, {original:,}, because the config states only {field} "
            f"{spec.context:,}, the length of training. {advice}"
        )
    elif spec.context == spec.window:
        description.notes.append(
            f"The context length equals the sliding window, {spec.context}, which NeMo's Mistral importer stores as "
            f"{field}. {advice}"
        )
    else:
        description.notes.append(f"The context length is {field}, {spec.context:,}, the length of training. {advice}")
    return max(spec.context, original)


def with_window(spec: ModelSpec, window: int) -> ModelSpec:
    """--sliding-window. The same layers are windowed as before, or all of them if none was."""
    if "attention" not in in_layers(spec.mixer, spec.layers):
        raise ExportError("--sliding-window does not apply to this model", "None of its mixers can have a window.")
    if isinstance(spec.window, ByLayer):
        return with_settings(spec, "--sliding-window", window=by_layer(old and window for old in spec.window))
    return with_settings(spec, "--sliding-window", window=window)


def doubt_about_window_order(
    trained: Stored, spec: ModelSpec, source: Source, overrides: Mapping[str, Any]
) -> ExportError | None:
    """`trained` is the source or its adapter. The orders agree within the window, so short training suits both."""
    field, window = source.window_order_field, max(window or 0 for window in in_layers(spec.window, spec.layers))
    if not trained.contents.description.assumes_window_order or field in overrides or not window:
        return None
    length = trained.source.training_length(trained.document)
    if length is None or length <= window:
        return None
    even, odd = source.window_orders
    return ExportError(
        f"{trained.source} does not say which of its layers are windowed",
        f"It is a Gemma 2 that was trained on sequences of {length:,} tokens, beyond its window of {window:,}. "
        "NeMo windows the odd layers. Google's model windows the even ones, as Megatron-Bridge does from 0.6.",
        f"Pass --set {field}={odd} for the order that NeMo trained it with, or --set {field}={even} for Google's.",
    )
