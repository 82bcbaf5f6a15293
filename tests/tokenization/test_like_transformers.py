"""An exported tokenizer against its source, both as the installed AutoTokenizer loads them."""

import json

import pytest
import transformers

from tests.tokenization.hf_folders import END, behaviour, byte_level, cases, export, llama, qwen, save_case
from tests.tokenization.makers import in_transformers, write
from trtllm_export.model.tables.loading import built_in_architectures
from trtllm_export.sources.tokenizers import open_tokenizer
from trtllm_export.sources.tokenizers.byte_level import BYTE_TOKENS
from trtllm_export.sources.tokenizers.vocabulary import QWEN2_PATTERN

IS_VERSION_4 = transformers.__version__.startswith("4.")
NOT_CARRIED = {
    "disputed: code llama": "a pair",  # its class's own code makes an infilling prompt of one
    "gpt2 merges with bos": "a pair",  # transformers 4 gives the second text no BOS
    "llama odd pieces": "special ids",  # transformers 5 counts user-defined pieces among them
    "gemma pieces": "special ids",
}


@pytest.mark.parametrize("case", cases())
def test_an_export_behaves_as_its_source(tmp_path, case):
    if case.startswith("disputed") and not IS_VERSION_4:
        pytest.skip("the export follows transformers 4.57")
    source = save_case(case, tmp_path / "source")
    found, expected = behaviour(export(source, tmp_path / "export")), behaviour(source)
    assert {name for name in found if found[name] != expected[name]} <= {NOT_CARRIED.get(case)}


@pytest.mark.parametrize("case", cases())
def test_an_export_of_an_export_is_the_same(tmp_path, case):
    first = export(save_case(case, tmp_path / "source"), tmp_path / "first")
    second = export(first, tmp_path / "second")
    assert all(file.read_bytes() == (first / file.name).read_bytes() for file in second.iterdir())


@pytest.mark.parametrize(
    "case", ["disputed: llama 2", "disputed: llama with no config", "disputed: llama pieces alone"]
)
def test_llama_keeps_its_bos_and_padding_side_in_every_version(tmp_path, case):
    found = behaviour(export(save_case(case, tmp_path / "source"), tmp_path / "export"))
    assert (found["padding_side"], found["eos_token"], found["with special tokens"][0]) == ("left", "</s>", 1)


def test_a_folder_saved_by_transformers_5_keeps_the_bos_rule_of_its_file(tmp_path):
    config = {"tokenizer_class": "LlamaTokenizer", "backend": "tokenizers", "bos_token": END}
    assert open_tokenizer(write(tmp_path, byte_level() | {"tokenizer_config.json": config})).load().encode("").ids == []


def qwen_with(**model):
    files = qwen()
    files["tokenizer.json"]["model"] |= model
    return files


def qwen_that_strips():
    files = qwen() | {"tokenizer_config.json": {"eos_token": END}}
    files["tokenizer.json"]["added_tokens"][0]["lstrip"] = True
    return files


QWEN_LIKES = {
    "qwen": (qwen, False),
    "unused unknown token": (lambda: qwen_with(unk_token=END), False),
    "no normalizer": (lambda: qwen(normalizer=None), True),
    "llama 3's digits": (lambda: qwen(QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), True),
    "whole words": (lambda: qwen_with(ignore_merges=True, merges=[]), True),
    "stripping end token": (qwen_that_strips, True),
    "gpt2": (byte_level, True),
    "sentencepiece": (llama, True),
}


@pytest.mark.parametrize("kind", QWEN_LIKES)
def test_being_overruled_by_qwen2_is_known_exactly(tmp_path, kind):
    files, overruled = QWEN_LIKES[kind]
    tokenizer = open_tokenizer(write(tmp_path / "in", files()))
    assert tokenizer.is_overruled_by("qwen2") == overruled
    theirs, text = in_transformers(tokenizer, tmp_path / "out", "qwen2"), f"the cafe\u0301 2048 {END}"
    assert (theirs.encode(text) != tokenizer.load().encode(text).ids) == (overruled and not IS_VERSION_4)


@pytest.mark.skipif("qwen3_5_text" not in transformers.CONFIG_MAPPING, reason="this release has no Qwen3.5")
@pytest.mark.parametrize("config", [{"tokenizer_class": "Qwen3_5Tokenizer"}, {"model_type": "qwen3_5_text"}])
def test_qwen3_5_keeps_combining_marks_with_their_letters(tmp_path, config):
    vocab = {token: index for index, token in enumerate([*sorted(BYTE_TOKENS), "q\xcc", END])}  # q, and half an accent
    files = {"vocab.json": vocab, "merges.txt": "q \xcc\n", "config.json": {"model_type": "qwen3_5_text"} | config}
    source, text = write(tmp_path, files), "q\u0301"
    expected = transformers.Qwen3_5Tokenizer(vocab=vocab, merges=[("q", "\xcc")]).encode(text)
    assert open_tokenizer(source).load().encode(text).ids == expected and len(expected) == 2


MODEL_TYPES = {table.hf.config["model_type"] for table in built_in_architectures() if table.hf}
IMPOSING = {"qwen2", "qwen3_5_moe_text"}


@pytest.mark.parametrize("model_type", sorted(it for it in MODEL_TYPES - IMPOSING if it in transformers.CONFIG_MAPPING))
def test_no_other_model_type_imposes_a_class(tmp_path, model_type):
    tokenizer = open_tokenizer(write(tmp_path / "in", llama()))
    assert not tokenizer.is_overruled_by(model_type)
    theirs = in_transformers(tokenizer, tmp_path / "out", model_type)
    assert type(theirs).__name__ in ("PreTrainedTokenizerFast", "TokenizersBackend")


def test_an_appended_token_with_no_row_stays_out_of_generation(tmp_path):
    source = save_case("gpt2 new pad token", tmp_path / "source")
    size = open_tokenizer(source).size
    write(source, {"config.json": {"model_type": "gpt2", "vocab_size": size}})
    folder = export(source, tmp_path / "export")
    assert behaviour(folder)["size"] == size + 1
    assert "pad_token_id" not in json.loads((folder / "generation_config.json").read_text())
