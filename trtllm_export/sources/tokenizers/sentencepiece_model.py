"""A SentencePiece model, BPE or unigram."""

import base64
import re
from typing import Any

from trtllm_export.base.errors import ExportError
from trtllm_export.sources.tokenizers.vocabulary import (
    AddedToken,
    Json,
    Vocabulary,
    read_bytes,
    recover_merges,
    split_stage,
    unusable,
)
from trtllm_export.storage.files import File

EXPECTED = "a SentencePiece model"
SPACE = "▁"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # piece types; the others are unused and byte
UNIGRAM, BPE = 1, 2
NEVER_CHOSEN = -1e4  # the unigram score of a piece that no text spells
PRIVATE_USE = 0x100000


class SentencePieceVocabulary(Vocabulary):
    def __init__(self, file: File, legacy: bool = True, dummy_prefix: bool = True) -> None:
        """`legacy`: whether text that follows a special token starts with the dummy prefix again."""
        self.file = file
        self._model = model = _parse(file)
        self._dummy_prefix = dummy_prefix and model.normalizer_spec.add_dummy_prefix
        self._legacy = legacy
        self.kind = f"SentencePiece {'BPE' if model.trainer_spec.model_type == BPE else 'unigram'}"
        self.ids = {}
        reserved = []
        for index, piece in enumerate(model.pieces):
            self.ids[piece.piece] = index
            if piece.type in (UNKNOWN, CONTROL):
                reserved.append(AddedToken(index, piece.piece))
        self.added = tuple(reserved)
        unknown = [token for token in reserved if model.pieces[token.id].type == UNKNOWN]
        if len(unknown) != 1 or len(self.ids) != len(model.pieces) or set(map(type, self.ids)) != {str}:
            raise unusable(file, EXPECTED, "Its pieces must be distinct UTF-8 strings, with one unknown piece")
        self._unknown = unknown[0]
        controls = {token.content for token in reserved}
        named = {f"{role}_token": getattr(model.trainer_spec, f"{role}_piece") for role in ("bos", "eos", "pad")}
        self.roles = {"unk_token": self._unknown.content} | {
            role: piece for role, piece in named.items() if piece in controls
        }

    def use_only_pieces(self, dummy_prefix: bool) -> None:
        """As transformers' Llama and Gemma classes do, which ignore how the model normalises text."""
        spec = self._model.normalizer_spec
        spec.precompiled_charsmap, spec.remove_extra_whitespaces = b"", False
        self._dummy_prefix = dummy_prefix
        self.added += tuple(AddedToken(self.ids[piece], piece, special=False) for piece in self._user_defined())

    def _user_defined(self) -> list[str]:
        return [piece.piece for piece in self._model.pieces if piece.type == USER_DEFINED]

    @property
    def _prefix_every_part(self) -> bool:
        return bool(self._legacy or self._model.normalizer_spec.remove_extra_whitespaces)

    def stages(self, added: list[AddedToken]) -> Json:
        user_defined = self._user_defined()
        user_defined.sort(key=len, reverse=True)
        is_bpe = self._model.trainer_spec.model_type == BPE
        splitters = []
        if self._dummy_prefix and not self._prefix_every_part:
            splitters.append(_metaspace("first"))
        if is_bpe and user_defined:
            # As added tokens, these would change where the dummy prefix goes.
            splitters.append(split_stage("|".join(map(re.escape, user_defined))))
        if self._model.trainer_spec.byte_fallback and (user_defined or not is_bpe):
            # These models look text up, and would take the six characters <0x41> for the byte piece.
            splitters.append(split_stage("(?<=<0x[0-9A-F]{2})>", "MergedWithNext"))
        model = self._bpe(added, user_defined) if is_bpe else self._unigram(added)
        return {
            "normalizer": {"type": "Sequence", "normalizers": self._normalizers(user_defined)},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters} if splitters else None,
            "decoder": _decoder(self._dummy_prefix),
            "model": model | {"byte_fallback": self._model.trainer_spec.byte_fallback},
        }

    def _normalizers(self, user_defined: list[str]) -> list[Json]:
        spec = self._model.normalizer_spec
        steps = self._character_map(user_defined) if spec.precompiled_charsmap else []
        if spec.remove_extra_whitespaces:
            steps.append(_replace(rf"\A +|[ {SPACE}]+\z|(?<= ) +", "", "Regex"))
        if self._dummy_prefix and self._prefix_every_part:
            steps.append({"type": "Prepend", "prepend": SPACE})
        return [*steps, _replace(" ", SPACE)]

    def _character_map(self, user_defined: list[str]) -> list[Json]:
        from tokenizers.normalizers import Precompiled

        spec = self._model.normalizer_spec
        try:
            normalize = Precompiled(spec.precompiled_charsmap).normalize_str
        except Exception as error:  # the library raises nothing more specific
            raise unusable(self.file, EXPECTED, error) from error
        # SentencePiece leaves user-defined pieces alone, so they pass the map in disguise.
        altered = [piece for piece in user_defined if normalize(piece) != piece and SPACE not in piece]
        disguises = {piece: chr(PRIVATE_USE + index) for index, piece in enumerate(altered)}
        return [
            *(_replace(piece, disguise) for piece, disguise in disguises.items()),
            # Precompiled mishandles a letter with several combining marks unless they are composed first.
            *([{"type": "NFC"}] if "nfkc" in spec.name else []),
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(spec.precompiled_charsmap).decode()},
            *(_replace(disguise, piece) for piece, disguise in disguises.items()),
        ]

    def _bpe(self, added: list[AddedToken], user_defined: list[str]) -> Json:
        ranks = {piece.piece: -piece.score for piece in self._model.pieces if piece.type == NORMAL}
        return {
            "type": "BPE",
            "unk_token": self._unknown.content,
            "fuse_unk": True,
            "ignore_merges": any(len(piece) > 1 for piece in user_defined),  # no merge leads to them
            "vocab": self.ids_with(added),
            "merges": recover_merges(ranks),
        }

    def _unigram(self, added: list[AddedToken]) -> Json:
        vocab = [(piece.piece, _unigram_score(piece)) for piece in self._model.pieces]
        for token in added:
            if token.id > len(vocab):
                raise ExportError(
                    f"{self.file} has no token with id {len(vocab)}, but {token.content!r} is added with id {token.id}",
                    "A unigram tokenizer cannot skip ids. Pass its tokenizer.json with --tokenizer.",
                )
            if token.id == len(vocab):
                vocab.append((token.content, NEVER_CHOSEN))
        return {"type": "Unigram", "unk_id": self._unknown.id, "vocab": vocab}


def _parse(file: File) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        model.ParseFromString(read_bytes(file, EXPECTED))
    except DecodeError as error:
        raise unusable(file, EXPECTED, "It is truncated, or in another format") from error
    if not (model.pieces and model.HasField("trainer_spec") and model.HasField("normalizer_spec")):
        raise unusable(file, EXPECTED, "It lacks its pieces or its settings, so it may be truncated")
    unsupported = {
        "a word or character model": model.trainer_spec.model_type not in (UNIGRAM, BPE),
        "treat_whitespace_as_suffix": model.trainer_spec.treat_whitespace_as_suffix,
        "escape_whitespaces=false": not model.normalizer_spec.escape_whitespaces,
    }
    for feature, used in unsupported.items():
        if used:
            raise ExportError(
                f"{file} uses {feature}, which cannot be converted to tokenizer.json",
                "Pass an equivalent tokenizer with --tokenizer, or go without one with --no-tokenizer.",
            )
    return model


def _unigram_score(piece: Any) -> float:
    if piece.type == USER_DEFINED:
        return 0.1 * (len(piece.piece.encode()) - 1)  # SentencePiece's bonus, which outbids every learned piece
    return float(piece.score) if piece.type == NORMAL else NEVER_CHOSEN


def _replace(pattern: str, content: str, syntax: str = "String") -> Json:
    return {"type": "Replace", "pattern": {syntax: pattern}, "content": content}


def _metaspace(prepend: str) -> Json:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend, "split": False}


def _decoder(dummy_prefix: bool) -> Json:
    decoders = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": decoders}


def space_stages(dummy_prefix: bool, legacy: bool, in_normalizer: bool) -> Json:
    """The stages with which transformers' Llama class escapes spaces and adds the dummy prefix."""
    stages: Json = {"normalizer": None, "pre_tokenizer": None, "decoder": _decoder(dummy_prefix)}
    if not dummy_prefix:
        return stages | {"pre_tokenizer": _metaspace("never")}
    if in_normalizer:  # where even text that starts with a space gets the prefix
        steps = [{"type": "Prepend", "prepend": SPACE}, _replace(" ", SPACE)]
        return stages | {"normalizer": {"type": "Sequence", "normalizers": steps}}
    return stages | {"pre_tokenizer": _metaspace("always" if legacy else "first")}
