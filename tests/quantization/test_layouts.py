"""The files of each mode, read here by the formats' own rules and with none of the package's decoding."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.conversion.helpers import assert_refused, config_of, rank
from trtllm_export import ExportError, convert, verify

DENSE, LAYER = "llama with biases", "model.layers.1."
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def described(tensors, module):
    return {
        name.removeprefix(module): (str(tensor.dtype).removeprefix("torch."), *tensor.shape)
        for name, tensor in tensors.items()
        if name.startswith(module) and not name.endswith("bias")
    }


def distance(found, expected):
    return ((found - expected.float()).norm() / expected.float().norm()).item()


def from_fp4(codes, scales, tensor_scale):
    values = FP4[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    return values * scales.float().repeat_interleave(16, -1) * tensor_scale


def test_nvfp4_in_a_folder(original, exported):
    out, module = exported(DENSE, "nvfp4", format="hf", method="round"), f"{LAYER}self_attn.k_proj."
    written, weight = tensors_of(out), tensors_of(original(DENSE))[f"{module}weight"]
    assert described(written, module) == {
        "weight": ("uint8", 128, 128),
        "weight_scale": ("float8_e4m3fn", 128, 16),
        "weight_scale_2": ("float32",),
        "input_scale": ("float32",),
    }
    assert distance(from_fp4(*(written[f"{module}weight{it}"] for it in ("", "_scale", "_scale_2"))), weight) < 0.1
    for scale in ("weight_scale_2", "input_scale"):
        assert written[f"{module}{scale}"] == written[f"{LAYER}self_attn.q_proj.{scale}"]
    assert config_of(out, "hf_quant_config.json")["quantization"] == {
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": None,
        "group_size": 16,
        "exclude_modules": ["lm_head"],
    }


def test_int4_has_a_factor_on_the_inputs_of_only_the_linears_that_stand_alone(original, exported):
    written, module = tensors_of(exported(DENSE, "int4", format="hf")), f"{LAYER}mlp.down_proj."
    assert described(written, module) == {
        "weight": ("uint8", 128, 256),
        "weight_scale": ("float32", 256, 2),
        "pre_quant_scale": ("bfloat16", 256),
    }
    assert {name.split(".")[-2] for name in written if "pre_quant" in name} == {"o_proj", "down_proj"}
    codes = written[f"{module}weight"].view(torch.int8)
    values = torch.stack([codes << 4 >> 4, codes >> 4], 1).flatten(0, 1)
    values = values * written[f"{module}weight_scale"].repeat_interleave(128, 1) * written[f"{module}pre_quant_scale"]
    assert distance(values, tensors_of(original(DENSE))[f"{module}weight"]) < 0.2


def test_int4_takes_groups_of_64_where_a_rank_has_no_whole_128(exported):
    whole, split = (exported(DENSE, "int4", tp=tp, method="round") for tp in (2, 4))
    assert [config_of(out)["quantization"]["group_size"] for out in (whole, split)] == [128, 64]
    assert described(rank(split, 3), "transformer.layers.1.attention.qkv.") == {
        "weight": ("int8", 96, 256),  # one head each of Q, K and V
        "weights_scaling_factor": ("float32", 192, 4),
        "prequant_scaling_factor": ("bfloat16", 256),
    }


def test_block_fp8_is_in_deepseeks_dialect(original, exported):
    out, module = exported(DENSE, "fp8-block", format="hf"), f"{LAYER}self_attn.v_proj."
    written, weight = tensors_of(out), tensors_of(original(DENSE))[f"{module}weight"].float()
    scales = weight.view(1, 128, 2, 128).abs().amax((1, 3)) / 448
    assert torch.equal(written[f"{module}weight_scale_inv"], scales)
    expected = (weight / scales.repeat_interleave(128, 1)).to(torch.float8_e4m3fn)
    assert torch.equal(written[f"{module}weight"].view(torch.uint8), expected.view(torch.uint8))
    inline = config_of(out)["quantization_config"]
    assert (inline["quant_method"], inline["weight_block_size"]) == ("fp8", [128, 128])
    apart = config_of(out, "hf_quant_config.json")["quantization"]
    assert (apart["quant_algo"], apart["group_size"]) == ("FP8_BLOCK_SCALES", 128)
    assert apart["exclude_modules"] == inline["modules_to_not_convert"] == ["lm_head"]


def test_stacked_experts_stay_stacked_and_transposed(original, exported):
    name, written = f"{LAYER}mlp.experts.gate_up_proj", tensors_of(exported("gpt_oss", "nvfp4", format="hf"))
    assert described(written, name) == {
        "": ("uint8", 4, 32, 256),
        "_weight_scale": ("float8_e4m3fn", 4, 4, 256),
        "_weight_scale_2": ("float32",),
        "_input_scale": ("float32",),
    }
    values = from_fp4(written[name].mT, written[f"{name}_weight_scale"].mT, written[f"{name}_weight_scale_2"])
    assert distance(values.mT, tensors_of(original("gpt_oss"))[name]) < 0.2
    assert written[f"{LAYER}self_attn.q_proj.weight"].dtype == torch.bfloat16


def test_keep_spares_all_that_is_fused_with_what_it_names(original, exported):
    out = exported(DENSE, "nvfp4", format="hf", keep=("layers.1.*.k_proj", "down_proj"))
    kept = ["model.layers.0.mlp.down_proj", *(f"{LAYER}self_attn.{x}_proj" for x in "qkv"), f"{LAYER}mlp.down_proj"]
    assert config_of(out, "hf_quant_config.json")["quantization"]["exclude_modules"] == ["lm_head", *kept]
    written, plain = tensors_of(out), tensors_of(original(DENSE))
    for module in [*kept, f"{LAYER}input_layernorm"]:
        assert torch.equal(written[f"{module}.weight"], plain[f"{module}.weight"])
    assert written[f"{LAYER}self_attn.o_proj.weight"].dtype == torch.uint8


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        (DENSE, "--quantize fp8-block", ["--format hf", "--quantize nvfp4"]),
        (DENSE, "--quantize fp8-block --format hf --dtype float16", ["--dtype bfloat16"]),
        (DENSE, "--quantize fp8-block --format hf --method gptq", ["--method"]),
        (DENSE, "--quantize nvfp4 --keep nothing", ["--keep nothing"]),
        (DENSE, "--quantize nvfp4 --keep layers", ["leaves nothing"]),
        (DENSE, "--quantize fp8 --pp 2 --keep layers.0", ["layers 0 and 1 differently", "--pp"]),
        (DENSE, "--quantize fp8 --pp 2 --keep layers.1.mlp", ["layers 0 and 1 differently"]),
        (DENSE, "--quantize int4 --tp 2 --keep down_proj", ["mlp.down, whose bias", "--tp"]),
        (DENSE, "--method gptq", ["--quantize"]),
        ("llama", "--quantize fp8-block --format hf", ["64 inputs", "multiple of 128", "--quantize fp8,"]),
        ("llama", "--quantize int4 --tp 2", ["multiple of 128", "smaller --tp"]),
        ("llama", "--quantize nvfp4 --tp 4", ["multiple of 128"]),
        ("qwen3_moe", "--quantize int4 --format hf", ["--keep experts", "--quantize nvfp4"]),
        ("qwen3_moe", "--quantize nvfp4", ["--format hf"]),
        ("gpt2", "--quantize fp8-block --format hf", ["--format trtllm with --quantize fp8."]),
        ("phi3", "--quantize int4 --format hf", ["qkv_proj", "--quantize fp8 or --quantize nvfp4 would work"]),
        ("phi3", "--quantize fp8-block --format hf --keep qkv_proj", ["gate_up_proj"]),
        ("nemotron_h", "--quantize int4 --format hf", ["in_proj", "--keep"]),
        ("gpt_oss", "--quantize fp8 --format hf", ["--quantize nvfp4 would work"]),
    ],
)
def test_what_tensorrt_llm_could_not_run_is_refused_before_any_work(original, tmp_path, name, options, words):
    assert_refused(original(name), tmp_path / "out", *words, options=[*options.split(), "--dry-run"])


@pytest.mark.parametrize(
    ("name", "options", "absent"),
    [
        ("gpt_oss", {"format": "hf", "quantize": "int8"}, "trtllm"),
        ("gpt_oss", {"format": "hf", "kv_cache": "fp8"}, "trtllm"),
        ("gpt_oss", {"format": "nemo", "quantize": "nvfp4"}, "trtllm"),
        ("gemma2", {"quantize": "fp8-block"}, "hf"),  # which the PyTorch backend has no class for
        ("gemma2", {"format": "nemo", "quantize": "fp8"}, "hf"),
    ],
)
def test_advice_names_no_format_that_would_be_refused_too(original, tmp_path, name, options, absent):
    with pytest.raises(ExportError, match="cannot be exported with") as refusal:
        convert(original(name), tmp_path / "out", dry_run=True, **options)
    assert absent not in " ".join(refusal.value.details)


@pytest.mark.parametrize("mode", ["fp8-block", "int4"])
def test_rounding_without_a_text_imports_no_torch(original, tmp_path, mode):
    options = f"format='hf', quantize={mode!r}, method='round'"
    call = f"trtllm_export.convert({str(original(DENSE))!r}, {str(tmp_path / 'out')!r}, {options})"
    subprocess.run(
        [sys.executable, "-c", f"import sys, trtllm_export; {call}; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize(("mode", "options"), [("fp8-block", {"format": "hf"}), ("int4", {"tp": 2, "method": "round"})])
def test_the_bytes_do_not_depend_on_how_the_work_is_cut(original, exported, tmp_path, monkeypatch, mode, options):
    expected = config_of(exported(DENSE, mode, **options), "export.json")["files"]
    monkeypatch.setattr("trtllm_export.stream.dividing.JOB_BYTES", 256 * 37)
    monkeypatch.setattr("trtllm_export.stream.bands.BAND_BYTES", 5000)
    out = convert(original(DENSE), tmp_path / "out", quantize=mode, **options).out
    assert config_of(out, "export.json")["files"] == expected


def test_routers_and_what_latent_attention_takes_apart_are_left_alone(exported):
    out = exported("deepseek_v3", "nvfp4", format="hf")
    excluded = config_of(out, "hf_quant_config.json")["quantization"]["exclude_modules"]
    assert {f"{LAYER}self_attn.kv_b_proj", f"{LAYER}mlp.gate"} < set(excluded)
    written = tensors_of(out)
    assert all(written[f"{module}.weight"].element_size() > 1 for module in excluded)


@pytest.mark.parametrize(("value_size", "dtype"), [(128, torch.float8_e4m3fn), (64, torch.bfloat16)])
def test_latent_attentions_pieces_are_quantised_only_as_whole_blocks(original, tmp_path, value_size, dtype):
    sizes = dict.fromkeys(["hidden_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"], 128)
    source = original("deepseek_v3", qk_nope_head_dim=128, v_head_dim=value_size, **sizes)
    out = convert(source, tmp_path / "out", format="hf", quantize="fp8-block").out
    assert tensors_of(out)[f"{LAYER}self_attn.kv_b_proj.weight"].dtype == dtype


@pytest.mark.parametrize(
    ("name", "mode", "dtype"),
    [
        ("deepseek_v3", "nvfp4", torch.uint8),
        ("deepseek_v3", "fp8", torch.bfloat16),  # the loader would leave its scales at 1
        ("deepseek_v3 with no query rank", "nvfp4", torch.bfloat16),  # it would look for q_a_proj
    ],
)
def test_latent_attentions_first_linear_is_quantised_only_as_its_loader_reads_it(exported, name, mode, dtype):
    out, module = exported(name, mode, format="hf"), f"{LAYER}self_attn.kv_a_proj_with_mqa"
    excluded = config_of(out, "hf_quant_config.json")["quantization"]["exclude_modules"]
    assert tensors_of(out)[f"{module}.weight"].dtype == dtype and (module in excluded) == (dtype == torch.bfloat16)


def test_what_is_kept_is_also_listed_by_the_backends_own_name(exported):
    out = exported("starcoder2", "fp8", format="hf", keep=("layers.1.mlp",))
    excluded = config_of(out, "hf_quant_config.json")["quantization"]["exclude_modules"]
    assert {f"{LAYER}mlp.{name}" for name in ("c_fc", "c_proj", "up_proj", "down_proj")} == set(excluded) - {"lm_head"}


def test_a_layer_that_is_wholly_16_bit_is_excluded_by_its_own_name(exported):
    out = exported("deepseek_v3", "nvfp4", format="hf", keep=("layers.2",))
    excluded = config_of(out, "hf_quant_config.json")["quantization"]["exclude_modules"]
    assert [name for name in excluded if name[-1].isdigit()] == ["model.layers.2"]
    assert "model.layers.2" not in config_of(out)["quantization_config"]["ignore"]


def test_int8_spares_tensors_as_well_as_modules(original, tmp_path):
    """The build looks up its modules among the patterns, and the loader the tensors that it would pack."""
    for name, keep, module, tensors in [
        ("llama", "down_proj", "mlp.proj", ["mlp.proj.weight"]),
        ("mixtral", "experts", "mlp", ["mlp.fc.weight", "mlp.proj.weight"]),
    ]:
        out = convert(original(name), tmp_path / name, quantize="int8", keep=[keep]).out
        excluded = config_of(out)["quantization"]["exclude_modules"]
        assert {f"transformer.layers.1.{it}" for it in (module, *tensors)} <= set(excluded)
        assert verify(out, original(name), tokens=32).failures == []


def test_every_pipeline_stage_numbers_its_layers_from_zero(original, tmp_path):
    out = convert(original("llama"), tmp_path / "out", quantize="fp8", pp=2, keep=["layers.[02].mlp"]).out
    excluded = config_of(out)["quantization"]["exclude_modules"]
    for stage in (0, 1):
        for name, tensor in rank(out, stage).items():
            if name.startswith("transformer.layers.") and tensor.ndim == 2:
                assert (tensor.dtype == torch.bfloat16) == (name.removesuffix(".weight") in excluded)
