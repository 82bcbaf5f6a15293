"""Arguments as people and their scripts type them."""

import json
import os

import pytest
import torch
from click.testing import CliRunner

from tests.conversion.helpers import config_of, contents, copied, invoke, packed, unpacked
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2, run_cli
from trtllm_export import ExportError, convert, generate, inspect
from trtllm_export.cli import cli

LATIN_1 = os.fsdecode(b"caf\xe9")
PATH_ARGUMENTS = [
    "inspect {}",
    "convert {} -o out",
    "convert MODEL -o {}",
    *(f"convert MODEL -o out --{option} {{}}" for option in ("tokenizer", "lora", "model-map", "calibration")),
    "verify {} --against MODEL",
    "verify MODEL --against {}",
    "verify MODEL --against MODEL --text {}",
    "generate {} Hello",
    "generate MODEL --input {}",
    "build {} -o out",
    "build MODEL -o out --adapter {}",
    "export {} -o out",
    "export MODEL -o {}",
    "export MODEL -o out --against {}",
    "serve {}",
    "triton MODEL -o out --templates {}",
    "bench {}",
    "bench MODEL --prompts {}",
    "bench MODEL -o {}",
]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(tmp_path, text):
    (tmp_path / "job.yaml").write_text(f"source: {LLAMA_NEMO1}\nout: out\nno-verify: true\nno-engine: true\n{text}\n")
    return invoke("export", "--config", tmp_path / "job.yaml")


@pytest.mark.parametrize(("value", "cause"), [("", "is empty"), ("~no-such-user/m.nemo", "no user no-such-user")])
@pytest.mark.parametrize("line", PATH_ARGUMENTS)
def test_a_path_that_names_nothing(line, value, cause, tmp_path):
    result = invoke(*({"{}": value, "MODEL": LLAMA_NEMO1}.get(word, word) for word in line.split()))
    assert result.exit_code == 1 and cause in result.stderr
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("option", ["tokenizer", "lora", "model_map", "calibration", "ray"])
def test_an_empty_option_in_python(option):
    with pytest.raises(ExportError, match="is empty"):
        convert(LLAMA_NEMO1, "out", **{option: ""})


def test_a_tilde_is_the_home_folder_or_part_of_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    copied(LLAMA_NEMO1, tmp_path / "~backup.nemo")
    (tmp_path / "prompts.jsonl").write_text('"Hello"')
    assert invoke("generate", "~backup.nemo", "--input", "~/prompts.jsonl", "--max-new-tokens", 1).exit_code == 0
    assert invoke("convert", "./~backup.nemo", "-o", "./~out").exit_code == 0
    assert (tmp_path / "~out/config.json").exists()


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("ftp://host/model.nemo", "Download"),
        ("https://huggingface.co/org/name/blob/main/a.nemo", "hf://org/name/a.nemo"),
        ("file:///models/a.nemo", "without file://"),
    ],
)
def test_a_url_is_no_source(url, advice, tmp_path):
    with pytest.raises(ExportError, match=advice):
        inspect(url)
    for key in ("lora", "calibration"):
        assert f"{url} is a URL" in job(tmp_path, f"{key}: {url}").stderr


@pytest.mark.parametrize("setting", ["rotary_base=", "rotary_base= ", "rotary_base=''", "rope_scaling={factor: }"])
def test_an_empty_setting(setting, tmp_path):
    result = invoke("convert", LLAMA_NEMO1, "-o", "out", "--set", setting)
    assert result.exit_code == 2 and "set it to null" in result.stderr
    for text in (f"set:\n  {setting.replace('=', ': ')}", f"set: [{json.dumps(setting)}]"):
        result = job(tmp_path, text)
        assert result.exit_code == 1 and "job.yaml" in result.stderr and "set it to null" in result.stderr


def test_null_resets_a_field(tmp_path):
    assert invoke("inspect", LLAMA_NEMO1, "--set", "rotary_base=null").exit_code == 0
    assert job(tmp_path, "lora:\nset:\n  rotary_base: null").exit_code == 0


def test_a_field_may_be_set_twice_only_to_one_value():
    assert invoke("inspect", LLAMA_NEMO1, "--set", "rotary_base=1e4", "--set", "rotary_base=10000").exit_code == 0
    assert "set twice" in invoke("inspect", LLAMA_NEMO1, "--set", "rotary_base=1", "--set", "rotary_base=2").stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"dtype": "BF16"}, {"dtype": "bfloat16"}),
        ({"dtype": "half", "format": "HuggingFace"}, {"dtype": "float16", "format": "hf"}),
        ({"dtype": torch.float32, "format": "TensorRT-LLM"}, {"dtype": "float32"}),
        ({"dtype": "auto", "quantize": "INT8"}, {"quantize": "int8"}),
    ],
)
def test_every_spelling_gives_the_same_bytes(typed, meant, tmp_path):
    expected = contents(convert(LLAMA_NEMO1, "expected", **meant).out)
    assert contents(convert(LLAMA_NEMO1, "python", **typed).out) == expected
    invoke("convert", LLAMA_NEMO1, "-o", "command", *(f"--{name}={value}" for name, value in typed.items()))
    assert contents(tmp_path / "command") == expected


def test_spellings_in_a_job_file_and_in_generate(tmp_path):
    assert job(tmp_path, "dtype: fp16\nquantize: none").exit_code == 0
    assert config_of(tmp_path / "out/checkpoint")["dtype"] == "float16"
    assert generate(LLAMA_NEMO1, "Hi", dtype=torch.float32, device=torch.device("cpu"), max_new_tokens=1).new_tokens


@pytest.mark.parametrize(
    "line",
    [
        "generate MODEL --input - --max-new-tokens 1",
        "verify MODEL --against MODEL --text -",
        "convert MODEL -o out --overwrite --quantize fp8 --calibration -",
        "bench MODEL --prompts - --batch-sizes 1 --output-lengths 2 --requests 1",
    ],
)
def test_a_dash_is_standard_input(line):
    arguments = [str(LLAMA_NEMO1) if word == "MODEL" else word for word in line.split()]
    result = CliRunner().invoke(cli, arguments, '{"prompt": "The sky is blue."}\n', catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "standard input, line 2" in CliRunner().invoke(cli, arguments, '{"text": "a"}\n{"text"').stderr


def test_names_that_are_not_utf_8(tmp_path):
    folder = unpacked(LLAMA_NEMO1, tmp_path / "folder")
    (folder / f"{LATIN_1}.txt").touch()
    source = packed(folder, tmp_path / f"{LATIN_1}.nemo", top=LATIN_1)
    strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    for arguments in (["convert", source, "-o", LATIN_1], ["inspect", source], ["inspect", LATIN_1, "--json"]):
        result = run_cli(*arguments, env=strict)
        assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)
    assert invoke("convert", source, "-o", LATIN_1, "--overwrite", "--format", "hf").exit_code == 0
    assert json.loads(invoke("verify", LATIN_1, "--against", source, "--json").stdout)["passed"]


def test_system_errors_name_their_file(tmp_path):
    (tmp_path / "file").touch()
    assert f"{tmp_path}/file" in invoke("convert", LLAMA_NEMO2, "-o", tmp_path / "file/out").stderr
    assert "n" * 300 in invoke("inspect", "n" * 300).stderr
    os.mkfifo(tmp_path / "pipe")
    assert "pipe is a pipe" in invoke("inspect", "pipe").stderr


def test_a_job_file_names_a_user_that_does_not_exist(tmp_path):
    result = job(tmp_path, "against: ~no-such-user/model")
    assert "job.yaml" in result.stderr and "no user no-such-user" in result.stderr


def test_a_tab_in_a_job_file_is_shown(tmp_path):
    assert r"'\tbias: false'" in job(tmp_path, "set:\n\tbias: false").stderr
