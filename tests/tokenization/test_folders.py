"""Hugging Face folders, hub names and lone files."""

import json
import subprocess
import sys

import huggingface_hub
import pytest
from huggingface_hub import errors

from tests.tokenization import makers
from tests.tokenization.makers import LLAMA_LIKE, byte_level_json, in_transformers, sentencepiece_model, write
from trtllm_export.base.errors import ExportError
from trtllm_export.sources.tokenizers import NoTokenizer, open_tokenizer
from trtllm_export.storage.files import LFS_POINTER

CHAT_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
HELLO = [{"role": "user", "content": "x"}]


def chat_folder(folder, more=(), **config):
    settings = {"eos_token": "<|endoftext|>", "chat_template": TEMPLATE} | config
    files = {"tokenizer.json": byte_level_json(*CHAT_TOKENS), "tokenizer_config.json": settings}
    return write(folder, files | dict(more))


def test_a_ready_file_is_copied_and_remote_code_is_dropped(tmp_path):
    files = open_tokenizer(chat_folder(tmp_path, auto_map={"AutoTokenizer": ["code.Class", None]})).files()
    assert files["tokenizer.json"] == (tmp_path / "tokenizer.json").read_bytes()
    assert files["chat_template.jinja"] == TEMPLATE.encode()
    assert b"auto_map" not in files["tokenizer_config.json"]


def test_an_export_opens_as_the_same_tokenizer(tmp_path):
    files = open_tokenizer(chat_folder(tmp_path / "in", additional_special_tokens=["<|im_start|>"])).files()
    write(tmp_path / "export/tokenizer", files)
    assert open_tokenizer(tmp_path / "export").files() == files


def test_every_stored_end_token_and_default_survives(tmp_path):
    stored = {"eos_token_id": [2, 1], "pad_token_id": -1, "temperature": 0.6, "_from_model_config": True}
    tokenizer = open_tokenizer(chat_folder(tmp_path, {"generation_config.json": stored}))
    assert tokenizer.generation == {"eos_token_id": [2, 1, 0], "temperature": 0.6}


def test_with_no_stored_end_tokens_a_turns_end_stops_generation(tmp_path):
    tokenizer = open_tokenizer(chat_folder(tmp_path))
    assert tokenizer.generation == {"eos_token_id": [0, 2]}
    assert "<|im_end|>" in tokenizer.notes[0]


def test_listed_tokens_are_added_and_merely_named_ones_are_not(tmp_path):
    size = len(json.loads(byte_level_json(*CHAT_TOKENS))["model"]["vocab"])
    listed = {str(size): {"content": "<tool>", "special": False}}
    named = {"extra_special_tokens": {"turn_token": "<|im_start|>"}, "additional_special_tokens": ["<|im_end|>"]}
    tokenizer = open_tokenizer(chat_folder(tmp_path / "in", added_tokens_decoder=listed, pad_token="[PAD]", **named))
    theirs = in_transformers(tokenizer, tmp_path / "out")
    assert tokenizer.size == len(theirs) == size + 1
    assert theirs.encode("<tool>") == tokenizer.load().encode("<tool>").ids == [size]
    assert (theirs.pad_token, theirs.turn_token) == (None, "<|im_start|>")
    assert "[PAD]" in tokenizer.notes[0]


def test_added_tokens_keep_their_ids_across_a_gap(tmp_path):
    model = sentencepiece_model(**LLAMA_LIKE)
    config = {"tokenizer_class": "ChatGLMTokenizer"}
    files = {
        "tokenizer.model": model,
        "tokenizer_config.json": config,
        "added_tokens.json": {"[gMASK]": 400, "sop": 402},
    }
    tokenizer = open_tokenizer(write(tmp_path / "in", files))
    assert tokenizer.size == 403
    assert in_transformers(tokenizer, tmp_path / "out").encode("x") == [400, 402, *makers.processor(model).encode("x")]


@pytest.mark.parametrize(
    ("config", "prefix"),
    [
        ({"tokenizer_class": "LlamaTokenizerFast"}, [1]),
        ({"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, []),
        ({"tokenizer_class": "GPT2Tokenizer"}, []),
    ],
)
def test_bos_is_added_as_the_named_class_would(tmp_path, config, prefix):
    tokenizer = open_tokenizer(chat_folder(tmp_path / "in", bos_token={"content": "<|im_start|>"}, **config))
    assert tokenizer.load().encode("").ids == in_transformers(tokenizer, tmp_path / "out").encode("") == prefix


def test_a_length_limit_left_from_training_does_not_cut_prompts(tmp_path):
    limit = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    write(tmp_path, {"tokenizer.json": json.loads(byte_level_json()) | {"truncation": limit}})
    assert len(open_tokenizer(tmp_path).load().encode("the river the ferry").ids) > 2


def test_named_templates_travel(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "rag", "template": "sources"}]
    theirs = in_transformers(open_tokenizer(chat_folder(tmp_path / "in", chat_template=named)), tmp_path / "out")
    assert theirs.apply_chat_template(HELLO, tokenize=False) == "plain"
    assert theirs.apply_chat_template(HELLO, chat_template="rag", tokenize=False) == "sources"


def test_files_saved_on_windows_give_the_same_result(tmp_path):
    clean = open_tokenizer(chat_folder(tmp_path, {"chat_template.jinja": TEMPLATE})).files()
    for file in tmp_path.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert open_tokenizer(tmp_path).files() == clean


def test_a_lone_file_has_its_special_tokens_guessed_and_says_so(tmp_path):
    tokenizer = open_tokenizer(write(tmp_path, {"mine.json": byte_level_json("<s>", "</s>")}) / "mine.json")
    assert tokenizer.generation == {"bos_token_id": 0, "eos_token_id": 1}
    assert "</s>" in tokenizer.notes[0]


GOOD_FILES = {
    "tokenizer.json": lambda: {"tokenizer.json": byte_level_json()},
    "tokenizer.model": lambda: {"tokenizer.model": sentencepiece_model()},
    "tekken.json": lambda: {"tekken.json": makers.tekken_list()},
    "vocab.json": makers.vocab_and_merges,
    "merges.txt": makers.vocab_and_merges,
    "tokenizer_config.json": lambda: {"tokenizer.json": byte_level_json(), "tokenizer_config.json": {"legacy": True}},
}
DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "pointer": lambda data: LFS_POINTER + b"v1\noid sha256:00\nsize 1\n",
    "page": lambda data: b"<!doctype html><title>Sign in</title>",
    "list": lambda data: b"[1, 2]",
    "binary": lambda data: bytes(range(255, 0, -1)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", GOOD_FILES)
def test_a_damaged_file_is_refused_by_name(tmp_path, name, damage):
    file = write(tmp_path, GOOD_FILES[name]()) / name
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    with pytest.raises(ExportError) as refusal:
        open_tokenizer(tmp_path).files()
    assert str(file) in refusal.value.summary
    assert ("Git LFS" in refusal.value.summary) == (damage == "pointer")
    assert not isinstance(refusal.value, NoTokenizer)


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ({}, "", "--no-tokenizer"),
        ({}, "absent.model", "does not exist"),
        ({"vocab.json": {"a": 0}}, "vocab.json", "merges.txt"),
        ({"config.json": {"model_type": "llama"}}, "config.json", "is not a vocab.json"),
    ],
)
def test_what_is_no_tokenizer_is_refused(tmp_path, files, given, cause):
    with pytest.raises(ExportError, match=cause):
        open_tokenizer(write(tmp_path, files) / given)


def test_a_model_that_cannot_be_converted_is_refused_by_feature(tmp_path):
    with pytest.raises(ExportError, match="treat_whitespace_as_suffix"):
        open_tokenizer(write(tmp_path, {"tokenizer.model": sentencepiece_model(treat_whitespace_as_suffix=True)}))


@pytest.mark.parametrize("scheme", ["", "hf://"])
def test_a_hub_name_fetches_neither_code_nor_weights(tmp_path, monkeypatch, scheme):
    def download(name, revision, allow_patterns):
        offered = ["tokenizer.json", "tokenization_x.py", "model.safetensors", "tokenizer_config.json"]
        fetched = huggingface_hub.utils.filter_repo_objects(offered, allow_patterns=allow_patterns)
        assert (name, list(fetched)) == ("org/chat", ["tokenizer.json", "tokenizer_config.json"])
        return str(chat_folder(tmp_path))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    tokenizer = open_tokenizer(f"{scheme}org/chat")
    assert tokenizer.has_chat_template
    assert tokenizer.origin.startswith("org/chat")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (errors.GatedRepoError, "accept its terms"),
        (errors.RepositoryNotFoundError, "The hub has no org/chat"),
        (errors.LocalEntryNotFoundError, "offline"),
        (ConnectionError, "could not be fetched"),
    ],
)
def test_hub_failures_name_the_cause(monkeypatch, error, cause):
    def download(name, revision, allow_patterns):
        raise error.__new__(error)  # the constructors differ between the client's versions

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(NoTokenizer, match=cause):
        open_tokenizer("org/chat")


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(chat_folder(tmp_path / "models").parent)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *names, **_: pytest.fail(f"asked for {names}"))
    with pytest.raises(ExportError, match="models/private does not exist"):
        open_tokenizer("models/private")


def test_converting_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from trtllm_export.sources.tokenizers import open_tokenizer;"
        "assert not {'tokenizers', 'sentencepiece'} & set(sys.modules); open_tokenizer(sys.argv[1]).files();"
        "print(*{'torch', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    )
    write(tmp_path, {"tokenizer.model": sentencepiece_model()})
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert result.stdout == "\n"
