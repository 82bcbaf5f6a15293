"""verify, generate, --ranks and resuming, for each of today's families."""

import pytest
import torch
from safetensors.torch import save_file

from tests.conversion.helpers import contents, export, load_model
from tests.families.twins import FIELDS, make_twin, prediction_tensors, tensors_of, twin_of
from trtllm_export import ExportError, convert, generate, verify
from trtllm_export.runtime.text.prompts import Prompt

PREDICTING = ("glm4_moe", "deepseek_v3", "nemotron_h with experts", "qwen3_next", "qwen3_5_moe")


def whole_twin(name):
    twin = twin_of(name)
    return twin.with_tensors(prediction_tensors(twin)) if name in PREDICTING else twin


@pytest.mark.parametrize("name", FIELDS)
def test_an_export_is_verified_against_its_source_and_its_twin(name, tmp_path):
    twin = whole_twin(name)
    source = twin.as_megatron(tmp_path / "source")
    out = export(source, tmp_path / "out", format="hf").out
    for original in (source, twin.as_hf(tmp_path / "twin")):
        assert verify(out, original, tokens=24).failures == []


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("nemotron_h", "backbone.layers.0.mixer.A_log"),
        ("nemotron_h", "backbone.layers.0.mixer.conv1d.weight"),
        ("nemotron_h with experts", "mtp.layers.1.mixer.gate.weight"),
        ("deepseek_v3", "model.layers.1.self_attn.kv_b_proj.weight"),
        ("deepseek_v3", "model.layers.2.mlp.gate.e_score_correction_bias"),
        ("deepseek_v3", "model.layers.3.eh_proj.weight"),
        ("gpt_oss", "model.layers.1.mlp.router.bias"),
        ("qwen3_next", "model.layers.1.linear_attn.norm.weight"),
    ],
)
def test_verify_names_the_tensor_at_fault(name, tensor, tmp_path):
    twin = whole_twin(name)
    source = twin.as_megatron(tmp_path / "source")
    out = export(source, tmp_path / "out", format="hf").out
    tensors = {key: it.clone() for key, it in tensors_of(out).items()}
    tensors[tensor].view(-1)[-1] += 0.5
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    (out / "export.json").unlink()  # whose checksums would give it away
    for original in (source, twin.as_hf(tmp_path / "twin")):
        result = verify(out, original, tokens=24, no_tokenizer=True)
        assert not result.passed and [fault.tensor for fault in result.wrong_weights] == [tensor]


def test_qwen3_next_is_verified_against_qwen3_5(tmp_path):
    twin = twin_of("qwen3_5_moe")
    out = export(twin.as_megatron(tmp_path / "source", without=["hf_model_id"]), tmp_path / "out", format="hf").out
    assert verify(out, twin.as_hf(tmp_path / "twin"), tokens=24).failures == []


def test_hybrids_of_other_patterns_differ_in_a_setting(tmp_path):
    model = twin_of("nemotron_h").as_hf(tmp_path / "model")
    result = verify(model, make_twin("nemotron_h", hybrid_override_pattern="*M-").as_hf(tmp_path / "other"), tokens=24)
    assert not result.passed and "mixer" in [difference.setting for difference in result.settings]


def test_kimi_k2_is_run_as_deepseek(tmp_path):
    original = twin_of("deepseek_v3").as_hf(tmp_path / "original", model_type="kimi_k2")
    assert verify(export(original, tmp_path / "out", format="hf").out, original, tokens=24).failures == []


@pytest.mark.parametrize("name", FIELDS)
def test_generate_continues_prompts_of_two_lengths_as_transformers_does(name, tmp_path):
    twin = whole_twin(name)
    source = twin.as_megatron(tmp_path / "source")
    model = load_model(twin_of(name).as_hf(tmp_path / "twin"))
    prompts = [Prompt(ids=[5, 9, 200, 17, 33, 90, 41]), Prompt(ids=[7, 300])]
    generation = generate(source, prompts, max_new_tokens=5, greedy=True, no_tokenizer=True)
    for prompt, completion in zip(prompts, generation.completions, strict=True):
        with torch.no_grad():
            best = model(torch.tensor([prompt.ids + completion.token_ids])).logits[0].argmax(-1)
        assert completion.token_ids == best[len(prompt.ids) - 1 : -1].tolist() != []


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("width", [20, 32])
def test_generate_runs_experts_of_any_width_without_warnings(width, tmp_path):
    source = make_twin("qwen3_next", moe_intermediate_size=width).as_hf(tmp_path / "twin")
    options = {"max_new_tokens": 3, "greedy": True, "no_tokenizer": True, "dtype": "bfloat16"}
    assert len(generate(source, Prompt(ids=[5, 9]), **options).completions[0].token_ids) == 3


@pytest.mark.parametrize(
    ("name", "changes", "installed", "needed"),
    [("nemotron_h", {}, "5.10.0", "5.23"), ("gpt_oss", {"swiglu_limit": 3.0}, "5.10.0", "5.23")],
)
def test_a_transformers_that_is_too_old_is_named(name, changes, installed, needed, tmp_path, monkeypatch):
    folder = twin_of(name).as_hf(tmp_path / "twin", **changes)
    monkeypatch.setattr("trtllm_export.runtime.hf.config.transformers.__version__", installed)
    for run in (lambda: verify(folder, folder), lambda: generate(folder, Prompt(ids=[1, 2]), no_tokenizer=True)):
        with pytest.raises(ExportError, match=f"Install transformers {needed} or later"):
            run()


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "nemotron_h with experts", "qwen3_next", "llama4"])
def test_shards_are_written_in_shares_and_resumed(name, tmp_path, monkeypatch):
    monkeypatch.setattr("trtllm_export.targets.hf.SHARD_BYTES", 150_000)
    source, options = whole_twin(name).as_megatron(tmp_path / "source"), {"format": "hf", "no_tokenizer": True}
    whole = convert(source, tmp_path / "whole", **options)
    shards = len(list(whole.out.glob("*.safetensors")))
    assert convert(source, tmp_path / "shares", ranks=[0], **options).missing_ranks == list(range(1, shards))
    assert convert(source, tmp_path / "shares", ranks=list(range(shards)), **options).kept == 1
    assert contents(tmp_path / "shares") == contents(whole.out)

    def interrupt(done, total):
        if list(tmp_path.glob(".resumed.*/new/*.safetensors")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "resumed", progress=interrupt, **options)
    assert convert(source, tmp_path / "resumed", **options).kept
    assert contents(tmp_path / "resumed") == contents(whole.out)
