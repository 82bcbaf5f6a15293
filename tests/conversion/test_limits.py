"""Outsized inputs get a quick refusal, or bounded work, in a process with a cap on memory and CPU time."""

import io
import json
import os
import pickle
import resource
import tarfile

import pytest

from tests.conversion.helpers import contents, copied, invoke, unpacked
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2, run_cli
from trtllm_export import ExportError, convert, generate, inspect
from trtllm_export.base import limits
from trtllm_export.storage.pickles import load_pickle


def assert_refused_under_caps(*arguments, cause, gigabytes=1):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (gigabytes << 30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    result = run_cli(*arguments, preexec_fn=cap, env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr, result.stderr[-2000:]


PICKLES = {
    "a deep tuple as a key": lambda: b"})" + b"\x85" * 1_000_000 + b"Ns.",
    "a tuple that doubles, as a key": lambda: b"})" + b"2\x86" * 100 + b"Ns.",
    "the same through torch.Size": lambda: (
        b"ctorch\nSize\nq\x00)q\x01" + b"h\x00(h\x01h\x01l\x85Rq\x01" * 100 + b"}h\x01Ns."
    ),
    "frozensets that double": lambda: b"(" + (b"(" * 80 + b")" + b"2\x86\x91" * 80) * 2 + b"\x91.",
    "deep lists": lambda: b"]" * 20_000_000 + b"a" * 19_999_999 + b".",
    "deep objects": lambda: b"cm\nA\nq\x00" + b"h\x00" * 100_000 + b"N" + b"\x85R" * 100_000 + b".",
    "a list inside itself": lambda: b"]q\x00h\x00a.",
    "one long tuple for many calls": lambda: (
        b"cm\nA\nq\x00(" + b"N" * 1_000_000 + b"tq\x01" + b"h\x00h\x01R" * 10_000 + b"."
    ),
    "a class for every few bytes": lambda: b"".join(b"cm\nA%d\n" % number for number in range(1_000_000)) + b".",
}


@pytest.mark.parametrize("kind", PICKLES)
def test_a_pickle_without_end(kind, tmp_path):
    source = copied(LLAMA_NEMO2, tmp_path / "source")
    (source / "weights/.metadata").write_bytes(b"\x80\x04" + PICKLES[kind]())
    assert_refused_under_caps("inspect", source, cause=".metadata is damaged")


def test_a_pickle_of_many_frames_is_read_whole():
    value = [{"name": f"t{number}", "shapes": ((number, 1), (1, 2, 3, 4), ())} for number in range(20_000)]
    assert load_pickle(pickle.dumps(value, 4))[0] == value


def test_too_many_members(tmp_path):
    with open(tmp_path / "many.nemo", "wb") as archive:
        archive.writelines([tarfile.TarInfo("empty").tobuf() * 1000] * (limits.ARCHIVE_MEMBERS // 1000 + 1))
    assert_refused_under_caps("inspect", tmp_path / "many.nemo", cause="members")
    (tmp_path / "many.nemo").unlink()


@pytest.mark.parametrize(("depth", "cause"), [(400_000, "folders"), (1_000_000, "too long")])
def test_a_member_with_an_endless_name(tmp_path, depth, cause):
    with tarfile.open(tmp_path / "deep.nemo", "w") as archive:
        for name in ("first", "a/" * depth + "a", "b/" * depth + "b"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    assert_refused_under_caps("inspect", tmp_path / "deep.nemo", cause=cause)


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_every_dialect_of_tar(dialect, tmp_path):
    folder = unpacked(LLAMA_NEMO1, tmp_path / "folder")
    (folder / "model_config.yaml").rename(folder / "linked.yaml")
    (folder / "model_config.yaml").symlink_to("linked.yaml")
    with tarfile.open(tmp_path / "a.nemo", "w", format=dialect) as archive:
        archive.add(folder, "é" * 50)
    found, expected = (
        convert(source, tmp_path / f"{source.name}.out").out for source in (tmp_path / "a.nemo", LLAMA_NEMO1)
    )
    assert contents(found, ["export.json"]) == contents(expected, ["export.json"])


@pytest.fixture
def hf_folder(tmp_path):
    return convert(LLAMA_NEMO1, tmp_path / "hf", format="hf").out


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [("[" * 100 + "]" * 100, "nesting"), (f"[{'[],' * 3_000_000}0]", "values")],
    ids=["deep", "wide"],
)
def test_json_is_under_the_limits(hf_folder, name, value, cause):
    data = f'{{"extra": {value}}}'.encode()
    (hf_folder / name).write_bytes(len(data).to_bytes(8, "little") + data if name == "model.safetensors" else data)
    with pytest.raises(ExportError, match=f"{name} is over the limit .* {cause}"):
        inspect(hf_folder)


def test_punctuation_in_a_string_is_no_nesting(hf_folder):
    config = json.loads((hf_folder / "config.json").read_text())
    (hf_folder / "config.json").write_text(json.dumps(config | {"a": "\\", "b": '"' + "[{," * 300_000}))
    assert inspect(hf_folder).model_type == "llama"


@pytest.mark.parametrize(
    "text",
    [f"a: &a {'x' * 1_000_000}\nb: [{'*a,' * 10_000}]", f"a: {'1:' * 1_000_000}1"],
    ids=["a long text, often", "a long number"],
)
def test_yaml_that_grows(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    assert_refused_under_caps("export", "--config", tmp_path / "job.yaml", cause="job.yaml is")


@pytest.mark.parametrize("megabytes", [4, 50])
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_huge_prompt(tmp_path, megabytes, is_chat):
    text = "word " * (megabytes * 200_000)
    line = {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}
    (tmp_path / "prompts.jsonl").write_text(json.dumps(line))
    result = invoke("generate", LLAMA_NEMO2, "--input", tmp_path / "prompts.jsonl")
    assert result.exit_code == 1 and "line 1" in result.stderr
    for arguments in ({"prompts": text}, {"prompts": "Hi", "system": text}):
        with pytest.raises(ExportError, match=r"has more than|over the limit"):
            generate(LLAMA_NEMO2, **arguments)


def test_a_huge_paragraph(tmp_path):
    (text := tmp_path / "text.txt").write_text("word " * 3_000_000)
    options = ("-o", tmp_path / "out", "--quantize", "fp8", "--calibration", text)
    assert_refused_under_caps("convert", LLAMA_NEMO1, *options, cause="in one paragraph")
    assert invoke("verify", LLAMA_NEMO1, "--against", LLAMA_NEMO1, "--text", text).exit_code == 0


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("name", ["temperature", "top_p", "top_k", "repetition_penalty", "max_new_tokens"])
def test_absurd_sampling_values(hf_folder, name, stored):
    usual = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 2}
    for value in (float("nan"), float("inf"), -1, 1e-300, 1e300, 10**400, "high"):
        settings = usual | {name: value}
        (hf_folder / "generation_config.json").write_text(json.dumps({"do_sample": True} | settings if stored else {}))
        try:
            assert generate(hf_folder, "Hi", stop=" ", seed=-(10**400), **{} if stored else settings).completions
        except ExportError as error:
            assert name in str(error)


def test_a_tiny_temperature_is_greedy():
    def tokens(**settings):
        return generate(LLAMA_NEMO1, "Hi", max_new_tokens=8, repetition_penalty=2, **settings).completions[0].token_ids

    assert tokens(temperature=1e-300, top_p=0.9) == tokens(temperature=1e-11) == tokens(greedy=True)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--set", "a." * 5000 + "a=1", "levels of nesting"),
        ("--ranks", "0-999999," * 2000 + "1", "ranks 0 to 0"),
        ("--context-length", 10**30, "up to 2,147,483,647"),
    ],
    ids=["set", "ranks", "context"],
)
def test_absurd_options(tmp_path, option, value, cause):
    result = invoke("convert", LLAMA_NEMO1, "-o", tmp_path / "out", option, value)
    assert result.exit_code and cause in result.stderr
