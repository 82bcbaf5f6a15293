"""Whether two tokenizers agree, and the tokens on which two models are compared."""

import random
from dataclasses import dataclass

from trtllm_export.errors import listing
from trtllm_export.runtime.codec import Codec
from trtllm_export.runtime.prompts import shipped_texts
from trtllm_export.runtime.results import Verification
from trtllm_export.storage.documents import as_list

SEQUENCE = 512  # tokens in a row, at most
_AWKWARD = (
    " leading and trailing ",
    "two  spaces\tand a tab\r\n\n\n",
    "e\u0301 \u00e9 \ufb01 \uff21",
    "1234567890 3.14",
)


def compare_tokenizers(model: Codec | None, original: Codec | None, result: Verification) -> None:
    if model is None or original is None:
        lacking = [name for name, codec in (("the model", model), ("the original", original)) if codec is None]
        result.checks["tokenizer"] = (
            f"not compared: {listing(lacking, 'and')} {'has' if lacking[1:] == [] else 'have'} none"
        )
        return
    ours, theirs = model.backend.get_vocab(), original.backend.get_vocab()
    # Sample texts reach few tokens, so each one on which the vocabularies disagree is tried as a text too.
    suspects = sorted(set(ours.items()) ^ set(theirs.items()), key=lambda item: item[::-1])
    spelled = [
        (model if ours.get(token) == number else original).backend.decode([number], skip_special_tokens=False)
        for token, number in suspects[:10_000]
    ]
    lines = [line for text in shipped_texts("calibration") for line in text.split("\n")]
    texts = [*spelled, *(f" {text}" for text in spelled), *_AWKWARD, *lines, *shipped_texts("evaluation")]
    for text in texts:
        found, expected = model.encode(text, special_tokens=False), original.encode(text, special_tokens=False)
        if found != expected:
            at = next((i for i, pair in enumerate(zip(found, expected, strict=False)) if pair[0] != pair[1]), 0)
            result.checks["tokenizer"] = "encodes differently"
            result.failures.append(
                f"the tokenizers encode {text[:60]!r} differently: from token {at} on, the model's gives "
                f"{found[at : at + 6]} and the original's {expected[at : at + 6]}"
            )
            break
    else:
        result.checks["tokenizer"] = f"the same ids on {len(texts)} texts"
    ours_special, theirs_special = _special_ids(model), _special_ids(original)
    for name, ids in ours_special.items():
        if ids != theirs_special[name]:
            result.notes.append(f"The {name} are {ids} in the model and {theirs_special[name]} in the original.")
    if model.tokenizer.chat_templates != original.tokenizer.chat_templates:
        result.notes.append("The chat templates differ, or only one side has one.")


def _special_ids(codec: Codec) -> dict[str, list[int]]:
    generation = codec.tokenizer.generation
    ids = {f"{role.upper()} ids": sorted(as_list(generation.get(f"{role}_token_id"))) for role in ("bos", "eos", "pad")}
    return ids | {"ids put around every text": codec.encode("")}


@dataclass(frozen=True)
class Sample:
    rows: list[list[int]]  # of equal length
    is_text: bool

    def targets(self) -> list[list[int]]:
        """The token that each position should predict, or -1."""
        return [[*row[1:], -1] if self.is_text else [-1] * len(row) for row in self.rows]


def sample_tokens(codec: Codec | None, texts: list[str], count: int, vocab: int, context: int) -> Sample:
    """Up to `count` tokens of the texts; random ones if there is no tokenizer, or the models lack its tokens."""
    length, text = min(count, context, SEQUENCE), "\n\n".join(texts)[: 32 * count]
    ids = [token for token in codec.encode(text, special_tokens=False) if token < vocab] if codec else []
    if codec is None or not ids:
        generator = random.Random(0)
        return Sample([generator.choices(range(vocab), k=length) for _ in range(count // length)], is_text=False)
    opening = [token for token in map(codec.tokenizer.id_of, codec.tokenizer.frame.before) if token is not None]
    opening = [token for token in opening if token < vocab][: length - 1]
    width = min(length - len(opening), len(ids))
    starts = range(0, len(ids) - width + 1, width)[: count // length]
    return Sample([opening + ids[start : start + width] for start in starts], is_text=True)
