"""A Hugging Face folder's vocabulary, with the changes that its class and config make to how text is split."""

from trtllm_export.sources.tokenizers.byte_level import MergesVocabulary, TekkenVocabulary
from trtllm_export.sources.tokenizers.classes import BERT, CODE_LLAMA, GEMMA, LLAMA
from trtllm_export.sources.tokenizers.hf_config import TokenizerConfig
from trtllm_export.sources.tokenizers.ready import ReadyVocabulary
from trtllm_export.sources.tokenizers.sentencepiece_model import SentencePieceVocabulary, space_stages
from trtllm_export.sources.tokenizers.vocabulary import Json, Vocabulary
from trtllm_export.sources.tokenizers.wordpiece import WordPieceVocabulary, bert_normalizer
from trtllm_export.storage.files import File


def read_hf_vocabulary(name: str, config: TokenizerConfig) -> Vocabulary:
    folder = config.folder
    file = folder.require(name)
    if name == "tokenizer.json":
        return _ready(file, config)
    if name == "vocab.json":
        merges = folder.require("merges.txt", "vocab.json is only half of a tokenizer. Put its merges.txt beside it.")
        return MergesVocabulary(file, merges, config.family, config.flag("add_prefix_space", False))
    if name == "vocab.txt":
        return WordPieceVocabulary(file, _bert_normalizer(config))
    if name == "tekken.json":
        return TekkenVocabulary(file)
    return _sentencepiece(file, config)


def _ready(file: File, config: TokenizerConfig) -> ReadyVocabulary:
    vocabulary, tokenizer_class = ReadyVocabulary(file), config.tokenizer_class
    prefix_space = config.get("add_prefix_space", bool)
    if tokenizer_class.imposes_prefix_space:
        vocabulary.set_prefix_space(bool(prefix_space))
    elif tokenizer_class is BERT and vocabulary.step_types("normalizer") == ["BertNormalizer"]:
        vocabulary.replace_stages({"normalizer": _bert_normalizer(config)})
    elif tokenizer_class is LLAMA and prefix_space is not None and vocabulary.escapes_spaces:
        # The flag makes transformers 4 convert tokenizer.model afresh. Without that file, only 5 loads the folder.
        converts = config.folder.file("tokenizer.model") is not None and not config.saved_by_transformers_5
        legacy = config.flag("legacy", converts)
        vocabulary.replace_stages(space_stages(prefix_space, legacy, in_normalizer=legacy and converts))
    return vocabulary


def _sentencepiece(file: File, config: TokenizerConfig) -> SentencePieceVocabulary:
    prefix_space = config.flag("add_prefix_space", True)
    vocabulary = SentencePieceVocabulary(file, config.flag("legacy", True), prefix_space)
    if config.tokenizer_class is GEMMA:
        vocabulary.use_only_pieces(dummy_prefix=False)
    elif config.tokenizer_class in (LLAMA, CODE_LLAMA) and config.class_name:
        vocabulary.use_only_pieces(dummy_prefix=prefix_space)
    return vocabulary


def _bert_normalizer(config: TokenizerConfig) -> Json:
    return bert_normalizer(
        config.flag("do_lower_case", True),
        config.get("strip_accents", bool),
        config.flag("tokenize_chinese_chars", True),
    )
