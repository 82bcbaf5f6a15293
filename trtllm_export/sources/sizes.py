"""Settle the sizes that a config alone does not give: the vocabulary, the context and the window."""

from msgspec.structs import replace

from trtllm_export.errors import ExportError
from trtllm_export.options import SourceOptions
from trtllm_export.sources.fields import Description
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.spec import ModelSpec

_SPARE_TOKENS = 0.01  # Gemma 3's tokenizer has an image token for which its text models have no row


def vocabulary_size(rows: int, tokenizer: Tokenizer | None, description: Description, what: object) -> int:
    """A stated size is kept. Otherwise the rows beyond the tokenizer's are padding, which is not zero."""
    stated, notes = description.stated_vocab, description.notes
    size = stated or (tokenizer.size if tokenizer else rows)
    if tokenizer and tokenizer.size > (stated * (1 + _SPARE_TOKENS) if stated else rows):
        raise ExportError(
            f"the tokenizer does not fit {what}",
            f"{tokenizer.origin} has {tokenizer.size:,} tokens, but the model has only {stated or rows:,}.",
            "Pass the tokenizer that it was trained with as --tokenizer.",
        )
    if tokenizer and tokenizer.size > size:
        notes.append(
            f"The model has no rows for the tokenizer's last {tokenizer.size - size} tokens: do not send them."
        )
    if size < rows:
        notes.append(f"The embedding's {rows:,} rows are trimmed to the vocabulary of {size:,}; the rest is padding.")
    if not stated and rows - size >= description.vocab_multiple:
        notes.append(
            f"{rows - size:,} rows are more padding than the config explains. Check that this is the right tokenizer."
        )
    return size


def with_lengths(
    spec: ModelSpec, table_rows: int | None, options: SourceOptions, description: Description
) -> ModelSpec:
    """`table_rows` is the length of a learned table of positions."""
    context = options.get("context_length") or table_rows or spec.context
    if table_rows and context > table_rows:
        raise ExportError(
            f"--context-length {context} is beyond the model's reach",
            f"It has learned embeddings for {table_rows} positions. Use that or less.",
        )
    if not (options.get("context_length") or table_rows or description.states_context):
        description.faults.append(
            ExportError(
                "the config states no context length",
                "NeMo's Mistral importer loses it when a model has no window. Pass the original's as --context-length.",
            )
        )
    elif context == spec.window and not options.get("context_length"):
        description.notes.append(
            f"The context length equals the sliding window, {context}, which NeMo's Mistral importer stores in its "
            "place. If the original's is longer, pass --context-length."
        )
    return replace(spec, context=context)
