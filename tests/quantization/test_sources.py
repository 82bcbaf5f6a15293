"""Quantised folders as sources: ModelOpt's formats, DeepSeek's block FP8 and GPT-OSS's MXFP4."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.conversion.helpers import assert_refused, config_of, load_model
from tests.runtime.models import edit_json, edit_tensor, edit_tensors
from trtllm_export import convert, generate, inspect, verify

DENSE = "llama with biases"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_deepseek_does(tensors, expected):
    """The last block of a row or column may be short."""
    for name in [name for name in tensors if "_proj" in name and tensors[name].ndim == 2]:
        rows, columns = tensors[name].shape
        scales = torch.rand(-(-rows // 128), -(-columns // 128)) / 100 + 0.005
        steps = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
        tensors[name], tensors[f"{name}_scale_inv"] = (tensors[name] / steps).to(torch.float8_e4m3fn), scales
        expected[name] = tensors[name].float() * steps


def as_gpt_oss_does(tensors, expected):
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        blocks = tensors.pop(name).mT.float().unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
        codes = ((blocks / 2**exponents)[..., None] - FP4).abs().argmin(-1)
        tensors[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
        tensors[f"{name}_scales"] = (exponents[..., 0] + 127).to(torch.uint8)
        expected[name] = (FP4[codes] * 2**exponents).flatten(-2).mT


@pytest.mark.parametrize(
    ("name", "changes", "quantise", "config", "algorithm"),
    [
        (
            "deepseek_v3",
            {"hidden_size": 192},
            as_deepseek_does,
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            "FP8_BLOCK_SCALES",
        ),
        ("gpt_oss", {}, as_gpt_oss_does, {"quant_method": "mxfp4"}, "MXFP4"),
    ],
)
def test_published_formats_are_inspected_run_verified_and_converted_back(
    original, tmp_path, name, changes, quantise, config, algorithm
):
    torch.manual_seed(0)
    source, expected = shutil.copytree(original(name, **changes), tmp_path / "source"), {}
    edit_tensors(source, lambda tensors: quantise(tensors, expected))
    edit_json(source / "config.json", quantization_config=config)
    report = inspect(source)
    assert (report.quantization, report.dtype, report.problems) == (algorithm, "bfloat16", [])
    assert verify(source, original(name, **changes), tokens=32, max_kl=9).failures == []
    assert generate(source, "Hello", max_new_tokens=2).completions[0].token_ids

    out = convert(source, tmp_path / "out", format="hf").out
    written = load_file(out / "model.safetensors")
    assert expected and all(torch.equal(written[key], values.bfloat16()) for key, values in expected.items())
    assert "quantization_config" not in config_of(out) and load_model(out)
    assert verify(out, source, tokens=32).failures == []


@pytest.mark.parametrize("mode", ["fp8", "nvfp4", "int4"])
def test_modelopts_formats_go_back_to_16_bits_in_any_target(exported, tmp_path, mode):
    source = exported(DENSE, mode, format="hf")
    assert verify(convert(source, tmp_path / "out", tp=2).out, source, tokens=32).failures == []


def test_damaged_and_unknown_quantisations_are_refused_by_name(foreign, tmp_path):
    source, module = foreign(DENSE, "nvfp4", format="hf"), "model.layers.0.mlp.down_proj."
    edit_tensor(source, f"{module}weight_scale_2", torch.zeros_like)
    assert_refused(source, tmp_path / "out", f"{module}weight_scale_2", "positive")
    edit_tensors(source, lambda tensors: tensors.pop(f"{module}weight_scale"))
    assert_refused(source, tmp_path / "out", f"lacks {module}weight_scale")
    edit_json(source / "hf_quant_config.json", quantization={"quant_algo": "W8A8_SQ_PER_CHANNEL"})
    assert_refused(source, tmp_path / "out", "W8A8_SQ_PER_CHANNEL", "NVFP4")
