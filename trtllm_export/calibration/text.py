"""The sample text, as rows of tokens."""

from collections.abc import Iterator, Sequence

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.runtime.text.codec import Codec
from trtllm_export.runtime.text.prompts import label_of, pieces, read_texts, shipped_texts

MOST_TOKENS = 1 << 17  # their hidden states are held in memory
_ROW = 512
_CONVERSATIONS, _TURN_CHARACTERS = 2, 200


def calibration_texts(path: PathArg | None) -> list[str]:
    """The paragraphs of a text file, the texts of a JSON Lines file, or by default the built-in ones."""
    texts = shipped_texts("calibration") if path is None else read_texts(path)
    sizes = list(map(len, texts))
    for found, limit, unit in (
        (sum(sizes), limits.CALIBRATION_CHARACTERS, "characters"),
        (max(sizes), limits.PROMPT_CHARACTERS, "characters in one paragraph"),
        (len(sizes), limits.TEXT_FILE_ENTRIES, "texts"),
    ):
        if path is not None and found > limit:
            raise ExportError(
                f"{label_of(path)} is over the limit of {limit:,} {unit}",
                "A few hundred typical samples are enough. Keep the first of them.",
            )
    return texts


def token_rows(codec: Codec, texts: Sequence[str], vocab: int, context: int) -> list[list[int]]:
    """Of one length, each begun as the tokenizer begins a text. A long text gives rows from all over it."""
    opening = codec.opening(vocab)[: context - 1]
    ids = [token for encoded in _encoded(codec, texts) for token in encoded if token < vocab]
    if not ids:
        raise ExportError("the calibration text has no tokens", "Give --calibration a file of ordinary text.")
    count = -(-len(ids) // (min(context, _ROW) - len(opening)))
    width = len(ids) // count
    taken = min(count, MOST_TOKENS // (len(opening) + width))
    starts = (row * count // taken * width for row in range(taken))
    return [opening + ids[start : start + width] for start in starts]


def _encoded(codec: Codec, texts: Sequence[str]) -> Iterator[list[int]]:
    if "default" in codec.tokenizer.chat_templates:  # a template's marker tokens often have the largest activations
        for question, answer in zip(texts[:_CONVERSATIONS], reversed(texts), strict=False):
            turns = [
                {"role": "user", "content": question[:_TURN_CHARACTERS]},
                {"role": "assistant", "content": answer[:_TURN_CHARACTERS]},
            ]
            try:
                yield codec.encode_chat(turns, awaiting_reply=False)
            except ExportError:
                break  # the template wants other roles; the plain texts remain
    for piece in pieces("\n\n".join(texts)):
        yield codec.encode(piece, special_tokens=False)
