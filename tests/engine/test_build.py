import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.engine.standins import H100
from tests.support import COMMAND, LLAMA_NEMO1
from trtllm_export import ExportError, build
from trtllm_export.sources.tokenizers import open_tokenizer


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_publishes_the_engine_with_its_tokenizer_log_and_record(machine, converted, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = contents(converted("tp2"))
    result = command("build", converted("tp2"), "-o", "engine")

    assert (result.exit_code, result.stdout) == (0, "Built engine\n")
    assert "building the engine" in result.stderr
    assert os.listdir() == ["engine"]
    assert sorted(os.listdir("engine")) == [
        *("build.log", "config.json", "engine.json", "generation_config.json"),
        *("rank0.engine", "rank1.engine", "timing.cache", "tokenizer"),
    ]
    assert contents(tmp_path / "engine/tokenizer") == contents(converted("tp2") / "tokenizer")
    assert "Total time" in Path("engine/build.log").read_text()
    record = json.loads(Path("engine/engine.json").read_text())
    assert (record["format_version"], record["tensorrt_llm"], record["gpu"]) == (1, "1.2.1", H100["name"])
    assert machine.calls("trtllm-build")[0]["workers"] == 2
    assert contents(converted("tp2")) == before


def test_any_prompt_that_fits_is_accepted_by_default(machine, edited, tmp_path):
    result = build(edited("llama", max_position_embeddings=131072), tmp_path / "engine")
    (call,) = machine.calls("trtllm-build")
    assert call["max_seq_len"] == call["max_input_len"] == call["max_num_tokens"] == 8192
    assert "8,192 of the model's 131,072" in result.notes[0]


def test_further_flags_win_and_their_limits_count(machine, converted, tmp_path, command):
    flags = ["--gemm_plugin", "disable", "--max_seq_len=32", "--fast_build"]
    assert (
        command("build", converted("llama"), "-o", tmp_path / "e", "--max-batch-size", 2, "--", *flags).exit_code == 0
    )
    (call,) = machine.calls("trtllm-build")
    assert (call["gemm_plugin"], call["fast_build"], call["max_batch_size"]) == ("disable", True, 2)
    assert (call["max_seq_len"], call["max_input_len"], call["max_num_tokens"]) == (32, 32, 64)


def test_t5_is_two_builds(machine, engine):
    folder = engine("t5", max_input_len=24, max_seq_len=16)
    encoder, decoder = machine.calls("trtllm-build")
    assert (encoder["max_input_len"], encoder["max_seq_len"]) == (24, 24)
    assert (decoder["max_input_len"], decoder["max_seq_len"], decoder["max_encoder_input_len"]) == (1, 16, 24)
    assert (folder / "encoder/rank0.engine").exists() and (folder / "decoder/rank0.engine").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flags": ["--max_output_len", "8"]}, "trtllm-build 1.2.1 has no flag --max_output_len"),
        ({"flags": ["--output_dir=elsewhere"]}, "--output_dir cannot be passed"),
        ({"flags": ["--max_seq_len", "many"]}, "invalid int value"),
        ({"max_seq_len": 10**6}, "--max-seq-len 1000000 is more than the model's context"),
        ({"max_seq_len": 10**6, "max_num_tokens": 10**4}, "--max-seq-len 1000000 is more"),
        ({"max_input_len": 10**6}, "--max-input-len 1000000 is more than the model's context"),
        ({"max_seq_len": 16, "max_input_len": 32}, "--max-input-len 32 is more than --max-seq-len 16"),
        ({"max_input_len": 32, "max_num_tokens": 16}, "would be rejected"),
        ({"max_batch_size": 0}, "max_batch_size is 0"),
        ({"tp": 2}, "already split, at TP 1"),
    ],
)
def test_bad_options_are_refused_before_the_build(machine, engine, tmp_path, options, message):
    with pytest.raises(ExportError, match=message):
        engine("llama", **options)
    assert not machine.calls("trtllm-build") and not os.listdir(tmp_path)


def test_other_inputs_are_named(machine, converted, tmp_path):
    for source, message in (
        (LLAMA_NEMO1, "not a TensorRT-LLM checkpoint"),
        (converted("hf"), "not a TensorRT-LLM checkpoint"),
        (tmp_path / "absent", "does not exist"),
    ):
        with pytest.raises(ExportError, match=message):
            build(source, tmp_path / "engine")
    damaged = shutil.copytree(converted("tp2"), tmp_path / "damaged")
    (damaged / "rank1.safetensors").write_bytes((damaged / "rank1.safetensors").read_bytes()[:-4] + b"oops")
    with pytest.raises(ExportError, match=r"rank1\.safetensors has the CRC-32"):
        build(damaged, tmp_path / "engine")
    os.truncate(damaged / "rank1.safetensors", 9000)
    with pytest.raises(ExportError, match=r"rank1\.safetensors is damaged"):
        build(damaged, tmp_path / "engine")
    (damaged / "rank1.safetensors").unlink()
    with pytest.raises(ExportError, match=r"lacks rank1\.safetensors"):
        build(damaged, tmp_path / "engine")
    assert not machine.calls("trtllm-build")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("error", "Required but not provided tensors"),
        ("oom", "ran out of memory. Free the GPU"),
        ("killed", "--workers 1"),
        ("nothing", "wrote no whole engine"),
    ],
)
def test_a_failure_shows_the_last_lines_and_keeps_the_old_engine(machine, engine, tmp_path, fault, message):
    before = contents(engine("llama"))
    machine.set(fault=fault)
    with pytest.raises(ExportError, match=message) as failure:
        engine("llama", overwrite=True)
    assert contents(tmp_path / "engine") == before
    assert "line 0" not in str(failure.value) and str(tmp_path / ".engine.trtllm-export.partial/build.log") in str(
        failure.value
    )
    assert {path.suffix for path in contents(tmp_path / ".engine.trtllm-export.partial")} == {"", ".log", ".cache"}


def test_timings_survive_a_failure_and_a_rebuild_but_not_another_gpu(machine, engine, tmp_path):
    machine.set(fault="oom", faulty="DecoderModel")
    with pytest.raises(ExportError):
        engine("t5")
    machine.set(fault=None)
    engine("t5")
    assert machine.calls("trtllm-build")[2]["timings"] == "EncoderModel\n"
    assert os.listdir(tmp_path) == ["engine"]
    engine("llama", overwrite=True)
    assert machine.calls("trtllm-build")[-1]["timings"].endswith("DecoderModel\n")
    machine.set(fault="oom")
    with pytest.raises(ExportError):
        engine("t5", overwrite=True)
    machine.set(fault=None, gpus=[H100 | {"name": "NVIDIA H200"}])
    engine("llama", overwrite=True)
    assert machine.calls("trtllm-build")[-1]["timings"] == ""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_stops_the_workers_and_leaves_only_the_log(machine, converted, tmp_path, number):
    machine.set(fault="hang")
    process = subprocess.Popen(
        [*COMMAND, "build", converted("llama"), "-o", tmp_path / "engine"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job may inherit it ignored
    )
    wait_until(lambda: machine.calls("hanging") or process.poll() is not None)
    process.send_signal(number)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    wait_until(lambda: not any(map(is_running, machine.calls("hanging")[0]["pids"])))
    assert os.listdir(tmp_path) == [".engine.trtllm-export.partial"]
    assert set(os.listdir(tmp_path / ".engine.trtllm-export.partial")) - {"lock", "turn"} == {"build.log"}


def test_a_long_build_reports_upstreams_latest_line(machine, engine, monkeypatch):
    monkeypatch.setattr("trtllm_export.commands.build.REPORT_SECONDS", 0)
    machine.set(fault="hang")

    def status(line):
        if line.endswith("Build TensorRT engine for rank 0"):
            raise InterruptedError(line)

    with pytest.raises(InterruptedError, match=r"building the engine, \d+ s: "):
        engine("llama", status=status)


def test_only_an_engine_of_ours_is_replaced_and_only_when_asked(machine, engine, converted, tmp_path):
    engine("llama")
    with pytest.raises(ExportError, match="--overwrite"):
        engine("llama")
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/thesis.tex").write_text("mine")
    for folder in (tmp_path / "papers", converted("llama")):
        with pytest.raises(ExportError):
            build(converted("llama"), folder, overwrite=True)
    (tmp_path / "engine/notes.txt").write_text("mine")
    with pytest.raises(ExportError, match=r"notes\.txt"):
        engine("llama", overwrite=True)
    assert os.listdir(tmp_path / "papers") == ["thesis.tex"]
    assert len(machine.calls("trtllm-build")) == 1


def test_a_dry_run_prints_a_command_that_works_and_needs_no_tool(machine, converted, tmp_path, command):
    machine.remove("nvidia-smi")
    result = command("build", converted("llama"), "-o", tmp_path / "my $HOME; engine", "--dry-run")
    assert not os.listdir(tmp_path) and not machine.calls("trtllm-build")
    subprocess.run(shlex.split(result.stdout), check=True, capture_output=True)
    assert (tmp_path / "my $HOME; engine/rank0.engine").exists()


def test_docker_mounts_the_source_read_only_and_writes_as_the_caller(machine, engine, converted):
    machine.remove("trtllm-build")
    folder = engine("llama", 'a, "quoted" name', docker=True, adapters=[converted("adapter")])
    call = machine.calls("docker")[-1]
    assert call["image"] == "nvcr.io/nvidia/tensorrt-llm/release:1.2.1"
    assert call["user"] == f"{os.getuid()}:{os.getgid()}"
    read_only = {path for path, writable in call["writable"].items() if not writable}
    assert read_only == {str(converted("llama") / "rank0.safetensors"), str(converted("adapter"))}
    assert json.loads((folder / "engine.json").read_text())["image"] == call["image"]


def test_a_converted_adapter_is_attached(machine, engine, converted):
    config = json.loads((converted("adapter") / "adapter_config.json").read_text())
    folder = engine("llama", adapters=[converted("adapter")])
    (call,) = machine.calls("trtllm-build")
    assert (call["lora_plugin"], call["lora_ckpt_source"], call["max_lora_rank"]) == ("auto", "hf", config["r"])
    assert {"attn_q", "attn_k", "attn_v"} <= set(call["lora_target_modules"])
    assert (folder / "lora/0/adapter_model.safetensors").exists()


def test_an_adapter_that_would_give_wrong_output_is_refused(machine, engine, converted, edited, tmp_path):
    config = json.loads((converted("adapter") / "adapter_config.json").read_text())
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_model.safetensors").symlink_to(converted("adapter") / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(ExportError, match="sets use_dora"):
        engine("llama", adapters=[adapter])
    with pytest.raises(ExportError, match="cannot be attached to DecoderModel"):
        engine("t5", adapters=[converted("adapter")])
    with pytest.raises(ExportError, match="--format hf"):
        engine("llama", adapters=[LLAMA_NEMO1])
    with pytest.raises(ExportError, match="made for another model"):
        build(edited("llama", hidden_size=4096), tmp_path / "engine", adapters=[converted("adapter")])


def test_an_adapter_of_links_reaches_the_container(machine, engine, converted, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for file in converted("adapter").glob("adapter_*"):
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    folder = engine("llama", docker=True, adapters=[tmp_path / "snapshot"])
    assert (folder / "lora/0/adapter_model.safetensors").exists()


def test_gpt2s_two_modules_named_c_proj_are_told_apart(edited, tmp_path):
    checkpoint, adapter = edited("llama", architecture="GPTForCausalLM"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2, "target_modules": ["c_proj"]}))

    def rehearse(block):
        name = f"base_model.model.transformer.h.0.{block}.c_proj.lora_B.weight"
        save_file({name: np.zeros((64, 2), np.float32)}, adapter / "adapter_model.safetensors")
        return build(checkpoint, tmp_path / "engine", adapters=[adapter], dry_run=True).commands[0]

    assert "mlp_4h_to_h" in rehearse("mlp")
    with pytest.raises(ExportError, match=r"adapts attn\.c_proj"):
        rehearse("attn")


@pytest.mark.parametrize(("added", "status"), [(0, 0), (1, 0), (200, 1)])
def test_a_tokenizer_is_judged_as_convert_judges_it(machine, converted, tmp_path, command, added, status):
    folder = shutil.copytree(converted("chat") / "tokenizer", tmp_path / "tokenizer")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"<new{number}>" for number in range(added)])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert command("convert", converted("hf"), "-o", tmp_path / "out", "--tokenizer", folder).exit_code == status
    assert command("build", converted("chat"), "-o", tmp_path / "engine", "--tokenizer", folder).exit_code == status
    if status == 0:
        assert open_tokenizer(tmp_path / "engine").size == tokenizer.get_vocab_size()


def test_a_tokenizer_cannot_be_both_given_and_left_out(machine, converted, tmp_path, command):
    result = command("build", converted("llama"), "-o", tmp_path / "out", "--tokenizer", LLAMA_NEMO1, "--no-tokenizer")
    assert result.exit_code == 1 and "contradict" in result.stderr and not machine.calls("trtllm-build")
