"""Finding the tokenizer of a checkpoint. Whatever paths its config names, only its own files are read."""

import re
from collections.abc import Mapping
from typing import Any

from trtllm_export.base import limits
from trtllm_export.base.errors import listing
from trtllm_export.sources import hub
from trtllm_export.sources.tokenizers.byte_level import TekkenVocabulary
from trtllm_export.sources.tokenizers.folders import (
    bare_tokenizer,
    open_hub_tokenizer,
    read_folder,
    read_vocabulary,
)
from trtllm_export.sources.tokenizers.generation import (
    clean_generation,
    read_generation,
    without_defaults,
)
from trtllm_export.sources.tokenizers.nemo_additions import apply_additions
from trtllm_export.sources.tokenizers.nemo_section import STOCK, Section
from trtllm_export.sources.tokenizers.sentencepiece_model import SentencePieceVocabulary
from trtllm_export.sources.tokenizers.tokenizer import NoTokenizer, Tokenizer
from trtllm_export.sources.tokenizers.vocabulary import Json, Vocabulary
from trtllm_export.sources.tokenizers.wordpiece import WordPieceVocabulary, bert_normalizer
from trtllm_export.storage.files import File, Folder

LIBRARIES = ("huggingface", "sentencepiece", "megatron", "tiktoken")


def find_named_tokenizer(
    section: Section, document: Mapping[str, Any], folder: Folder, override: Tokenizer | None
) -> Tokenizer:
    """The tokenizer that a NeMo or Bridge config names, with what the config adds to it."""
    tokenizer = _find_stored(section, folder) if override is None else override
    apply_additions(tokenizer, section, document, folder)
    return tokenizer


def portable_generation(section: Section, folder: Folder) -> Json:
    """Only the archives that we wrote hold generation defaults."""
    return read_generation(folder, {}) if _find_file(folder, section.portable_copy) else {}


def configured_generation(config: Any, folder: Folder) -> Json:
    """The generation defaults of a NeMo 2 or Bridge model's config."""
    inline = config.get("generation_config") if isinstance(config, dict) else None
    if isinstance(inline, dict):
        return _referenced_generation(inline, folder)
    artifacts = folder.folder("artifacts")
    return read_generation(artifacts, {}) if artifacts else {}


def _referenced_generation(entry: Json, folder: Folder) -> Json:
    """NeMo 2 points to a folder. Bridge spells the values out, as they are or as the argument of `from_dict`."""
    if "pretrained_model_name_or_path" in entry:
        artifacts = _find_folder(folder, str(entry["pretrained_model_name_or_path"])) or folder.folder("artifacts")
        return read_generation(artifacts, {}) if artifacts else {}
    values = entry.get("config_dict")
    return without_defaults(clean_generation(values if isinstance(values, dict) else entry, folder))


def _find_stored(section: Section, folder: Folder) -> Tokenizer:
    if _find_file(folder, section.portable_copy) and (tokenizer := read_folder(folder)):
        return tokenizer
    saved = folder.folder(section.saved_folder)
    for holder in filter(None, (_find_folder(folder, section.name), saved)):
        if section.library in ("huggingface", "") and (tokenizer := read_folder(holder)):
            return tokenizer
    is_known = section.library in (*LIBRARIES, "")
    for holder in filter(None, (folder, saved)):
        if is_known and (vocabulary := _named_vocabulary(section, holder)):
            return bare_tokenizer(vocabulary)
    if saved and (tokenizer := read_folder(saved)):
        return tokenizer
    if not is_known:
        raise NoTokenizer.because(folder, f"Its config names {section.library}, which has no tokenizer.json form.")
    files = [name for name in (section.model, section.vocab, section.merges) if name]
    name = STOCK.get(section.name, section.name)
    # The stock files would be the wrong ones for a model that was trained with its own.
    if section.library not in ("sentencepiece", "tiktoken") and hub.is_repository_name(name) and not section.vocab:
        return open_hub_tokenizer(name, folder, f"It stores no whole tokenizer, only the name {name}.")
    named = files or [section.name]
    if not any(named):
        raise NoTokenizer.because(folder, "Its config names none.")
    raise NoTokenizer.because(folder, f"Its config names {listing(named, 'and')}, which it does not hold in full.")


def _named_vocabulary(section: Section, folder: Folder) -> Vocabulary | None:
    model, vocab, merges = (_find_file(folder, name) for name in (section.model, section.vocab, section.merges))
    if section.library == "sentencepiece":
        return SentencePieceVocabulary(model) if model else None
    if section.library == "tiktoken":
        ranks = vocab or model
        return TekkenVocabulary(ranks, section.tekken) if ranks else None
    if vocab and section.library == "megatron" and "bert" in section.name.lower():
        return WordPieceVocabulary(vocab, bert_normalizer(bool(re.search("uncased|LowerCase", section.name))))
    found = (read_vocabulary(file, merges, section.name) for file in (vocab, model) if file)
    return next(filter(None, found), None)


def _base_name(reference: str) -> str:
    return re.split(r"[/\\]", reference.removeprefix("nemo:").rstrip("/\\"))[-1]


def _find_folder(folder: Folder, reference: str) -> Folder | None:
    return folder.folder(reference) or folder.folder(_base_name(reference))


def _find_file(folder: Folder, reference: str) -> File | None:
    """A path from the training machine is matched by base name, with or without the prefix that NeMo gives members."""
    base = _base_name(reference)
    if file := folder.file(reference.removeprefix("nemo:")) or folder.file(base):
        return file
    plain = _without_prefix(base)
    matches = [file for name in folder.names() if _without_prefix(name) == plain and (file := folder.file(name))]
    if plain and len(matches) > 1 and len({file.read(limits.TOKENIZER_BYTES) for file in matches}) > 1:
        raise NoTokenizer.because(folder, f"Its config names {reference}, which may be {listing(matches)}.")
    return matches[0] if plain and matches else None


def _without_prefix(name: str) -> str:
    return re.sub(r"^([0-9a-f]{32}_)+", "", name)
