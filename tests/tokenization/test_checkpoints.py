"""The tokenizer sections of NeMo's configs, read and written."""

import huggingface_hub
import pytest
import tiktoken

from tests.tokenization import makers
from tests.tokenization.makers import (
    LLAMA_LIKE,
    MEMBER_PREFIX,
    byte_level_json,
    find,
    in_transformers,
    plain_ids,
    processor,
    sentencepiece_model,
    source_in,
    write,
)
from trtllm_export.base.errors import ExportError
from trtllm_export.sources.tokenizers import (
    NoTokenizer,
    nemo1_section,
    open_tokenizer,
)
from trtllm_export.sources.tokenizers.byte_level import NEMO_RESERVED, TEKKEN_PATTERN

SENTENCEPIECE = {"library": "sentencepiece", "model": "nemo:tokenizer.model"}
AUTO = {"_target_": "nemo.tokenizers.AutoTokenizer", "pretrained_model_name": "nemo_tokenizer"}
T5 = "nemo.collections.nlp.models.language_modeling.megatron_t5_model.MegatronT5Model"


@pytest.fixture
def stored(tmp_path):
    """A checkpoint's folder with a SentencePiece model in it."""
    return write(tmp_path / "checkpoint", {"tokenizer.model": sentencepiece_model(**LLAMA_LIKE)})


@pytest.fixture
def pieces():
    return processor(sentencepiece_model(**LLAMA_LIKE)).get_piece_size()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The names asked of a hub that has every repository."""
    asked = []

    def download(name, revision, allow_patterns):
        asked.append(name)
        return str(write(tmp_path / "cache", {"tokenizer.json": byte_level_json("<|endoftext|>")}))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return asked


@pytest.mark.parametrize("member", ["sp.model", f"{MEMBER_PREFIX}sp.model"])
@pytest.mark.parametrize("reference", ["/old/machine/sp.model", r"C:\data\sp.model", f"nemo:{MEMBER_PREFIX}sp.model"])
def test_a_stale_path_is_matched_by_base_name(tmp_path, member, reference):
    write(tmp_path, {member: sentencepiece_model()})
    assert find(tmp_path, SENTENCEPIECE | {"model": reference}).origin == str(tmp_path / member)


def test_a_base_name_that_two_different_members_share_is_not_guessed(tmp_path):
    write(tmp_path, {f"{MEMBER_PREFIX}a.model": sentencepiece_model(), f"{'f' * 32}_a.model": b"other"})
    with pytest.raises(NoTokenizer, match="may be"):
        find(tmp_path, SENTENCEPIECE | {"model": "/old/a.model"})


def test_files_outside_the_checkpoint_are_never_read(tmp_path, stored, hub):
    empty = tmp_path / "empty"
    empty.mkdir()
    for section in (
        SENTENCEPIECE | {"model": str(stored / "tokenizer.model")},
        SENTENCEPIECE | {"model": "nemo:../checkpoint/tokenizer.model"},
        {"library": "huggingface", "type": str(stored)},
        {"library": "huggingface", "type": "../checkpoint"},
    ):
        with pytest.raises(NoTokenizer, match=r"--tokenizer.*--no-tokenizer"):
            find(empty, section)
    assert not hub


@pytest.mark.parametrize(
    ("format", "section", "name"),
    [
        ("nemo1", {"library": "megatron", "type": "GPT2BPETokenizer", "vocab_file": None}, "openai-community/gpt2"),
        ("nemo1", {"library": "huggingface", "type": "org/qwen", "model": "nemo:vocab.json"}, "org/qwen"),
        ("nemo2", AUTO | {"pretrained_model_name": {"attr": "org/gemma"}}, "org/gemma"),
        ("bridge", {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": "org/llama"}, "org/llama"),
    ],
)
def test_the_hub_supplies_what_is_not_stored(tmp_path, hub, format, section, name):
    tokenizer = find(write(tmp_path / "checkpoint", {"vocab.json": {"a": 0}}), section, format)
    assert hub == [name]
    assert nemo1_section(tokenizer)[0]["type"] == name


def test_stored_files_beat_a_hub_name_and_gain_no_token(tmp_path, hub):
    files = makers.vocab_and_merges()
    write(tmp_path, {"gpt_vocab": files["vocab.json"], "gpt_merges": files["merges.txt"]})
    section = {"library": "megatron", "type": "GPT2BPETokenizer", "vocab_file": "gpt_vocab", "merge_file": "gpt_merges"}
    tokenizer = find(tmp_path, section)
    assert (tokenizer.size, tokenizer.generation, hub) == (len(files["vocab.json"]), {}, [])


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        (None, "names none"),
        ({"library": "tabular"}, "tabular"),
        ({"library": "megatron", "type": "GPT2BPETokenizer", "vocab_file": "/old/own.json"}, "/old/own.json"),
        ("sentencepiece", "invalid tokenizer: "),
        (SENTENCEPIECE | {"special_tokens": 3}, "invalid tokenizer.special_tokens"),
        (SENTENCEPIECE | {"num_sentinel_tokens": 10**9}, "over the limit"),
        (SENTENCEPIECE | {"chat_template": {"roles": {"user": "{_cls_}"}}}, "names no token"),
    ],
)
def test_an_unusable_section_is_refused(stored, hub, section, cause):
    with pytest.raises(ExportError, match=cause):
        find(stored, section)


def test_extra_special_tokens_take_the_next_ids(stored, pieces):
    extras = {"special_tokens": {"pad_token": "<pad>", "eos_token": "</s>"}, "additional_special_tokens": ["<a>"]}
    tokenizer = find(stored, SENTENCEPIECE | extras)
    native = processor(sentencepiece_model(**LLAMA_LIKE))
    assert tokenizer.size == pieces + 2
    assert tokenizer.generation == {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": pieces}
    assert plain_ids(tokenizer.load(), "the<a>river") == [*native.encode("the"), pieces + 1, *native.encode("river")]


def test_nemo2_fields_override_the_stored_folder(tmp_path):
    config = {"eos_token": "</s>", "chat_template": "old"}
    files = {"tokenizer.json": byte_level_json("</s>", "<end>"), "tokenizer_config.json": config}
    size = open_tokenizer(write(tmp_path / "nemo_tokenizer", files)).size
    tokenizer = find(tmp_path, AUTO | {"eos_token": "<end>", "pad_token": "<pad>", "chat_template": "new"}, "nemo2")
    assert tokenizer.generation == {"eos_token_id": 1, "pad_token_id": size}
    assert tokenizer.load().encode("<pad>").ids == [size]
    assert tokenizer.files()["chat_template.jinja"] == b"new"


@pytest.mark.parametrize(
    "section",
    [
        {"_target_": "nemo.tokenizers.SentencePieceTokenizer", "model_path": "tokenizer.model"},
        {"_target_": "nemo.tokenizer_utils.get_nmt_tokenizer", "library": "sentencepiece"}
        | {"tokenizer_model": {"_target_": "pathlib.PosixPath", "_args_": ["/old", "tokenizer.model"]}},
    ],
)
def test_nemo2_sentencepiece_appends_tokens_as_they_are_listed(stored, pieces, section):
    extras = {"legacy": True, "special_tokens": {"pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}}
    tokenizer = find(stored, section | extras, "nemo2")
    loaded, native = tokenizer.load(), processor(sentencepiece_model(**LLAMA_LIKE))
    assert [plain_ids(loaded, text) for text in makers.SAMPLE_TEXTS] == native.encode(makers.SAMPLE_TEXTS)
    assert plain_ids(loaded, "<pad><mask>") == [pieces, pieces + 1]
    assert tokenizer.generation == {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": pieces}


@pytest.mark.parametrize(
    ("settings", "reserved", "kept", "end"),
    [
        ({}, 1000, None, 2),
        ({"num_special_tokens": 10, "vocab_size": 310, "special_tokens": ["<a>", *NEMO_RESERVED]}, 10, 300, 3),
        ({"pattern": r"\S+|\s+", "special_tokens": None}, 1000, None, 2),
    ],
)
def test_nemo2_tiktoken_takes_its_layout_from_the_config(tmp_path, settings, reserved, kept, end):
    ranks = dict(list(makers.tiktoken_ranks().items())[:kept])
    pattern = settings.get("pattern", TEKKEN_PATTERN)
    native = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    section = {"_target_": "nemo.tokenizers.TiktokenTokenizer", "vocab_file": "ranks.json", **settings}
    tokenizer = find(write(tmp_path, {"ranks.json": makers.tekken_list()}), section, "nemo2")
    for text in makers.SAMPLE_TEXTS:
        assert plain_ids(tokenizer.load(), text) == [reserved + rank for rank in native.encode(text)]
    assert (tokenizer.size, tokenizer.generation["eos_token_id"]) == (reserved + len(ranks), end)


@pytest.mark.parametrize("format", ["nemo2", "bridge", "hf"])
def test_generation_defaults_survive_an_override(tmp_path, stored, format):
    defaults = {"eos_token_id": [7, 2], "top_p": 0.9}
    write(tmp_path, {"artifacts/generation_config.json": defaults, "generation_config.json": defaults})
    document = {
        "config": {"generation_config": {"pretrained_model_name_or_path": "./artifacts"}},
        "model": {"generation_config": {"_target_": "GenerationConfig.from_dict", "config_dict": defaults}},
    }
    assert source_in(tmp_path, format).generation(document) == defaults
    assert source_in(tmp_path, format).tokenizer(document, open_tokenizer(stored)).generation == {
        "bos_token_id": 1,
        **defaults,
    }


@pytest.mark.parametrize("overridden", [False, True])
@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize(
    ("ids", "settings", "appended"),
    [
        ({}, {}, "<cls> <sep> <mask> <pad> <extra_id_0> <extra_id_1>"),
        ({"bos_id": -1, "eos_id": -1}, {}, "<cls> <sep> <mask> <pad> <bos> <eos> <extra_id_0> <extra_id_1>"),
        (
            {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
            {"add_sentinel_tokens_first": True, "add_sentinel_tokens_in_reverse_order": True},
            "<extra_id_1> <extra_id_0> <cls> <sep> <mask> <bos>",
        ),
    ],
)
def test_t5_tokens_are_appended_in_nemos_order(tmp_path, model_type, ids, settings, appended, overridden):
    model = sentencepiece_model(model_type, **ids)
    name = "elsewhere.model" if overridden else "tokenizer.model"
    section = SENTENCEPIECE | {"num_sentinel_tokens": 2} | settings
    tokenizer = find(
        write(tmp_path, {name: model}), section, override=tmp_path / name if overridden else None, target=T5
    )
    loaded = tokenizer.load()
    assert loaded.encode(appended).ids == list(range(processor(model).get_piece_size(), tokenizer.size))
    assert loaded.id_to_token(tokenizer.generation["decoder_start_token_id"]) == ("<bos>" if ids else "<s>")


@pytest.mark.parametrize(
    ("settings", "appended"),
    [
        ({}, "<cls><sep><mask><pad><extra_id_0><extra_id_1>"),
        ({"add_sentinel_tokens_first": True}, "<extra_id_0><extra_id_1><cls><sep><mask><pad>"),
    ],
)
def test_ul2s_modes_come_last(stored, pieces, settings, appended):
    section = SENTENCEPIECE | {"num_sentinel_tokens": 2} | settings
    tokenizer = find(stored, section, target=T5, data={"dataset_type": "ul2"})
    ids = tokenizer.load().encode(f"{appended}<extra_id_r><extra_id_s><extra_id_x>").ids
    assert (ids, tokenizer.size) == (list(range(pieces, pieces + 9)), pieces + 9)


def test_t5_with_wordpiece(tmp_path):
    write(tmp_path, {"bert_vocab": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nThe\nriver\n##s\n"})
    section = {"library": "megatron", "type": "BertWordPieceCase", "vocab_file": "bert_vocab", "num_sentinel_tokens": 2}
    tokenizer = find(tmp_path, section, target=T5)
    assert tokenizer.load().encode("The rivers <extra_id_1> the").ids == [5, 6, 7, 9, 1]
    assert tokenizer.generation == {
        "bos_token_id": 2,
        "decoder_start_token_id": 2,
        "eos_token_id": 3,
        "pad_token_id": 0,
    }


def test_nemos_own_template_becomes_jinja_with_its_text_kept_as_text(stored, tmp_path):
    template = {"prefix": "{_bos_}", "roles": {"User": '[{{ "\\ {_content_}]\n', "Assistant": "{_content_}{_eos_}"}}
    theirs = in_transformers(find(stored, SENTENCEPIECE | {"chat_template": template}), tmp_path / "out")
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert theirs.apply_chat_template(chat, tokenize=False) == '<s>[{{ "\\ a]\nb</s>'
    with pytest.raises(Exception, match="no role system"):
        theirs.apply_chat_template([{"role": "system", "content": "a"}])


def llama_folder(**config):
    config = {"tokenizer_class": "LlamaTokenizer", **config}
    return {"tokenizer.model": sentencepiece_model(**LLAMA_LIKE), "tokenizer_config.json": config}


@pytest.mark.parametrize(
    ("files", "library"),
    [
        (llama_folder, "sentencepiece"),
        (lambda: llama_folder() | {"added_tokens.json": {"<a>": 900}}, "huggingface"),
        (lambda: llama_folder(add_prefix_space=False), "huggingface"),
        (lambda: {"tekken.json": makers.tekken_list()}, "tiktoken"),
        (lambda: makers.vocab_and_merges("<|endoftext|>"), "megatron"),
        (lambda: {"tokenizer.json": byte_level_json("</s>")}, "huggingface"),
    ],
)
def test_a_written_section_gives_the_same_tokenizer_back(tmp_path, files, library):
    around = {"chat_template.jinja": "{{ messages }}", "generation_config.json": {"eos_token_id": [5, 6], "top_k": 3}}
    original = open_tokenizer(write(tmp_path / "in", files() | around))
    section, members = nemo1_section(original)
    archive = write(tmp_path / "archive", members)
    assert section["library"] == library
    assert find(archive, section).files() == original.files()
    assert source_in(archive, "nemo1").generation({"tokenizer": section}) == original.generation


def test_nemos_own_fields_suffice_once_it_has_saved_the_archive_again(stored, tmp_path):
    original = find(
        stored, SENTENCEPIECE | {"special_tokens": {"pad_token": "<pad>"}, "additional_special_tokens": ["<a>"]}
    )
    section, members = nemo1_section(original)
    kept = section["model"].removeprefix("nemo:")
    assert find(write(tmp_path / "archive", {kept: members[kept]}), section).files() == original.files()
