"""`verify` tells a wrong quantised export from a lossy one, and holds the loss to a limit."""

import json
import math
from functools import partial

import pytest
import torch

from tests.conversion.helpers import invoke
from tests.runtime.models import CPU, edit_tensor, edit_tensors, layered_logits
from trtllm_export import verify
from trtllm_export.runtime.opening import open_model

DENSE, LAYER, RANK_LAYER = "llama with biases", "model.layers.1.", "transformer.layers.1."
HF = {"format": "hf"}
IDS = torch.arange(3, 11)[None]
verify_only_faults = partial(verify, max_kl=math.inf, tokens=64)  # random models lose far more than trained ones


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        (DENSE, "nvfp4", HF),
        (DENSE, "nvfp4", {"tp": 4, "pp": 2, "keep": "down_proj"}),
        (DENSE, "int4", HF),
        (DENSE, "int4", {"tp": 2}),
        (DENSE, "fp8", {"method": "gptq"}),
        (DENSE, "fp8-block", HF),
        ("qwen3", "int4", {"tp": 2}),  # whose rows go head by head
        ("phi3", "nvfp4", HF),
        ("phi3", "int4", {"tp": 2}),
        ("gpt2", "int4", {}),
        ("gemma2", "nvfp4", {}),
        ("granite", "fp8", HF),
        ("mixtral", "fp8", {"method": "gptq", "tp": 2, "ep": 2}),
        ("qwen3_moe", "nvfp4", HF),
        ("qwen3_moe", "int4", HF | {"keep": "experts"}),
        ("qwen3_next", "nvfp4", HF),
        ("deepseek_v3", "nvfp4", HF),
        ("deepseek_v3", "fp8", HF),
        ("nemotron_h with experts", "nvfp4", HF),
        ("gpt_oss", "nvfp4", HF),
        ("llama4", "nvfp4", HF),
        ("llama4", "fp8", HF),
    ],
)
@torch.inference_mode()
def test_a_sound_export_passes_and_generates_as_it_verifies(original, exported, name, mode, options):
    folder = exported(name, mode, **options)
    result = verify_only_faults(folder, original(name))
    assert result.failures == [] and result.logits.kl > 1e-5
    found, _ = open_model(folder, {}).backend.runner(CPU, "float32").start(IDS[:, :1].tolist())
    rounded, exact = (layered_logits(path, IDS[:, :1])[0] for path in (folder, original(name)))
    assert (found - rounded).norm() < (exact - rounded).norm() / 4


def swapped_nibbles(codes):
    return (codes.view(torch.uint8) << 4 | codes.view(torch.uint8) >> 4).view(codes.dtype)


def first_row_lost(codes):
    codes.view(torch.uint8)[0] = 0
    return codes


@pytest.mark.parametrize(
    ("mode", "options", "tensor", "change", "words"),
    [
        ("nvfp4", HF, f"{LAYER}mlp.up_proj.weight", swapped_nibbles, "up_proj.weight"),
        ("nvfp4", HF, f"{LAYER}mlp.down_proj.weight_scale_2", torch.reciprocal, "down_proj.weight has a scale"),
        ("nvfp4", HF, f"{LAYER}mlp.down_proj.weight_scale_2", lambda it: it * 1.15, "down_proj.weight has a scale"),
        ("nvfp4", HF, f"{LAYER}self_attn.o_proj.input_scale", torch.reciprocal, "dense activation scale"),
        ("nvfp4", HF, f"{LAYER}self_attn.k_proj.weight_scale_2", lambda it: it * 1.001, "does not share"),
        ("nvfp4", HF, f"{LAYER}mlp.up_proj.input_scale", lambda it: it * 1.001, "does not share"),
        ("nvfp4", HF, f"{LAYER}mlp.down_proj.weight_scale", lambda it: it[:, :8], "calls for"),
        ("nvfp4", HF, f"{LAYER}input_layernorm.weight", torch.ones_like, "input_layernorm.weight"),
        ("nvfp4", HF, f"{LAYER}self_attn.v_proj.bias", lambda it: it * 1.5, "v_proj.bias"),
        ("int4", HF, f"{LAYER}self_attn.o_proj.weight", swapped_nibbles, "o_proj.weight"),
        ("int4", HF, f"{LAYER}self_attn.o_proj.weight", first_row_lost, "o_proj.weight"),
        ("int4", HF, f"{LAYER}mlp.down_proj.pre_quant_scale", torch.ones_like, "down_proj.weight"),
        ("int4", HF, f"{LAYER}mlp.down_proj.pre_quant_scale", torch.reciprocal, "down_proj.weight"),
        ("int4", {"tp": 2}, f"{RANK_LAYER}mlp.fc.weights_scaling_factor", torch.reciprocal, "on rank 0"),
        ("fp8-block", HF, f"{LAYER}mlp.up_proj.weight_scale_inv", lambda it: it * 1.03, "up_proj.weight"),
        ("fp8", {"method": "gptq"}, f"{RANK_LAYER}mlp.proj.weight", first_row_lost, "mlp.proj.weight"),
    ],
)
def test_a_wrong_export_fails_whatever_loss_is_allowed(original, foreign, mode, options, tensor, change, words):
    folder = foreign(DENSE, mode, **options)
    edit_tensor(folder, tensor, change)
    failure = verify_only_faults(folder, original(DENSE)).failures[0]
    assert words in failure and ("layers.1." in failure or "layer 1" in failure)


@pytest.mark.parametrize(
    ("mode", "options", "tensor"),
    [
        ("int4", HF, f"{LAYER}mlp.down_proj.pre_quant_scale"),
        ("int4", {"tp": 2}, f"{RANK_LAYER}mlp.gate.prequant_scaling_factor"),
        ("nvfp4", HF, f"{LAYER}self_attn.o_proj.input_scale"),
    ],
)
def test_a_missing_factor_fails(original, foreign, mode, options, tensor):
    folder = foreign(DENSE, mode, **options)
    edit_tensors(folder, lambda tensors: tensors.pop(tensor))
    assert f"lacks {tensor}" in verify_only_faults(folder, original(DENSE)).failures[0]


def test_the_loss_is_held_to_a_limit_and_stated_last(original, exported):
    command = ["verify", exported(DENSE, "nvfp4", **HF), "--against", original(DENSE), "--tokens", 64]
    strict, lenient = invoke(*command, "--max-kl", 0.001), invoke(*command, "--max-kl", 9)
    assert (strict.exit_code, lenient.exit_code) == (1, 0) and "exceeds --max-kl 0.001" in strict.stdout
    assert all("its loss is KL" in result.stdout.splitlines()[-1] for result in (strict, lenient))


def test_all_of_a_text_is_run_up_to_a_stated_limit(original, exported, tmp_path, monkeypatch):
    (text := tmp_path / "text.txt").write_text("~" * 700)
    whole = verify(exported("llama", "fp8"), original("llama"), text=text)
    assert whole.logits.positions >= 700 and not any("first" in note for note in whole.notes)
    monkeypatch.setattr("trtllm_export.verification.verifier.TEXT_TOKENS", 320)
    cut = verify(exported("llama", "fp8"), original("llama"), text=text)
    assert cut.logits.positions == 320 and any("first 320 tokens" in note for note in cut.notes)


def test_export_has_the_same_gate_and_saves_its_report(original, text, tmp_path):
    command = ["export", original(DENSE), "-o", tmp_path, "--format", "hf", "--quantize", "fp8-block", "--text", text]
    strict = invoke(*command, "--max-kl", 1e-6)
    assert strict.exit_code == 1 and "its loss is KL" in strict.stderr.splitlines()[-1]
    assert not json.loads((tmp_path / "verification.json").read_text())["passed"]
    first, again = invoke(*command), invoke(*command)
    report = json.loads((tmp_path / "verification.json").read_text())
    assert report["passed"] and 100 < report["logits"]["positions"] < 1000
    assert "already verified" in again.stderr and first.stdout == again.stdout
    assert first.stdout.endswith(f"{report['loss']}\n")
