"""The `tokenizer` sections of NeMo 1, NeMo 2 and Megatron-Bridge configs, in common terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trtllm_export.sources.fields import Fields
from trtllm_export.sources.tokenizers.byte_level import MEGATRON_PATTERNS, TekkenLayout
from trtllm_export.sources.tokenizers.tokenizer import ROLES
from trtllm_export.sources.tokenizers.vocabulary import Json
from trtllm_export.storage.documents import as_list
from trtllm_export.storage.files import Folder

PORTABLE_COPY = "portable_copy"  # our own field: the archive also holds the tokenizer as a Hugging Face folder
_SAVED_RANKS = "tokenizer/tokenizer.json"  # where Megatron copies a tiktoken file, whatever its name was
STOCK = {  # what NeMo takes from the hub when a Megatron tokenizer has no files
    "gpt2": "openai-community/gpt2",
    "GPT2BPETokenizer": "openai-community/gpt2",
    "megatron-gpt-345m": "openai-community/gpt2",
    "BertWordPieceCase": "google-bert/bert-large-cased",
    "BertWordPieceLowerCase": "google-bert/bert-large-uncased",
}
CLASS_LIBRARIES = {
    "AutoTokenizer": "huggingface",
    "HuggingFaceTokenizer": "huggingface",
    "SFTTokenizer": "huggingface",
    "SentencePieceTokenizer": "sentencepiece",
    "GPTSentencePieceTokenizer": "sentencepiece",
    "Llama2Tokenizer": "sentencepiece",
    "TiktokenTokenizer": "tiktoken",
    "TikTokenizer": "tiktoken",
}


@dataclass
class Section:
    library: str = ""
    name: str = ""  # a hub name, a folder, or a Megatron type
    model: str = ""
    vocab: str = ""
    merges: str = ""
    portable_copy: str = ""
    saved_folder: str = ""  # where this kind of checkpoint keeps a Hugging Face tokenizer
    special_tokens: list[tuple[str | None, str]] = field(default_factory=list)  # (role, token), in NeMo's order
    chat_template: str | Json | None = None
    tekken: TekkenLayout = field(default_factory=TekkenLayout)


def tokenizer_fields(document: Mapping[str, Any], where: object) -> Fields:
    return Fields(document, where).section("tokenizer")


def _path(fields: Fields, *names: str) -> str:
    """The first of these that is set. NeMo 2 wraps a name that it did not store, or a Path, in a mapping."""
    for name in names:
        value = fields.get(name, str | Json, None)
        if isinstance(value, dict):
            value = value.get("attr") or "/".join(map(str, fields.section(name).get("_args_", list, [])))
        if value:
            return str(value)
    return ""


def _tokens(fields: Fields, name: str) -> list[tuple[str | None, str]]:
    value = fields.get(name, list[str] | dict[str, str | list[str] | None], [])
    entries = value.items() if isinstance(value, dict) else [("", value)]
    return [(role if role in ROLES else None, token) for role, tokens in entries for token in as_list(tokens) if token]


def read_nemo1_section(document: Mapping[str, Any], where: object) -> Section:
    return _read_section(_nemo1, document, where)


def read_nemo2_section(document: Mapping[str, Any], where: object) -> Section:
    return replace(_read_section(_nemo2, document, where), saved_folder="nemo_tokenizer")


def section_from_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron-LM's flags are Bridge's fields, but some releases have other names for the special tokens."""
    names = ("special_tokens", "tokenizer_special_tokens", "tiktoken_special_tokens")
    tokens = next(filter(None, map(args.get, names)), None)
    return {**args, "special_tokens": tokens, "tiktoken_special_tokens": tokens}


def read_bridge_section(document: Mapping[str, Any], where: Folder) -> Section:
    section = replace(_read_section(_bridge, document, where), saved_folder="tokenizer")
    if section.library == "tiktoken" and where.file(_SAVED_RANKS):
        section.model = _SAVED_RANKS
    if not section.name and section.library in ("", "huggingface"):
        section.name = _path(Fields(document, where).section("model"), "hf_model_id")
    return section


def _read_section(read: Callable[[Fields], Section], document: Mapping[str, Any], where: object) -> Section:
    fields = tokenizer_fields(document, where)
    section = read(fields)
    section.chat_template = fields.get("chat_template", str | Json, None)
    if section.library != "sentencepiece":  # which adds them as they are listed
        order = [*ROLES, None]
        section.special_tokens.sort(key=lambda entry: order.index(entry[0]))
    section.special_tokens += _tokens(fields, "additional_special_tokens")
    return section


def _nemo1(fields: Fields) -> Section:
    name = _path(fields, "type")
    return Section(
        library="sentencepiece" if name == "GPTSentencePieceTokenizer" else fields.get("library", str, ""),
        name=name,
        model=_path(fields, "model", "tokenizer_model"),
        vocab=_path(fields, "vocab_file"),
        merges=_path(fields, "merge_file", "merges_file"),
        portable_copy=_path(fields, PORTABLE_COPY),
        special_tokens=_tokens(fields, "special_tokens"),
    )


def _nemo2(fields: Fields) -> Section:
    target = fields.get("_target_", str, "").rpartition(".")[2]
    section = Section(
        library=fields.get("library", str, CLASS_LIBRARIES.get(target, target)),  # get_nmt_tokenizer names its own
        name=_path(fields, "pretrained_model_name", "model_name"),
        model=_path(fields, "model_path", "tokenizer_model"),
        vocab=_path(fields, "vocab_file"),
        merges=_path(fields, "merges_file"),
    )
    if section.library == "tiktoken":
        section.tekken = _tekken(fields, "")
    else:
        roles = [(role, token) for role in ROLES if (token := fields.get(role, str, None))]
        section.special_tokens = _tokens(fields, "special_tokens") + roles
    return section


def _bridge(fields: Fields) -> Section:
    kind = fields.get("tokenizer_type", str, "")
    library = CLASS_LIBRARIES.get(kind, "megatron" if kind in STOCK else kind)
    stored = _path(fields, "tokenizer_model")
    extra_ids = range(min(fields.get("vocab_extra_ids", int, 0), 100_000))
    return Section(
        library=library,
        name=stored if library == "huggingface" else kind if library == "megatron" else "",
        model="" if library == "huggingface" else stored,
        vocab=_path(fields, "vocab_file"),
        merges=_path(fields, "merge_file"),
        special_tokens=_tokens(fields, "special_tokens") + [(None, f"<extra_id_{n}>") for n in extra_ids],
        tekken=_tekken(fields, "tiktoken_"),
    )


def _tekken(fields: Fields, prefix: str) -> TekkenLayout:
    pattern = fields.get(f"{prefix}pattern", str, TekkenLayout.pattern)
    return TekkenLayout(
        MEGATRON_PATTERNS.get(pattern, pattern),
        fields.get("vocab_size", int, TekkenLayout.size),
        fields.get(f"{prefix}num_special_tokens", int, TekkenLayout.reserved),
        fields.get(f"{prefix}special_tokens", list[str], TekkenLayout.names),
    )
