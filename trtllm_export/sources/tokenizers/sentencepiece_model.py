"""A SentencePiece model, BPE or unigram."""

import base64
import re
from typing import Any

from trtllm_export.errors import ExportError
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
    def __init__(self, file: File, prefix_every_part: bool = True, dummy_prefix: bool = True) -> None:
        """`prefix_every_part`: whether text that follows a special token starts with the dummy prefix again."""
        self.file = file
        self._model = model = _parse(file)
        self._dummy_prefix = dummy_prefix and model.normalizer_spec.add_dummy_prefix
        self._prefix_every_part = prefix_every_part or model.normalizer_spec.remove_extra_whitespaces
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

    def stages(self, added: list[AddedToken]) -> Json:
        user_defined = [piece.piece for piece in self._model.pieces if piece.type == USER_DEFINED]
        user_defined.sort(key=len, reverse=True)
        is_bpe = self._model.trainer_spec.model_type == BPE
        splitters = []
        if self._dummy_prefix and not self._prefix_every_part:
            # Metaspace adds no prefix to text that starts with one. So add a plain space, and then escape that.
            splitters += [_metaspace(" ", "first"), _metaspace(SPACE, "never")]
        if is_bpe and user_defined:
            # As added tokens, these would change where the dummy prefix goes.
            splitters.append(split_stage("|".join(map(re.escape, user_defined))))
        if self._model.trainer_spec.byte_fallback and (user_defined or not is_bpe):
            # These models look text up, and would take the six characters <0x41> for the byte piece.
            splitters.append(split_stage("(?<=<0x[0-9A-F]{2})>", "MergedWithNext"))
        decoders = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._dummy_prefix:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        model = self._bpe(added, user_defined) if is_bpe else self._unigram(added)
        return {
            "normalizer": {"type": "Sequence", "normalizers": self._normalizers(user_defined)},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters} if splitters else None,
            "decoder": {"type": "Sequence", "decoders": decoders},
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


def _metaspace(replacement: str, prepend: str) -> Json:
    return {"type": "Metaspace", "replacement": replacement, "prepend_scheme": prepend, "split": False}
