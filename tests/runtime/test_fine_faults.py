"""Faults of a quantised export that are far smaller than its loss, and that only its quantiser's own rules show."""

import json
import math
import shutil
from functools import cache, partial

import pytest
import torch

from tests.runtime.models import edit_json, edit_tensor, edit_tensors
from tests.zoo import TOKENIZER, random_model
from trtllm_export import convert, verify

HF, LAYER, RANK_LAYER = {"format": "hf"}, "model.layers.1.", "transformer.layers.1."
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_SIZES = {"llama": _WIDE, "gemma3": _WIDE | {"head_dim": 64}, "qwen3_moe": {"moe_intermediate_size": 64}}
verify_only_faults = partial(verify, max_kl=math.inf, tokens=8)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def make(name, dtype):
        folder, model = tmp_path_factory.mktemp("source"), random_model(name, **_SIZES[name])
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                if key.endswith("layernorm.weight"):  # uneven, so that smoothing has something to do
                    parameter.mul_(torch.randn_like(parameter).exp() / 3)[7] = -1 if name == "gemma3" else 0
                elif key.endswith((".mlp.up_proj.weight", "v_proj.weight")):  # as pruning leaves them
                    parameter[5] = 0
        model.to(getattr(torch, dtype)).save_pretrained(folder)
        return shutil.copytree(TOKENIZER, folder, dirs_exist_ok=True)

    return lambda name="llama", dtype="bfloat16": make(name, dtype)


@pytest.fixture
def export(source, tmp_path):
    """Without checksums. With `recorded`, export.json still says how it was made."""

    def make(recorded, name="llama", stored="bfloat16", **options):
        manifest = convert(source(name, stored), tmp_path / "out", **options).out / "export.json"
        edit_json(manifest, files={}) if recorded else manifest.unlink()
        return manifest.parent

    return make


def wrong(folder, original, **options):
    result = verify_only_faults(folder, original, **options)
    assert result.passed == (not result.wrong_weights), result.failures
    return {(fault.tensor, fault.rank): fault.problem for fault in result.wrong_weights}


def swap_two(ratio, scales):
    """Of the rows' last blocks, the two whose ratio is nearest to that. The first blocks meet the norms' zero."""
    last = scales[:, -1].float()
    pair = list(divmod(int((last[:, None] / last - ratio).abs().argmin()), len(last)))
    for row, value in zip(pair, last[pair[::-1]], strict=True):
        scales[row, -1] = value
    return scales


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    ("options", "module", "scales", "ratio"),
    [
        ({"quantize": "int4", "method": "round"} | HF, f"{LAYER}mlp.up_proj", "weight_scale", 1.01),
        ({"quantize": "int4"} | HF, f"{LAYER}mlp.down_proj", "weight_scale", 1.025),
        ({"quantize": "int4"} | HF, f"{LAYER}self_attn.v_proj", "weight_scale", 1.025),
        ({"quantize": "int4", "tp": 2}, f"{RANK_LAYER}attention.qkv", "weights_scaling_factor", 1.025),
        ({"quantize": "nvfp4", "method": "round"} | HF, f"{LAYER}mlp.up_proj", "weight_scale", 1.125),
    ],
)
def test_two_near_equal_scales_that_are_swapped(source, export, recorded, options, module, scales, ratio):
    folder, rank = export(recorded, **options), 1 if "tp" in options else None
    assert wrong(folder, source()) == {}
    edit_tensor(folder, f"{module}.{scales}", partial(swap_two, ratio), "rank1.*" if rank else "*.safetensors")
    assert list(wrong(folder, source())) == [(f"{module}.weight", rank)]


@pytest.mark.parametrize(("mode", "column"), [("int4", 9), ("nvfp4", 18), ("fp8-block", 9)])
def test_one_code_that_is_not_the_nearest(source, export, mode, column):
    folder, name = export(False, quantize=mode, method="round", **HF), f"{LAYER}self_attn.o_proj.weight"
    edit_tensors(folder, lambda tensors: tensors[name].view(torch.uint8)[0, 9].bitwise_xor_(2))
    assert f"at [0, {column}]" in wrong(folder, source())[name, None]


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int4", "name": "gemma3"} | HF,  # whose norms hold their factors only roughly
        {"quantize": "int4", "name": "gemma3", "method": "round"},
        {"quantize": "int4", "stored": "float32", "dtype": "float16"},
        {"quantize": "int4", "stored": "float32", "dtype": "bfloat16", "method": "round"} | HF,
        {"quantize": "nvfp4", "name": "gemma3"} | HF,
        {"quantize": "nvfp4", "name": "gemma3", "method": "round", "dtype": "float16", "tp": 2},
    ],
)
def test_the_rounding_of_dtypes_breaks_no_rule(source, export, recorded, options):
    folder, name = export(recorded, **options), options.get("name", "llama")
    assert wrong(folder, source(name, options.get("stored", "bfloat16"))) == {}
    assert wrong(folder, folder) == {}


@pytest.mark.parametrize("method", ["round", "gptq"])
def test_an_original_that_is_a_rounding_of_the_source_breaks_no_rule(source, export, tmp_path, method):
    folder = export(True, stored="float32", dtype="bfloat16", quantize="int4", method=method, **HF)
    rounded = convert(source("llama", "float32"), tmp_path / "rounded", dtype="bfloat16", **HF).out
    assert wrong(folder, rounded) == {}


@pytest.mark.parametrize("mode", ["int4", "fp8"])
def test_gptq_that_moves_hardly_a_value_passes(source, export, tmp_path, mode):
    (text := tmp_path / "text.txt").write_text("The ferry leaves at seven, and we wait.")
    assert wrong(export(True, quantize=mode, method="gptq", calibration=text), source()) == {}


@pytest.mark.parametrize("factor", [1.3, 1 / 1.3])
@pytest.mark.parametrize(
    ("options", "module", "scale"),
    [
        (HF, f"{LAYER}self_attn.o_proj", "input_scale"),
        ({"method": "round"} | HF, f"{LAYER}mlp.down_proj", "input_scale"),
        ({"tp": 2}, f"{RANK_LAYER}attention.qkv", "activation_scaling_factor"),
        ({"name": "qwen3_moe"} | HF, f"{LAYER}mlp.experts.2.down_proj", "input_scale"),
    ],
)
def test_an_input_scale_that_the_built_in_text_does_not_give(source, export, options, module, scale, factor):
    folder, original = export(True, quantize="nvfp4", **options), source(options.get("name", "llama"))
    edit_tensor(folder, f"{module}.{scale}", lambda it: it * factor)
    problems = wrong(folder, original)
    assert {name for name, _ in problems} == {f"{module}.weight"}
    assert all("has an input scale of" in problem for problem in problems.values())


def test_ones_own_calibration_text_is_run_only_if_it_is_given_again(source, export, tmp_path):
    (text := tmp_path / "text.jsonl").write_text(json.dumps({"text": "What does the river carry? " * 20}))
    folder = export(True, quantize="nvfp4", calibration=text, **HF)
    assert wrong(folder, source(), text=text) == {}
    edit_tensor(folder, f"{LAYER}mlp.down_proj.input_scale", lambda it: it * 1.3)
    assert list(wrong(folder, source(), text=text)) == [(f"{LAYER}mlp.down_proj.weight", None)]
    text.unlink()
    assert wrong(folder, source()) == {}
