import json
import os
import shutil

import pytest

from tests.engine.standins import H100
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2
from trtllm_export import ExportError, export
from trtllm_export.runtime.engines.folder import is_engine

ALL = ["convert", "verify", "build"]


@pytest.fixture
def source(tmp_path):
    return shutil.copy(LLAMA_NEMO1, tmp_path / "model.nemo")


def test_a_rerun_repeats_only_the_steps_that_changed(machine, source, tmp_path):
    out = tmp_path / "out"
    assert export(source, out, no_engine=True).steps == ["convert", "verify"]
    assert not machine.calls("trtllm-build")
    assert export(source, out).steps == ["build"]
    assert export(source, out, tp=1, overwrite=True).steps == []
    assert is_engine(out / "engine")

    for changed in ({"max_batch_size": 2}, {"tp": 2}):
        with pytest.raises(ExportError, match="--overwrite"):
            export(source, out, **changed)
    assert export(source, out, max_batch_size=2, overwrite=True).steps == ["build"]
    assert export(source, out, max_batch_size=2, tp=2, overwrite=True).steps == ALL
    machine.set(version="1.1.0")
    assert export(source, out, max_batch_size=2, tp=2, overwrite=True).steps == ["build"]
    os.utime(source, (0, 0))
    assert export(source, out, max_batch_size=2, tp=2).steps == []


def test_a_failed_build_costs_only_the_build(machine, source, tmp_path):
    machine.set(fault="oom")
    with pytest.raises(ExportError, match="out of memory"):
        export(source, tmp_path / "out")
    machine.set(fault=None)
    assert export(source, tmp_path / "out").steps == ["build"]


def test_lost_files_are_made_again(machine, source, tmp_path):
    out = tmp_path / "out"
    export(source, out, no_verify=True)
    (out / "checkpoint/rank0.safetensors").unlink()
    (out / "engine/rank0.engine").unlink()
    assert export(source, out, no_verify=True, overwrite=True).steps == ["convert", "build"]


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"version": "1.3.0"}, {}, "--format hf"),
        ({"gpus": []}, {}, "--no-engine"),
        ({"gpus": [H100 | {"memory.total": "1"}]}, {"flags": ["--gather_context_logits"]}, "does not fit"),
        ({"gpus": [H100 | {"compute_cap": "8.0"}]}, {"quantize": "fp8"}, "FP8 needs 8.9"),
        ({}, {"flags": ["--tp_size", "2"]}, "no flag --tp_size"),
        ({}, {"format": "hf", "max_batch_size": 2}, "no engine"),
    ],
)
def test_fails_before_any_work_if_it_could_not_build(machine, source, tmp_path, state, options, message):
    machine.set(**state)
    with pytest.raises(ExportError, match=message):
        export(source, tmp_path / "out", **options)
    assert os.listdir(tmp_path) == ["model.nemo"]


def test_a_failed_verification_stops_the_build_every_time(machine, source, converted, tmp_path, command):
    for _ in range(2):
        result = command("export", source, "-o", tmp_path / "out", "--against", converted("windowed"))
        assert result.exit_code == 1 and "failed verification" in result.stderr
    assert not machine.calls("trtllm-build")


def test_a_folder_for_release_1_3_needs_no_tools(machine, tmp_path):
    machine.remove("trtllm-build", "nvidia-smi")
    result = export(LLAMA_NEMO2, tmp_path / "out", format="hf")
    assert (result.steps, result.engine) == (["convert", "verify"], None)
    assert (result.checkpoint / "model.safetensors").exists()


def test_a_job_file_holds_the_same_options(machine, source, tmp_path, command):
    job = tmp_path / "job.yaml"
    lines = ["format_version: 1", "source: model.nemo", "out: out", "tp: 2", "max-seq-len: 32", "max_batch_size: '2'"]
    lines += ["no_verify: yes", "dtype:", "set: {layernorm_epsilon: 1e-6}", "flags: --max_beam_width 2"]
    job.write_bytes("\ufeff".encode() + "\r\n".join(lines).encode())
    result = command("export", "--config", job, "--max-seq-len", 16, "--set", "rotary_base=5e5", "--", "--fast_build")
    assert result.exit_code == 0, result.stderr
    (call,) = machine.calls("trtllm-build")
    assert (call["max_seq_len"], call["max_batch_size"], call["max_beam_width"], call["fast_build"]) == (16, 2, 2, True)
    config = json.loads((tmp_path / "out/checkpoint/config.json").read_text())
    assert (config["mapping"]["tp_size"], config["norm_epsilon"], config["rotary_base"]) == (2, 1e-6, 5e5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_batch: 2", "Did you mean max-batch-size?"),
        ("tp: 2.5", "wrong value for tp"),
        ("tp: true", "wrong value for tp"),
        ("dtype: bf17", "'bfloat16'"),
        ("out: 1.10", "Put it in quotes"),
        ("out: ''", "wrong value for out"),
        (r'out: "runs\01"', "wrong value for out"),
        (r'flags: ["\0"]', "wrong value for flags"),
        ("flags: {a: 1}", "a list of words"),
        ("set: 3", "FIELD=VALUE"),
        ("max-seq-len: 8\nmax_seq_len: 9", "sets max-seq-len twice"),
        ("format_version: 2", "format version 2"),
        ("", "is empty"),
    ],
)
def test_a_wrong_job_file_is_named(tmp_path, command, text, message):
    (tmp_path / "job.yaml").write_text(text)
    result = command("export", "--config", tmp_path / "job.yaml")
    assert result.exit_code == 1 and "job.yaml" in result.stderr and message in result.stderr


def test_source_and_out_are_required(command):
    assert command("export", "model.nemo").exit_code == 2


def test_nothing_is_written_into_a_ready_checkpoint_or_an_unnamed_folder(machine, edited, source, monkeypatch):
    checkpoint = edited("llama")
    monkeypatch.chdir(checkpoint)
    before = os.listdir()
    with pytest.raises(ExportError, match="never written to"):
        export(checkpoint, checkpoint)
    with pytest.raises(ExportError, match="-o is empty"):
        export(source, "")
    assert os.listdir() == before


def test_a_job_from_standard_input_in_other_spellings(machine, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = f"source: {json.dumps(str(LLAMA_NEMO1))}\nout: out\ndtype: FP16\nno_verify: true"
    assert command("export", "--config", "-", "--format", "HF", stdin=job).exit_code == 0
    assert json.loads((tmp_path / "out/checkpoint/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert json.loads((tmp_path / "out/checkpoint/export.json").read_text())["options"]["dtype"] == "float16"
