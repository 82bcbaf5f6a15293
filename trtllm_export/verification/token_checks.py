"""Whether two tokenizers agree, and the tokens on which two models are compared."""

import random
from dataclasses import dataclass
from itertools import zip_longest

from trtllm_export.base.errors import listing
from trtllm_export.runtime.text.codec import Codec
from trtllm_export.runtime.text.prompts import shipped_texts
from trtllm_export.verification.auto_tokenizer import LoadedTokenizer
from trtllm_export.verification.results import Verification

SEQUENCE = 512  # tokens in a row, at most
_MOST_SUSPECTS = 10_000
_AWKWARD = (
    " leading and trailing ",
    "two  spaces\tand a tab\r\n\n\n",
    "e\u0301 \u00e9 \ufb01 \uff21",
    "1234567890 3.14",
)


def compare_tokenizers(model: Codec | None, original: Codec | None, result: Verification) -> None:
    if model is None or original is None:
        lacking = [name for name, codec in (("the model", model), ("the original", original)) if codec is None]
        verb = "has" if len(lacking) == 1 else "have"
        result.checks["tokenizer"] = f"not compared: {listing(lacking, 'and')} {verb} none"
        return
    ours, theirs = LoadedTokenizer(model), LoadedTokenizer(original)
    result.notes += [*ours.notes, *theirs.notes]
    texts = _texts(ours, theirs)
    failure = _compare_ids(ours, theirs, texts, result.notes)
    if failure is None and model.tokenizer.defines_frame and original.tokenizer.defines_frame:
        failure = _compare_ids(ours, theirs, ["a"], result.notes, special_tokens=True)
    result.checks["tokenizer"] = "encodes differently" if failure else f"the same ids on {len(texts)} texts"
    if failure:
        result.failures.append(failure)
    found, expected = ours.settings(), theirs.settings()
    for name in found:
        if found[name] != expected[name]:
            values = f"{found[name]!s:.200} in the model and {expected[name]!s:.200} in the original"
            result.notes.append(f"The tokenizers differ in their {name}: {values}.")
    if ours.chat_templates != theirs.chat_templates:
        result.notes.append("The chat templates differ, or only one side has one.")


def _texts(model: LoadedTokenizer, original: LoadedTokenizer) -> list[str]:
    ours, theirs = model.backend.get_vocab(), original.backend.get_vocab()
    # Sample texts reach few tokens, so each one on which the vocabularies disagree is tried as a text too.
    suspects = sorted(ours.items() ^ theirs.items(), key=lambda item: item[::-1])
    spelled = [
        (model if ours.get(token) == number else original).backend.decode([number], skip_special_tokens=False)
        for token, number in suspects[:_MOST_SUSPECTS]
    ]
    added = {token.content for side in (model, original) for token in side.backend.get_added_tokens_decoder().values()}
    amid_text = [f"a {token} b{token}c" for token in sorted(added)[:_MOST_SUSPECTS]]
    lines = [line for text in shipped_texts("calibration") for line in text.split("\n")]
    return [*spelled, *(f" {text}" for text in spelled), *_AWKWARD, *lines, *shipped_texts("evaluation"), *amid_text]


def _compare_ids(
    model: LoadedTokenizer, original: LoadedTokenizer, texts: list[str], notes: list[str], special_tokens: bool = False
) -> str | None:
    """The first difference, in words. One that comes only from transformers' version is noted, once."""
    how = " with special tokens" if special_tokens else ""
    disputed = []
    for text in texts:
        found, expected = model.encode(text, special_tokens), original.encode(text, special_tokens)
        if found == expected:
            continue
        ours, theirs = model.encode_as_stored(text, special_tokens), original.encode_as_stored(text, special_tokens)
        if not any(ids in (expected, theirs) for ids in (found, ours) if ids is not None):
            at = next(i for i, pair in enumerate(zip_longest(found, expected)) if pair[0] != pair[1])
            return (
                f"the tokenizers encode {text[:60]!r}{how} differently: from token {at} on, the model's gives "
                f"{found[at : at + 6]} and the original's {expected[at : at + 6]}"
            )
        disputed.append(text)
    if disputed:
        notes.append(
            f"This version of transformers departs from the tokenizer's files on {len(disputed)} of {len(texts)} "
            f"texts{how}, such as {disputed[0][:40]!r}. Those were compared as this toolkit reads the files."
        )
    return None


@dataclass(frozen=True)
class Sample:
    rows: list[list[int]]  # of equal length
    is_text: bool
    is_cut: bool = False  # the text has more tokens than were wanted

    def targets(self) -> list[list[int]]:
        """The token that each position should predict, or -1."""
        return [[*row[1:], -1] if self.is_text else [-1] * len(row) for row in self.rows]


def sample_tokens(codec: Codec | None, texts: list[str], count: int, vocab: int, context: int) -> Sample:
    """Up to `count` tokens of the texts; random ones if there is no tokenizer, or the models lack its tokens."""
    most_rows = -(-count // min(context, SEQUENCE))
    length, text = count // most_rows, "\n\n".join(texts)[: 32 * count]
    ids = [token for token in codec.encode(text, special_tokens=False) if token < vocab] if codec else []
    if codec is None or not ids:
        generator = random.Random(0)
        return Sample([generator.choices(range(vocab), k=length) for _ in range(most_rows)], is_text=False)
    opening = codec.opening(vocab)[: length - 1]
    room = length - len(opening)
    rows = min(-(-len(ids) // room), most_rows)
    width = min(len(ids) // rows, room)
    starts = range(0, rows * width, width)
    return Sample([opening + ids[start : start + width] for start in starts], True, len(ids) > most_rows * room)
