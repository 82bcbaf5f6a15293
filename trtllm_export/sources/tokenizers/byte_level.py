"""Byte-level BPE: GPT-2's vocab.json with merges.txt, and tiktoken's ranks in Tekken JSON."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from trtllm_export.base.errors import ExportError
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
    read_text,
    recover_merges,
    split_stage,
    unusable,
)
from trtllm_export.storage.files import File

_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MEGATRON_PATTERNS = {
    "v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": TEKKEN_PATTERN,
}
NEMO_RESERVED = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
MISTRAL_RESERVED = (  # of tekken.json files too old to list their own
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
END_OF_TEXT = "<|endoftext|>"
MOST_RESERVED = 100_000

# GPT-2 spells each invisible byte as a character from U+0100 up.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE)}
BYTE_TOKENS = {chr(_SPELLING.get(byte, byte)) for byte in range(256)}
# Splitting parts letters from a closing bracket, so no merge can have made such a token.
_MARKER = re.compile(r"<\S*[A-Za-z]\S*>")


def _byte_stages(model: Json, pattern: str | None, prefix_space: bool = False) -> Json:
    """Without a pattern, GPT-2's is used."""
    to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": False, "use_regex": not pattern}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split_stage(pattern), to_bytes]}
        if pattern
        else to_bytes,
        "decoder": to_bytes,
        "model": {"type": "BPE", **model},
    }


def read_token_ids(file: File) -> dict[str, int]:
    expected = "a vocab.json of tokens and their ids"
    ids = decode_json(read_bytes(file, expected), TokenIds, file, expected)
    if not ids:
        raise unusable(file, expected, "It has no tokens")
    return ids


class MergesVocabulary(Vocabulary):
    def __init__(self, file: File, merges: File, family: str = "", prefix_space: bool = False) -> None:
        """`family` is a class or model name: the files do not say how text is split."""
        self.file = file
        self.merges = merges
        if "qwen" in family.lower():
            self.qwen_pattern = QWEN3_5_PATTERN if re.search("qwen3[._]5", family.lower()) else QWEN2_PATTERN
        self.adds_prefix_space = prefix_space and not self.qwen_pattern
        self.kind = f"{'Qwen2' if self.qwen_pattern else 'GPT-2'} BPE"
        self.ids = read_token_ids(file)
        self._merge_text = read_text(merges, "a merges.txt")
        if END_OF_TEXT in self.ids:
            ends = ("eos_token", "pad_token") if self.qwen_pattern else ("bos_token", "eos_token")
            self.roles = dict.fromkeys(("unk_token", *ends), END_OF_TEXT)

    def markers(self) -> list[str]:
        """The special tokens, for when no tokenizer_config.json lists them."""
        return list(filter(_MARKER.fullmatch, self.ids))

    def stages(self, added: list[AddedToken]) -> Json:
        model = {"vocab": self.ids_with(added), "merges": self._read_merges(added)}
        if self.qwen_pattern:
            return {"normalizer": {"type": "NFC"}, **_byte_stages(model, self.qwen_pattern)}
        return _byte_stages(model, None, self.adds_prefix_space)

    def _read_merges(self, added: list[AddedToken]) -> list[list[str]]:
        expected = f"the merges of {self.file}"
        merges: list[list[str]] = []
        for number, line in enumerate(self._merge_text.split("\n"), 1):
            pair = line.split()
            if not pair or (not merges and line.startswith("#version")):
                continue
            if len(pair) != 2 or not all(token in self.ids for token in (*pair, "".join(pair))):
                raise unusable(self.merges, expected, f"Line {number}, {line[:60]!r}, does not join two of its tokens")
            merges.append(pair)
        made = {"".join(pair) for pair in merges} | {token.content for token in added}
        unreachable = sum(len(token) > 1 and token not in made for token in self.ids)
        if unreachable > len(self.ids) // 20:  # real vocabularies have a few fillers
            raise unusable(self.merges, expected, f"No merge makes {unreachable:,} of the tokens, so it is truncated")
        return merges


@dataclass(frozen=True)
class TekkenLayout:
    """What NeMo's list of ranks does not store."""

    pattern: str = TEKKEN_PATTERN
    size: int = 1 << 17
    reserved: int = 1000
    names: Sequence[str] = NEMO_RESERVED


class _Rank(msgspec.Struct, gc=False):
    rank: int
    token_bytes: bytes


class _MistralConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int


class _MistralSpecial(msgspec.Struct):
    token_str: str


class _MistralFile(msgspec.Struct):
    config: _MistralConfig
    vocab: list[_Rank]
    special_tokens: list[_MistralSpecial] | None = None


class TekkenVocabulary(Vocabulary):
    kind = "tiktoken (Tekken) BPE"

    def __init__(self, file: File, layout: TekkenLayout | None = None) -> None:
        expected = "a Tekken vocabulary"
        data = read_bytes(file, expected)
        self.file = file
        self.is_nemo_list = data[:256].lstrip().startswith(b"[")
        if self.is_nemo_list:
            ranks = decode_json(data, list[_Rank], file, expected)
            layout = layout or TekkenLayout()
        else:
            stored = decode_json(data, _MistralFile, file, expected)
            ranks, config = stored.vocab, stored.config
            listed = [token.token_str for token in stored.special_tokens or ()] or MISTRAL_RESERVED
            layout = TekkenLayout(config.pattern, config.default_vocab_size, config.default_num_special_tokens, listed)
        self.layout = layout
        if not len(layout.names) <= layout.reserved <= min(layout.size - 256, MOST_RESERVED):
            raise ExportError(
                f"{file} cannot reserve {layout.reserved:,} ids for special tokens",
                f"It names {len(layout.names):,} of them, and has {layout.size:,} ids in all. Check those settings.",
            )
        ranks = ranks[: layout.size - layout.reserved]
        self._ranks = {entry.token_bytes.decode("latin-1").translate(_SPELLING): entry.rank for entry in ranks}
        if len(ranks) < 256 or list(self._ranks.values()) != list(range(len(ranks))):
            raise unusable(file, expected, "Its tokens must be distinct, ranked from 0, and include all 256 bytes")
        names = {index: name for index, name in enumerate(layout.names) if name not in self._ranks}
        self.added = tuple(AddedToken(n, names.get(n, f"<SPECIAL_{n}>")) for n in range(layout.reserved))
        self.ids = {token.content: token.id for token in self.added}
        self.ids.update((token, rank + layout.reserved) for token, rank in self._ranks.items())
        roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
        self.roles = {role: token for role, token in roles.items() if token in names.values()}
        self.frame = Frame(("<s>",) if "bos_token" in self.roles else ())

    def stages(self, added: list[AddedToken]) -> Json:
        from tokenizers import Regex

        try:
            Regex(self.layout.pattern)
        except Exception as error:  # the library raises nothing more specific
            raise unusable(f"The split pattern of {self.file}", "a regular expression", error) from error
        # tiktoken, too, looks a whole word up before it merges.
        model = {"ignore_merges": True, "vocab": self.ids_with(added), "merges": recover_merges(self._ranks)}
        return _byte_stages(model, self.layout.pattern)
