"""Tokenizers and generation defaults, through convert and verify."""

import json
import shutil

import pytest
import torch
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from tests.support import LLAMA_NEMO1, LLAMA_NEMO2, SAMPLES
from tests.tokenization.hf_folders import END, byte_level, cases, export, llama, qwen, save_case
from tests.tokenization.makers import source_in, vocab_and_merges, write
from trtllm_export import ExportError, convert, verify
from trtllm_export import export as export_model
from trtllm_export.deploy.tokenizer_files import checkpoint_tokenizer
from trtllm_export.runtime.text.codec import Codec, TextStream
from trtllm_export.sources.given_tokenizer import given_tokenizer
from trtllm_export.sources.tokenizers import open_tokenizer
from trtllm_export.sources.trtllm.checkpoint import open_trtllm_checkpoint
from trtllm_export.verification.results import Verification
from trtllm_export.verification.token_checks import compare_tokenizers

# Part of GenerationConfig().to_dict() in transformers 4.
OLD_DUMP = {"max_length": 20, "max_new_tokens": None, "min_length": 0, "do_sample": False, "num_beams": 1}
OLD_DUMP |= {"temperature": 1.0, "top_k": 50, "use_cache": True, "_from_model_config": False, "length_penalty": 1.0}
SAMPLING = {"do_sample": True, "temperature": 0.5, "no_repeat_ngram_size": 3}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def gpt2(tmp_path):
    """As openai-community/gpt2 has it: the config names neither a class nor a token."""
    folder = write(tmp_path / "gpt2", byte_level() | {"tokenizer_config.json": {"model_max_length": 64}})
    sizes = {"vocab_size": open_tokenizer(folder).size, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder


def converted(source, tmp_path):
    convert(source, tmp_path / "out", format="hf")
    return tmp_path / "out"


def compared(model, original):
    result = Verification("model", "original")
    compare_tokenizers(Codec(open_tokenizer(model), "model"), Codec(open_tokenizer(original), "original"), result)
    return result


def test_verify_sees_what_only_transformers_makes_of_the_files(gpt2, tmp_path):
    edit(gpt2 / "tokenizer_config.json", add_prefix_space=True)
    out = converted(gpt2, tmp_path)
    assert AutoTokenizer.from_pretrained(out).eos_token == END
    result = verify(out, gpt2)
    assert result.passed and "tokenizers differ" not in str(result.notes)
    (out / "export.json").unlink()
    edit(out / "tokenizer_config.json", eos_token=None, padding_side="left")
    result = verify(out, gpt2)
    assert result.passed and "eos_token: None" in str(result.notes) and "padding_side: left" in str(result.notes)
    edit(out / "tokenizer_config.json", add_prefix_space=False)
    shutil.copy(gpt2 / "tokenizer.json", out)
    assert "the tokenizers encode" in verify(out, gpt2).failures[0]


@pytest.mark.parametrize("case", cases())
def test_a_right_export_passes_in_every_version(tmp_path, case):
    source = save_case(case, tmp_path / "source")
    out = export(source, tmp_path / "export")
    assert not compared(out, source).failures and not compared(source, out).failures


def test_a_lost_bos_fails(tmp_path):
    source = save_case("llama", tmp_path / "source")
    out = export(source, tmp_path / "export")
    edit(out / "tokenizer.json", post_processor=None)
    assert "with special tokens differently" in compared(out, source).failures[0]


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="only transformers 5 imposes a class")
def test_an_export_on_which_qwen2_imposes_its_class_fails(tmp_path):
    source = save_case("generic", tmp_path / "source")
    out = write(export(source, tmp_path / "export"), {"config.json": {"model_type": "qwen2"}, "export.json": {}})
    assert "differently" in compared(out, source).failures[0]


def test_verify_runs_no_remote_code(tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}, "eos_token": END}
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    source = write(tmp_path / "source", qwen() | {"tokenizer_config.json": config, "own.py": code})
    result = compared(write(tmp_path / "export", open_tokenizer(source).files()), source)
    assert not result.failures and "AutoTokenizer cannot load" in result.notes[0]
    assert not (tmp_path / "ran").exists()


def test_sampling_defaults_in_an_old_config_are_kept(gpt2, tmp_path):
    (gpt2 / "generation_config.json").unlink()
    edit(gpt2 / "config.json", **OLD_DUMP | SAMPLING)
    model = AutoModelForCausalLM.from_pretrained(converted(gpt2, tmp_path))
    assert model.generation_config.to_dict().items() >= SAMPLING.items()
    model.generation_config.validate(strict=True)
    assert model.generate(torch.ones(1, 30, dtype=torch.long)).shape[1] > 30


def test_a_generation_config_hides_the_models_sampling_defaults(gpt2, tmp_path):
    edit(gpt2 / "config.json", **SAMPLING)
    assert "temperature" not in (converted(gpt2, tmp_path) / "generation_config.json").read_text()


def test_transformers_4s_defaults_in_nemos_artifacts_are_not_copied(tmp_path):
    source = shutil.copytree(LLAMA_NEMO2, tmp_path / "source")
    document = yaml.safe_load((source / "context/model.yaml").read_text())
    document["config"]["generation_config"] = {"pretrained_model_name_or_path": "./artifacts"}
    files = {"model.yaml": yaml.safe_dump(document), "artifacts/generation_config.json": OLD_DUMP | SAMPLING}
    write(source / "context", files)
    written = json.loads((converted(source, tmp_path) / "generation_config.json").read_text())
    assert {name: value for name, value in written.items() if not name.endswith("_id")} == SAMPLING


@pytest.mark.parametrize("chosen", [{}, SAMPLING, {"max_length": 4096}])
def test_transformers_4s_defaults_in_bridges_config_are_not_copied(tmp_path, chosen):
    document = {"model": {"generation_config": {"_call_": True, "config_dict": OLD_DUMP | chosen}}}
    assert source_in(tmp_path, "bridge").generation(document) == chosen


@pytest.mark.parametrize(("added", "fits"), [(1, True), (50, False)])
def test_build_takes_the_tokenizers_that_convert_takes(gpt2, tmp_path, added, fits):
    size = open_tokenizer(gpt2).size
    tokens = {f"<new{number}>": size + number for number in range(added)}
    larger = write(tmp_path / "larger", byte_level() | {"added_tokens.json": tokens})
    convert(gpt2, tmp_path / "plain")
    for command in (
        lambda: convert(gpt2, tmp_path / "out", tokenizer=larger),
        lambda: checkpoint_tokenizer(open_trtllm_checkpoint(tmp_path / "plain"), larger),
    ):
        if fits:
            assert "no rows for the tokenizer's last 1" in str(command().notes)
        else:
            with pytest.raises(ExportError, match="does not fit"):
                command()


def test_stray_bytes_lose_no_text_from_a_stream(tmp_path):
    codec = Codec(open_tokenizer(write(tmp_path, llama())), "llama")
    pieces = ["▁the", "▁river", "</s>", "<0x41>", "<0xE5>", "<0xA5>", "<0xBD>"]
    tokens = st.lists(st.sampled_from([codec.tokenizer.id_of(piece) for piece in pieces]), max_size=12)

    @given(tokens, tokens)
    def stream(context, ids):
        text = TextStream(codec, context, ())
        streamed = "".join([*map(text.push, ids), text.finish()])
        assert streamed == text.text
        assert all(streamed.count(word) == codec.decode(ids).count(word) for word in ("the", "river"))

    stream()


def test_special_tokens_that_only_an_unknown_class_knows_are_not_dropped(tmp_path):
    folder = write(tmp_path, byte_level() | {"tokenizer_config.json": {"tokenizer_class": "BloomTokenizer"}})
    with pytest.raises(ExportError, match="BloomTokenizer"):
        open_tokenizer(folder)
    edit(folder / "tokenizer_config.json", eos_token=END)
    assert open_tokenizer(folder).roles["eos_token"] == END
    merges = vocab_and_merges(END) | {
        "tokenizer_config.json": {"tokenizer_class": "RobertaTokenizer", "eos_token": END}
    }
    with pytest.raises(ExportError, match="RobertaTokenizer"):
        open_tokenizer(write(tmp_path / "merges", merges))


@pytest.mark.parametrize("source", [LLAMA_NEMO1, SAMPLES / "t5/relative-tp2.nemo"], ids=["llama", "t5"])
def test_a_checkpoint_lends_its_tokenizer(source, tmp_path):
    shutil.unpack_archive(source, tmp_path / "unpacked", "tar", filter="data")
    packed = shutil.make_archive(tmp_path / "packed", "gztar", tmp_path / "unpacked")
    expected = convert(source, tmp_path / "out", dry_run=True).checkpoint.tokenizer.files()
    for lender in (source, tmp_path / "unpacked", packed):
        assert given_tokenizer(lender).files() == expected
        assert (
            convert(source, tmp_path / "out", tokenizer=lender, dry_run=True).checkpoint.tokenizer.files() == expected
        )


@pytest.mark.parametrize("format", ["hf", "trtllm"])
def test_the_folder_of_export_lends_its_tokenizer(format, tmp_path):
    convert(LLAMA_NEMO1, tmp_path / "plain", format=format)
    export_model(LLAMA_NEMO1, tmp_path / "out", format=format, no_engine=format == "trtllm", no_verify=True)
    assert given_tokenizer(tmp_path / "out").files() == open_tokenizer(tmp_path / "plain").files()
