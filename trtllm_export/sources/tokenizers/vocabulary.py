"""What the tokenizer formats share: a table of tokens, and a way to write it as tokenizer.json."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.storage.documents import check_json_shape
from trtllm_export.storage.files import File

Json = dict[str, Any]
TokenIds = dict[str, Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]]
T = TypeVar("T")

QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_PATTERN = (  # which keeps combining marks with their letters
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class AddedToken(msgspec.Struct, frozen=True):
    """A token that is cut out of the text before the rest is split."""

    id: int
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True


@dataclass(frozen=True)
class Frame:
    """The tokens put around a text when special tokens are asked for."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


class Vocabulary(ABC):
    kind: str
    file: File
    ids: dict[str, int]
    added: tuple[AddedToken, ...] = ()
    roles: Mapping[str, str] = {}  # bos_token and the like, where the format records them
    frame = Frame()
    stored_settings: Mapping[str, str] = {}  # defaults for tokenizer_config.json, where the format records them
    adds_prefix_space = False
    qwen_pattern: str | None = None  # set if text is normalised, split and merged exactly as one of Qwen's classes does

    @abstractmethod
    def stages(self, added: list[AddedToken]) -> Json:
        """The normalizer, pre_tokenizer, decoder and model of tokenizer.json."""

    def serialize(self, added: list[AddedToken], frame: Frame) -> bytes:
        blank = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer"))
        framing = {"added_tokens": added, "post_processor": self.post_processor(added, frame)}
        return msgspec.json.encode({"version": "1.0", **blank, **framing, **self.stages(added)})

    def ids_with(self, added: list[AddedToken]) -> dict[str, int]:
        """An added token keeps its id on loading only if it is the next one, or is in the model's own table."""
        return self.ids | {token.content: token.id for token in added}

    def post_processor(self, added: list[AddedToken], frame: Frame) -> Json:
        def template(sequence: str, type_id: int) -> list[Json]:
            before, after = (
                [{"SpecialToken": {"id": token, "type_id": type_id}} for token in side]
                for side in (frame.before, frame.after)
            )
            return [*before, {"Sequence": {"id": sequence, "type_id": type_id}}, *after]

        ids = self.ids_with(added)
        return {
            "type": "TemplateProcessing",
            "single": template("A", 0),
            "pair": template("A", 0) + template("B", 1),
            "special_tokens": {
                token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in frame.before + frame.after
            },
        }


def unusable(file: object, expected: str, cause: object) -> ExportError:
    return ExportError(
        f"{file} is not {expected}",
        f"{str(cause).rstrip('.')}.",
        "Copy or download it again, or pass an intact tokenizer with --tokenizer.",
    )


def read_bytes(file: File, expected: str) -> bytes:
    if not file.size:
        raise unusable(file, expected, "It is empty")
    return file.read(limits.TOKENIZER_BYTES).removeprefix(codecs.BOM_UTF8)


def read_text(file: File, expected: str) -> str:
    try:
        return read_bytes(file, expected).decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise unusable(file, expected, f"It is not UTF-8 text: {error}") from error


def decode_json(data: bytes, shape: type[T], file: File, expected: str) -> T:
    try:
        check_json_shape(data, file, limits.JSON_INDEX_VALUES)
        return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise unusable(file, expected, error) from error


def recover_merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Merges that join the neighbours whose union ranks lowest, as SentencePiece and tiktoken do.

    Those two break a tie by position. Ties arise in runs of one character, where the longer left part is the leftmost.
    """
    lengths = {len(token) for token in ranks}
    merges = [
        (rank, -cut, left, token[cut:])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if cut in lengths and (left := token[:cut]) in ranks and token[cut:] in ranks
    ]
    merges.sort()
    return [(left, right) for _, _, left, right in merges]


def split_stage(pattern: str, behavior: str = "Isolated") -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}
