"""Tokenizers outside a NeMo config: Hugging Face folders, hub repositories and lone files."""

import os
import re
from pathlib import Path

import msgspec

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.sources import hub
from trtllm_export.sources.tokenizers.byte_level import MergesVocabulary, TekkenVocabulary, read_token_ids
from trtllm_export.sources.tokenizers.classes import GENERIC, UNKNOWN
from trtllm_export.sources.tokenizers.generation import read_generation
from trtllm_export.sources.tokenizers.hf_config import TokenizerConfig
from trtllm_export.sources.tokenizers.hf_settings import apply_settings
from trtllm_export.sources.tokenizers.hf_vocabulary import read_hf_vocabulary
from trtllm_export.sources.tokenizers.ready import ReadyVocabulary
from trtllm_export.sources.tokenizers.sentencepiece_model import SentencePieceVocabulary
from trtllm_export.sources.tokenizers.tokenizer import NoTokenizer, Tokenizer
from trtllm_export.sources.tokenizers.vocabulary import Frame, Vocabulary, decode_json, read_bytes
from trtllm_export.sources.tokenizers.wordpiece import WordPieceVocabulary, bert_normalizer
from trtllm_export.storage.files import DiskFolder, File, Folder
from trtllm_export.storage.places import Place, as_place, entry_at, folder_at, split_place

# In order of preference.
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "tekken.json", "vocab.txt")
SETTINGS_FILES = (
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"),
    *("generation_config.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
SUBFOLDERS = ("tokenizer", "nemo_tokenizer", "context/nemo_tokenizer")
USUAL_NAMES = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "unk_token": ("<unk>",),
    "pad_token": ("<pad>",),
}


def open_tokenizer(path_or_hub_name: str | os.PathLike[str]) -> Tokenizer:
    """A Hugging Face folder or hub name, an export, or a vocabulary file of any supported format."""
    name = os.fspath(path_or_hub_name)
    place = as_place(name)
    entry = entry_at(place) if name else None
    if isinstance(entry, File):
        return _open_file(entry, *split_place(place))
    if entry:
        for candidate in (entry, *filter(None, map(entry.folder, SUBFOLDERS))):
            if tokenizer := read_folder(candidate):
                return tokenizer
        raise NoTokenizer.because(entry, f"It has no {listing(VOCABULARY_FILES)}.")
    if not (hub.is_hub_name(name) if "/" in name else hub.is_repository_name(name)):
        raise ExportError(f"{name} does not exist", "Expected a tokenizer's file, folder or hub name.")
    return open_hub_tokenizer(name.removeprefix(hub.SCHEME), name, "There is no such file or folder here.")


def open_hub_tokenizer(name: str, wanted_by: object, why: str) -> Tokenizer:
    try:
        folder = DiskFolder(hub.download_files(name, VOCABULARY_FILES + SETTINGS_FILES))
    except hub.Unavailable as error:
        raise NoTokenizer.because(wanted_by, why, str(error)) from error
    tokenizer = read_folder(folder)
    if tokenizer is None:
        raise NoTokenizer.because(wanted_by, why, f"The hub repository {name} has no {listing(VOCABULARY_FILES)}.")
    tokenizer.hub_name = name
    tokenizer.origin = f"{name} on the Hugging Face hub"
    return tokenizer


def read_folder(folder: Folder, names: tuple[str, ...] = VOCABULARY_FILES) -> Tokenizer | None:
    """None if the folder holds none of these vocabulary files."""
    name = next(filter(folder.file, names), None)
    if name is None:
        return None
    config = TokenizerConfig(folder)
    vocabulary, tokenizer_class = read_hf_vocabulary(name, config), config.tokenizer_class
    tokenizer = Tokenizer(vocabulary, str(folder))
    if config.values or tokenizer.id_of(tokenizer_class.roles.get("eos_token", "")) is not None:
        tokenizer.defines_frame = True
    else:
        tokenizer = bare_tokenizer(vocabulary)
    apply_settings(tokenizer, config)
    if tokenizer_class is UNKNOWN and "eos_token" not in (*tokenizer.roles, *config.values):
        cause = f"Only its class, {config.class_name}, knows its special tokens. State them in tokenizer_config.json."
        raise NoTokenizer.because(folder, cause)
    if tokenizer_class is UNKNOWN and isinstance(vocabulary, MergesVocabulary) and "qwen" not in config.family.lower():
        cause = f"Only its class, {config.class_name}, knows how it splits text. Save it with a tokenizer.json."
        raise NoTokenizer.because(folder, cause)
    if isinstance(folder, DiskFolder) and name == next(filter(folder.file, VOCABULARY_FILES)):
        tokenizer.folder = folder.path
    tokenizer.has_own_class = tokenizer_class is not GENERIC or name != "tokenizer.json"
    tokenizer.defaults = read_generation(folder)
    tokenizer.sentencepiece_file = folder.file("tokenizer.model")
    return tokenizer


def _open_file(file: File, parent: Place, name: str) -> Tokenizer:
    folder = folder_at(parent)
    if name in VOCABULARY_FILES and folder.file("tokenizer_config.json"):
        tokenizer = read_folder(folder, (name,))
        assert tokenizer is not None
        return tokenizer
    merges_name = re.sub(r"vocab(?!.*vocab)", "merges", Path(name).stem) + ".txt"
    merges = folder.file(merges_name) or folder.file("merges.txt")
    vocabulary = read_vocabulary(file, merges)
    if vocabulary is None:
        raise ExportError(f"{file} is only half of a tokenizer", f"Put its {merges_name} beside it.")
    return bare_tokenizer(vocabulary)


def read_vocabulary(file: File, merges: File | None, family: str = "") -> Vocabulary | None:
    """A file of any format. None for a vocab.json without merges."""
    if file.label.endswith(".txt"):
        return WordPieceVocabulary(file, bert_normalizer(bool(re.search("uncased|lower", f"{family} {file}", re.I))))
    if not (file.label.endswith(".json") or file.peek(1) == b"{"):  # NeMo's download of vocab.json has no extension
        return SentencePieceVocabulary(file)
    expected = "a tokenizer.json, a vocab.json or a Tekken vocabulary"
    shape = dict[str, msgspec.Raw] | list[msgspec.Raw]
    outline: dict[str, msgspec.Raw] | list[msgspec.Raw]
    outline = decode_json(read_bytes(file, expected), shape, file, expected)  # type: ignore[arg-type]
    if isinstance(outline, list):
        return TekkenVocabulary(file)
    # In a vocab.json, "model" and "config" are tokens like any other, with numbers as values.
    sections = {key for key in ("model", "config") if key in outline and memoryview(outline[key])[:1] == b"{"}
    del outline
    if sections:
        return ReadyVocabulary(file) if "model" in sections else TekkenVocabulary(file)
    if merges:
        return MergesVocabulary(file, merges, family)
    read_token_ids(file)  # some other JSON file is refused as such
    return None


def bare_tokenizer(vocabulary: Vocabulary) -> Tokenizer:
    """With no tokenizer_config.json, the special tokens are those that the vocabulary itself suggests."""
    tokenizer = Tokenizer(vocabulary, str(vocabulary.file))
    if isinstance(vocabulary, MergesVocabulary):
        for marker in vocabulary.markers():
            tokenizer.add_special(marker)
    if isinstance(vocabulary, SentencePieceVocabulary) and "bos_token" in tokenizer.roles:
        tokenizer.frame = Frame((tokenizer.roles["bos_token"],))
    if not tokenizer.roles:
        for role, names in USUAL_NAMES.items():
            if name := next((name for name in names if name in tokenizer.added), None):
                tokenizer.add_special(name, role)
        if guesses := [f"{role} is {name}" for role, name in tokenizer.roles.items()]:
            tokenizer.judgements.append(f"Going by the tokens' names, {listing(guesses, 'and')}.")
    return tokenizer
