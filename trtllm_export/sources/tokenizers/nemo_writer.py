"""A tokenizer as part of a NeMo 1 archive."""

import hashlib

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.sources.tokenizers.byte_level import MergesVocabulary, TekkenLayout, TekkenVocabulary
from trtllm_export.sources.tokenizers.nemo_section import PORTABLE_COPY
from trtllm_export.sources.tokenizers.sentencepiece_model import SentencePieceVocabulary
from trtllm_export.sources.tokenizers.tokenizer import Tokenizer
from trtllm_export.sources.tokenizers.vocabulary import Json, Vocabulary
from trtllm_export.storage.files import File

PROBE = "Two words,  then 2048 more\non a new line."


def nemo1_section(tokenizer: Tokenizer) -> tuple[Json, dict[str, bytes]]:
    """The config's `tokenizer` section, and the archive's members.

    NeMo's own fields have no place for a Jinja template or generation defaults, so the Hugging Face files always go in
    too, under their usual names. NeMo's fields describe the closest tokenizer that NeMo itself can load.
    """
    members = tokenizer.files()

    def store(file: File, name: str) -> str:
        data = file.read(limits.TOKENIZER_BYTES)
        member = f"{hashlib.sha256(data).hexdigest()[:32]}_{name}"
        members[member] = data
        return f"nemo:{member}"

    section: Json = dict.fromkeys(("library", "type", "model", "vocab_file", "merge_file"))
    vocabulary = _sentencepiece_twin(tokenizer) or tokenizer.vocabulary
    appended = _appended_tokens(tokenizer, vocabulary)
    is_sentencepiece = isinstance(vocabulary, SentencePieceVocabulary)
    if is_sentencepiece and appended is not None and _encodes_alike(tokenizer, vocabulary.file):
        section |= {"library": "sentencepiece", "model": store(vocabulary.file, "tokenizer.model")}
        section["sentencepiece_legacy"] = bool(appended)
        if appended:  # in legacy mode NeMo knows only the roles that it is told
            roles = {role: token for role, token in tokenizer.roles.items() if role != "unk_token"}
            section["special_tokens"] = {f"added_token_{n}": token for n, token in enumerate(appended)} | roles
    elif _is_nemo_tekken(vocabulary) and appended == []:
        section |= {"library": "tiktoken", "type": "tiktoken", "vocab_file": store(vocabulary.file, "tekken.json")}
    elif _is_plain_gpt2(vocabulary) and appended == []:
        assert isinstance(vocabulary, MergesVocabulary)
        section |= {"library": "megatron", "type": "GPT2BPETokenizer"}
        section["vocab_file"] = store(vocabulary.file, "vocab.json")
        section["merge_file"] = store(vocabulary.merges, "merges.txt")
    else:
        # NeMo hands `type` to AutoTokenizer: the hub name if there is one, and otherwise the unpacked archive.
        section |= {"library": "huggingface", "type": tokenizer.hub_name or ".", "use_fast": True}
        section["model"] = "nemo:tokenizer.json"
    return section | {PORTABLE_COPY: "nemo:tokenizer_config.json"}, members


def _is_nemo_tekken(vocabulary: Vocabulary) -> bool:
    return isinstance(vocabulary, TekkenVocabulary) and vocabulary.is_nemo_list and vocabulary.layout == TekkenLayout()


def _is_plain_gpt2(vocabulary: Vocabulary) -> bool:
    return isinstance(vocabulary, MergesVocabulary) and not (vocabulary.qwen_pattern or vocabulary.adds_prefix_space)


def _sentencepiece_twin(tokenizer: Tokenizer) -> Vocabulary | None:
    """The tokenizer.model beside a tokenizer.json, if the two number their pieces alike."""
    if tokenizer.sentencepiece_file is None:
        return None
    try:
        twin = SentencePieceVocabulary(tokenizer.sentencepiece_file)
    except ExportError:
        return None  # Llama 3 and GLM-4 give that name to tiktoken ranks
    return twin if twin.ids.items() <= tokenizer.vocabulary.ids.items() else None


def _encodes_alike(tokenizer: Tokenizer, model: File) -> bool:
    """The files around a SentencePiece model can switch its dummy prefix off, which NeMo cannot."""
    from sentencepiece import SentencePieceProcessor

    native = SentencePieceProcessor(model_proto=model.read(limits.TOKENIZER_BYTES))
    return bool(native.encode(PROBE) == tokenizer.load().encode(PROBE, add_special_tokens=False).ids)


def _appended_tokens(tokenizer: Tokenizer, vocabulary: Vocabulary) -> list[str] | None:
    """The tokens beyond the vocabulary's own, in order. None if they skip an id, which NeMo cannot do."""
    by_id = {token.id: token.content for token in tokenizer.added.values()}
    numbers = range(max(vocabulary.ids.values()) + 1, tokenizer.size)
    return [by_id[number] for number in numbers] if all(number in by_id for number in numbers) else None
