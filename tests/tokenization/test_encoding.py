"""Converted tokenizers against the libraries that NeMo itself encodes with."""

import pytest
import tiktoken
import tokenizers
from hypothesis import given

from tests.tokenization import makers
from tests.tokenization.makers import LLAMA_LIKE, find, plain_ids, processor, sentencepiece_model, texts, write
from trtllm_export.sources.tokenizers import open_tokenizer
from trtllm_export.sources.tokenizers.byte_level import MEGATRON_PATTERNS

USER_DEFINED = ("<turn>", "<turn>x", "\n", "[a|b]*", "ｆｕｌｌ")
SETTINGS = {
    "defaults": {},
    "llama": LLAMA_LIKE,
    "runs of spaces": LLAMA_LIKE | {"allow_whitespace_only_pieces": True, "split_digits": True},
    "pieces across words": LLAMA_LIKE | {"split_by_whitespace": False},
    "gemma": LLAMA_LIKE | {"add_dummy_prefix": False, "user_defined_symbols": (*USER_DEFINED, "▁▁", "▁▁▁")},
    "user-defined": LLAMA_LIKE | {"user_defined_symbols": USER_DEFINED},
    "user-defined, normalised": {"user_defined_symbols": USER_DEFINED},
    "case folding": {"normalization_rule_name": "nmt_nfkc_cf", "byte_fallback": True},
    "other ids": {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
}


def converted(folder, model):
    return open_tokenizer(write(folder, {"any.model": model}) / "any.model")


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_sentencepiece_ids(tmp_path, model_type, settings):
    model = sentencepiece_model(model_type, **SETTINGS[settings])
    native, tokenizer = processor(model), converted(tmp_path, model)
    loaded = tokenizer.load()
    assert tokenizer.size == loaded.get_vocab_size() == native.get_piece_size()
    ids = {"bos_token_id": native.bos_id(), "eos_token_id": native.eos_id(), "pad_token_id": native.pad_id()}
    assert tokenizer.generation == {name: number for name, number in ids.items() if number >= 0}

    @given(texts(*USER_DEFINED))
    def compare(text):
        found, expected = plain_ids(loaded, text), native.encode(text)
        if model_type == "unigram":  # the same pieces in another order score the same, and rounding decides
            assert loaded.decode(found) == loaded.decode(expected)
            found, expected = sorted(found), sorted(expected)
        assert found == expected

    compare()


@pytest.mark.parametrize("settings", ["llama", "gemma", "user-defined"])
def test_sentencepiece_decoding_restores_the_text(tmp_path, settings):
    loaded = converted(tmp_path, sentencepiece_model(**SETTINGS[settings])).load()

    @given(texts(*USER_DEFINED))
    def round_trip(text):
        assert loaded.decode(loaded.encode(text).ids) == text.replace("▁", " ")

    round_trip()


def test_control_pieces_in_text_are_tokens_unless_splitting_is_asked_for(tmp_path):
    model = sentencepiece_model(**LLAMA_LIKE, control_symbols=("[INST]",))
    native, loaded = processor(model), converted(tmp_path, model).load()
    text = "the[INST] river</s>"
    assert plain_ids(loaded, text) == [*native.encode("the"), native["[INST]"], *native.encode(" river"), 2]
    loaded.encode_special_tokens = True
    assert plain_ids(loaded, text) == native.encode(text)


def test_llama_without_legacy_prefixes_only_the_start(tmp_path):
    model = sentencepiece_model(**LLAMA_LIKE)
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    loaded = open_tokenizer(write(tmp_path, {"tokenizer.model": model, "tokenizer_config.json": config})).load()
    native = processor(model)
    for text in makers.SAMPLE_TEXTS:  # in transformers, a leading space serves as the prefix
        assert loaded.encode(text).ids == [1, *native.encode(text.removeprefix(" "))]
    assert loaded.decode(plain_ids(loaded, "the</s>river"), skip_special_tokens=False) == "the</s>river"


@pytest.mark.parametrize("pattern", MEGATRON_PATTERNS)
def test_tekken_ids_are_tiktokens_plus_the_reserved_ids(tmp_path, pattern):
    ranks = makers.tiktoken_ranks()
    kept = dict(list(ranks.items())[:-20])
    native = tiktoken.Encoding("test", pat_str=MEGATRON_PATTERNS[pattern], mergeable_ranks=kept, special_tokens={})
    section = {"tokenizer_type": "TikTokenizer", "tokenizer_model": "/data/ranks.json", "tiktoken_pattern": pattern}
    write(tmp_path, {"tokenizer/ranks.json": makers.tekken_list()})
    tokenizer = find(tmp_path, section | {"vocab_size": 1000 + len(kept)}, "bridge")
    loaded = tokenizer.load()
    assert tokenizer.size == loaded.get_vocab_size() == 1000 + len(kept)
    assert tokenizer.generation == {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 4}

    @given(texts())
    def compare(text):
        ids = loaded.encode(text).ids
        assert ids == [1, *(rank + 1000 for rank in native.encode(text))]
        assert loaded.decode(ids) == text

    compare()


def test_mistrals_tekken_file_brings_its_own_layout(tmp_path):
    config = {"pattern": r"\S+|\s+", "default_vocab_size": 300, "default_num_special_tokens": 30}
    write(tmp_path, {"v3.json": {"config": config, "vocab": makers.tekken_list()}})
    tokenizer = open_tokenizer(tmp_path / "v3.json")
    assert tokenizer.size == 300
    assert tokenizer.load().encode("[INST]A").ids == [1, 3, 30 + ord("A")]


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n"])
def test_vocab_and_merges_match_the_tokenizer_that_they_came_from(tmp_path, saved):
    special = ("<|endoftext|>", "<fim_prefix>")
    files = makers.vocab_and_merges(*special)
    write(tmp_path, {"gpt2-vocab.json": files["vocab.json"], "gpt2-merges.txt": saved(files["merges.txt"])})
    tokenizer = open_tokenizer(tmp_path / "gpt2-vocab.json")
    loaded, native = tokenizer.load(), tokenizers.Tokenizer.from_str(makers.byte_level_json(*special))
    assert tokenizer.generation == {"bos_token_id": 0, "eos_token_id": 0}

    @given(texts(*special))
    def compare(text):
        assert loaded.encode(text).ids == native.encode(text).ids
        assert loaded.decode(loaded.encode(text).ids, skip_special_tokens=False) == text

    compare()


def test_qwen_vocab_and_merges_follow_qwens_class(tmp_path):
    from transformers import AutoTokenizer

    config = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|endoftext|>"}
    write(tmp_path, makers.vocab_and_merges("<|endoftext|>") | {"tokenizer_config.json": config})
    tokenizer, native = open_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    loaded = tokenizer.load()
    assert "bos_token_id" not in tokenizer.generation
    assert not tokenizer.is_overruled_by("qwen2")

    @given(texts("<|endoftext|>"))
    def compare(text):
        assert loaded.encode(text).ids == native.encode(text)

    compare()


KINDS = {
    "bpe": lambda: {"tokenizer.model": sentencepiece_model(**SETTINGS["user-defined"])},
    "unigram": lambda: {"tokenizer.model": sentencepiece_model("unigram")},
    "tekken": lambda: {"tekken.json": makers.tekken_list()},
    "no end token": makers.vocab_and_merges,
    "prefix space": lambda: makers.vocab_and_merges() | {"tokenizer_config.json": {"add_prefix_space": True}},
}


@pytest.mark.parametrize("model_type", [None, "llama", "gemma", "gpt2", "mistral", "qwen3"])
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_loads_the_files_unchanged(tmp_path, kind, model_type):
    tokenizer = open_tokenizer(write(tmp_path / "in", KINDS[kind]()))
    loaded, theirs = tokenizer.load(), makers.in_transformers(tokenizer, tmp_path / "out", model_type)
    assert len(theirs) == tokenizer.size
    assert theirs.eos_token_id == tokenizer.generation.get("eos_token_id")
    for text in [*makers.SAMPLE_TEXTS, "the</s> river<turn>"]:
        assert theirs.encode(text) == loaded.encode(text).ids
