"""A tokenizer.json. It travels byte for byte unless the files around it say something that it lacks."""

from __future__ import annotations

from typing import Any

import msgspec

from trtllm_export.sources.tokenizers.vocabulary import (
    QWEN2_PATTERN,
    AddedToken,
    Frame,
    Json,
    TokenIds,
    Vocabulary,
    decode_json,
    read_bytes,
    unusable,
)
from trtllm_export.storage.files import File

EXPECTED = "a valid tokenizer.json"


class _Model(msgspec.Struct):
    vocab: TokenIds | list[tuple[str, float]]
    type: str = ""


class _Outline(msgspec.Struct):
    """The merges, which are most of the file, are skipped."""

    model: _Model
    added_tokens: list[AddedToken] = []
    pre_tokenizer: Json | None = None
    post_processor: Json | None = None
    truncation: Json | None = None
    padding: Json | None = None


class _Processor(msgspec.Struct):
    type: str
    single: list[dict[str, dict[str, str | int]]] = []
    processors: list[_Processor] = []
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None


class ReadyVocabulary(Vocabulary):
    def __init__(self, file: File) -> None:
        outline = decode_json(read_bytes(file, EXPECTED), _Outline, file, EXPECTED)
        vocab = outline.model.vocab
        if not vocab:
            raise unusable(file, EXPECTED, "Its vocabulary is empty")
        self.file = file
        self.kind = f"Hugging Face {outline.model.type or 'tokenizer.json'}"
        self.ids = vocab if isinstance(vocab, dict) else {token: index for index, (token, _) in enumerate(vocab)}
        self.added = tuple(sorted(outline.added_tokens, key=lambda token: token.id))
        self.adds_prefix_space = bool((outline.pre_tokenizer or {}).get("add_prefix_space"))
        self.is_qwen = msgspec.json.encode(QWEN2_PATTERN) in msgspec.json.encode(outline.pre_tokenizer)
        self._resizes = bool(outline.truncation or outline.padding)
        if outline.post_processor:
            self.frame = _frame(decode_json(msgspec.json.encode(outline.post_processor), _Processor, file, EXPECTED))

    def _parts(self) -> dict[str, Any]:
        return decode_json(read_bytes(self.file, EXPECTED), dict[str, msgspec.Raw], self.file, EXPECTED)

    def stages(self, added: list[AddedToken]) -> Json:
        # A stored length limit is left over from training, and would cut or pad every prompt.
        return self._parts() | {"added_tokens": added, "truncation": None, "padding": None}

    def serialize(self, added: list[AddedToken], frame: Frame) -> bytes:
        if tuple(added) == self.added and frame == self.frame and not self._resizes:
            return read_bytes(self.file, EXPECTED)
        framing = {} if frame == self.frame else {"post_processor": self.post_processor(added, frame)}
        return msgspec.json.encode(self.stages(added) | framing)


def _frame(processor: _Processor) -> Frame:
    if processor.cls and processor.sep:
        return Frame((processor.cls[0],), (processor.sep[0],))
    for inner in map(_frame, processor.processors):
        if inner != Frame():
            return inner
    before: list[str] = []
    after: list[str] = []
    side = before
    for item in processor.single:
        if "SpecialToken" in item:
            side.append(str(item["SpecialToken"].get("id")))
        else:
            side = after
    return Frame(tuple(before), tuple(after))
