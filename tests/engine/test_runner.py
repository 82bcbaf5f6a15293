import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import SAMPLES
from trtllm_export import ExportError, build, convert
from trtllm_export.runtime.engines.folder import is_engine
from trtllm_export.runtime.engines.runner import EngineRunner

PROMPT = [1, 40, 41, 42, 43, 44, 45, 46]
LOGITS = ["--gather_context_logits"]


def test_logits_are_those_of_nemo_at_tp_2(machine, tmp_path, capfd):
    expected = load_file(SAMPLES / "llama2/logits.safetensors")
    convert(SAMPLES / "llama2/nemo1.nemo", tmp_path / "checkpoint", tp=2, dtype="float32")
    with EngineRunner(build(tmp_path / "checkpoint", tmp_path / "engine", flags=LOGITS).path) as runner:
        logits = runner.logits(expected["input_ids"][0, :12].tolist())
    np.testing.assert_allclose(logits, expected["logits"][0, :12], atol=2e-3)
    assert machine.calls("from_dir")[0]["is_orchestrator_mode"] and machine.calls("shutdown")
    output = capfd.readouterr()
    assert not output.out and "a line of the log" in output.err


def test_windows_are_passed_at_run_time(machine, engine):
    with EngineRunner(engine("windowed", flags=LOGITS)) as runner:
        # Nothing at the start can reach the end through this many layers of four tokens.
        filler = [50] * (4 * runner.config["num_hidden_layers"])
        first, second = (runner.logits([token, *filler])[-1] for token in (60, 70))
    np.testing.assert_allclose(first, second, atol=1e-6)
    assert machine.calls("from_dir")[0]["max_attention_window_size"] == [4]


def test_windows_are_cut_to_the_engines_length(machine, edited, tmp_path):
    checkpoint = edited("llama", runtime_defaults={"max_attention_window": [8, 4096]})
    for length in (16, 8):
        EngineRunner(build(checkpoint, tmp_path / str(length), max_seq_len=length).path).close()
    assert [call["max_attention_window_size"] for call in machine.calls("from_dir")] == [[8, 16], None]


def test_generation_stops_at_any_end_token(machine, engine):
    with EngineRunner(engine("llama")) as runner:
        tokens = runner.generate(PROMPT, 8)
        assert len(tokens) == 8
        last = max(tokens.index(token) for token in tokens)
        assert last > 0
        assert runner.generate(PROMPT, 8, end_ids=[tokens[last]]) == tokens[:last]
        assert runner.generate(PROMPT, 8, end_ids=[10**6, tokens[last]]) == tokens[:last]
        samples = [runner.generate(PROMPT, 8, temperature=2.0, top_k=50, seed=seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


def test_limits_are_named(machine, engine):
    with EngineRunner(engine("llama", max_seq_len=12, max_input_len=8)) as runner:
        assert len(runner.generate(PROMPT, 4)) == 4
        with pytest.raises(ExportError, match="--max-seq-len"):
            runner.generate(PROMPT, 5)
        with pytest.raises(ExportError, match="--max-input-len"):
            runner.generate([*PROMPT, 1], 1)
        with pytest.raises(ExportError, match="--gather_context_logits"):
            runner.logits(PROMPT)


def test_t5_reads_the_prompt_in_its_encoder(machine, engine):
    with EngineRunner(engine("t5", flags=LOGITS)) as runner:
        tokens = runner.generate(PROMPT, 4)
        logits = runner.logits([runner.config["decoder_start_token_id"], *tokens[:-1]], encoder_ids=PROMPT)
    assert len(tokens) == 4 and logits.argmax(-1).tolist() == tokens


def test_t5_on_several_gpus_needs_mpirun(machine, tmp_path, command):
    convert(next((SAMPLES / "t5").glob("*.nemo")), tmp_path / "checkpoint", tp=2)
    folder = build(tmp_path / "checkpoint", tmp_path / "engine").path
    with pytest.raises(ExportError, match="mpirun -n 2"):
        EngineRunner(folder)
    machine.set(mpi_world_size=2)
    with EngineRunner(folder) as runner:
        assert len(runner.generate(PROMPT, 2)) == 2
    machine.set(mpi_rank=1)
    follower = command("generate", folder, "Hello", "--max-new-tokens", 2)
    assert (follower.exit_code, follower.stdout, len(machine.calls("shutdown"))) == (0, "", 2)


def test_the_first_adapter_is_used_unless_told_otherwise(machine, engine, converted):
    with EngineRunner(engine("llama", adapters=[converted("adapter")])) as runner:
        runner.generate(PROMPT, 1)
        runner.generate(PROMPT, 1, adapter=None)
        with pytest.raises(ExportError, match="no adapter 1"):
            runner.generate(PROMPT, 1, adapter=1)
    assert [call["lora_uids"] for call in machine.calls("generate")] == [["0"], None]


def test_what_stands_in_the_way_is_named(machine, engine, converted, monkeypatch):
    folder = engine("llama")
    assert is_engine(folder) and not is_engine(converted("llama"))
    machine.set(version="1.1.0")
    with pytest.raises(ExportError, match=r"built by TensorRT-LLM 1\.2\.1, but 1\.1\.0 is installed"):
        EngineRunner(folder)
    machine.set(version="1.2.1", fault="oom")
    with pytest.raises(ExportError, match=r"(?s)out of memory.*built on NVIDIA H100"):
        EngineRunner(folder)
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    with pytest.raises(ExportError, match="tensorrt_llm cannot be imported"):
        EngineRunner(folder)
    (folder / "engine.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ExportError, match="format version 2"):
        EngineRunner(folder)
