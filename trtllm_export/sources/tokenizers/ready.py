"""A tokenizer.json. It travels byte for byte unless the files around it say something that it lacks."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from trtllm_export.sources.tokenizers.byte_level import BYTE_TOKENS
from trtllm_export.sources.tokenizers.sentencepiece_model import SPACE
from trtllm_export.sources.tokenizers.vocabulary import (
    QWEN2_PATTERN,
    QWEN3_5_PATTERN,
    AddedToken,
    Frame,
    Json,
    TokenIds,
    Vocabulary,
    decode_json,
    read_bytes,
    split_stage,
    unusable,
)
from trtllm_export.storage.documents import as_list
from trtllm_export.storage.files import File

EXPECTED = "a valid tokenizer.json"


class _Model(msgspec.Struct):
    vocab: TokenIds | list[tuple[str, float]]
    type: str = ""
    # Each of these, if set, makes a BPE model give other ids.
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    ignore_merges: bool = False
    unk_token: str | None = None
    byte_fallback: bool = False


class _Resizing(msgspec.Struct):
    """Truncation or padding."""

    direction: Literal["Left", "Right"] = "Right"
    pad_token: str | None = None


class _Outline(msgspec.Struct):
    """The merges, which are most of the file, are skipped."""

    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: Json | None = None
    pre_tokenizer: Json | None = None
    decoder: Json | None = None
    post_processor: Json | None = None
    truncation: _Resizing | None = None
    padding: _Resizing | None = None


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
        self.stored_settings = _stored_settings(outline)
        self._stages = {name: getattr(outline, name) for name in ("normalizer", "pre_tokenizer", "decoder")}
        self._replaced: Json = {}
        splitter = outline.pre_tokenizer or {}
        self.is_plain_byte_level = splitter.get("type") == "ByteLevel"
        self.adds_prefix_space = self.is_plain_byte_level and bool(splitter.get("add_prefix_space"))
        self.qwen_pattern = next((it for it in (QWEN2_PATTERN, QWEN3_5_PATTERN) if _is_qwen(outline, it)), None)
        self._resizes = bool(outline.truncation or outline.padding)
        if outline.post_processor:
            self.frame = _frame(decode_json(msgspec.json.encode(outline.post_processor), _Processor, file, EXPECTED))

    def step_types(self, stage: str) -> list[str]:
        return [str(step.get("type")) for step in _steps(self._stages[stage])]

    @property
    def escapes_spaces(self) -> bool:
        """Whether it was converted from a SentencePiece model."""
        return SPACE in self.ids and "ByteLevel" not in self.step_types("pre_tokenizer")

    def replace_stages(self, stages: Json) -> None:
        changed = {name: stage for name, stage in stages.items() if stage != self._stages[name]}
        self._stages |= changed
        self._replaced |= changed

    def set_prefix_space(self, wanted: bool) -> None:
        """As in transformers 4, this reaches only a byte-level stage that stands alone."""
        if self.is_plain_byte_level:
            self.replace_stages({"pre_tokenizer": self._stages["pre_tokenizer"] | {"add_prefix_space": wanted}})
            self.adds_prefix_space = wanted

    def _parts(self) -> dict[str, Any]:
        return decode_json(read_bytes(self.file, EXPECTED), dict[str, msgspec.Raw], self.file, EXPECTED)

    def stages(self, added: list[AddedToken]) -> Json:
        # A stored length limit is left over from training, and would cut or pad every prompt.
        return self._parts() | self._replaced | {"added_tokens": added, "truncation": None, "padding": None}

    def serialize(self, added: list[AddedToken], frame: Frame) -> bytes:
        if tuple(added) == self.added and frame == self.frame and not (self._resizes or self._replaced):
            return read_bytes(self.file, EXPECTED)
        framing = {} if frame == self.frame else {"post_processor": self.post_processor(added, frame)}
        return msgspec.json.encode(self.stages(added) | framing)


def _steps(stage: Json | None) -> list[Json]:
    """A stage's steps, be it one or a sequence of them."""
    if stage is None:
        return []
    inner = as_list(stage.get("normalizers", stage.get("pretokenizers", stage)))
    return [step for step in inner if isinstance(step, dict)]


def _is_qwen(outline: _Outline, pattern: str) -> bool:
    model, splitters = outline.model, _steps(outline.pre_tokenizer)
    if not isinstance(model.vocab, dict) or model.type not in ("BPE", "") or len(splitters) != 2:
        return False
    split, to_bytes = splitters
    # Qwen2's class drops a byte that the vocabulary lacks.
    replaces_bytes = (model.unk_token or model.byte_fallback) and not model.vocab.keys() >= BYTE_TOKENS
    return (
        _steps(outline.normalizer) == [{"type": "NFC"}]
        and split == split_stage(pattern)
        and to_bytes.items() >= {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}.items()
        and not (model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix or model.ignore_merges)
        and not replaces_bytes
    )


def _stored_settings(outline: _Outline) -> dict[str, str]:
    settings = {}
    if outline.truncation:
        settings["truncation_side"] = outline.truncation.direction.lower()
    if outline.padding:
        settings["padding_side"] = outline.padding.direction.lower()
    if outline.padding and outline.padding.pad_token:
        settings["pad_token"] = outline.padding.pad_token
    return settings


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
