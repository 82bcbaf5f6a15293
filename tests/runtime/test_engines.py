"""`generate` and `verify` on engines, which a stand-in for tensorrt_llm builds and runs."""

import pytest

from tests.engine.standins import H100, Machine
from tests.runtime.models import edit_json, edit_tensor
from tests.support import SAMPLES
from trtllm_export import ExportError, build, convert, generate, verify

LOGITS = ["--gather_context_logits"]


@pytest.fixture(autouse=True)
def machine(tmp_path_factory, monkeypatch):
    return Machine(tmp_path_factory.mktemp("machine"), monkeypatch)


def test_an_engine_generates_what_its_checkpoint_does(exported, tmp_path):
    checkpoint = exported("mistral", dtype="float32")
    engine = build(checkpoint, tmp_path / "engine", max_seq_len=40, max_input_len=30).path
    found, expected = (generate(path, ["Hello", "你好"], chat=True, max_new_tokens=6) for path in (engine, checkpoint))
    assert found.completions == expected.completions
    assert generate(engine, "Hello", max_new_tokens=99).completions[0].finish_reason == "context"
    with pytest.raises(ExportError, match="up to 30"):
        generate(engine, "Hello " * 30)


@pytest.mark.parametrize("flags", [LOGITS, []], ids=["logits", "greedy"])
def test_a_right_engine_passes_and_a_wrong_one_fails(original, foreign, tmp_path, flags):
    checkpoint = foreign("mistral")
    result = verify(build(checkpoint, tmp_path / "right", flags=flags).path, original("mistral"), tokens=32)
    assert result.failures == [] and (result.logits or result.greedy).top1_agreement > 0.9
    assert (result.logits is not None) == bool(flags) and "same ids" in result.checks["tokenizer"]
    edit_tensor(checkpoint, "transformer.layers.1.mlp.proj.weight", lambda weight: -weight)
    result = verify(build(checkpoint, tmp_path / "wrong", flags=flags).path, original("mistral"), tokens=32)
    assert result.failures[0].startswith("the engine's")


def test_an_engine_without_its_window_fails(original, foreign, tmp_path):
    checkpoint = foreign("long_window")
    edit_json(checkpoint / "config.json", max_attention_window=None)
    result = verify(build(checkpoint, tmp_path / "engine").path, original("long_window"), tokens=8)
    assert result.failures[0].startswith("sliding window")


def test_a_t5_engine_is_judged_by_its_choices(tmp_path):
    source = SAMPLES / "t5/relative-tp2.nemo"
    convert(source, tmp_path / "checkpoint", dtype="float32")
    result = verify(build(tmp_path / "checkpoint", tmp_path / "engine").path, source, tokens=32)
    assert result.failures == [] and result.greedy.top1_agreement == 1


@pytest.mark.parametrize(("mode", "capability"), [("int4", "9.0"), ("nvfp4", "10.0")])
def test_a_4_bit_engine_gets_a_verdict(machine, original, foreign, tmp_path, mode, capability):
    machine.set(gpus=[H100 | {"compute_cap": capability}])
    checkpoint = foreign("wide", quantize=mode)
    right = verify(build(checkpoint, tmp_path / "right", flags=LOGITS).path, original("wide"), tokens=32, max_kl=9)
    assert right.failures == []
    edit_tensor(checkpoint, "lm_head.weight", lambda head: head.flip(0))
    wrong = verify(build(checkpoint, tmp_path / "wrong", flags=LOGITS).path, original("wide"), tokens=32, max_kl=9)
    assert wrong.failures[0].startswith("the engine's logits")
