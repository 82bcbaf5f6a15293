"""GPTQ's parts, and the store in which its work survives."""

import numpy as np
import pytest
import torch

from tests.conversion.helpers import contents
from tests.runtime.models import load_transformers
from trtllm_export import ExportError, convert, open_checkpoint, verify
from trtllm_export.calibration import gptq, inputs
from trtllm_export.calibration.compensated import CompensatedLayer
from trtllm_export.calibration.gptq import Compensation, add_moments_, cholesky_, search_scales
from trtllm_export.calibration.text import calibration_texts
from trtllm_export.quant.grids import E2M1, E4M3, INT4
from trtllm_export.quant.schemes import Int4, Nvfp4
from trtllm_export.runtime.rounding import nearest_
from trtllm_export.runtime.text.prompts import shipped_texts
from trtllm_export.storage.requests import StoreError

DENSE = "llama with biases"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("grid", [E4M3, E2M1, INT4])
def test_torch_and_numpy_round_alike(grid):
    values = torch.cat([torch.randn(10_000) * 10 ** torch.linspace(-4, 3, 10_000), torch.arange(-512, 512) / 32])
    np.testing.assert_array_equal(nearest_(values.clone(), grid), grid.decode(grid.encode(values.numpy())))


@pytest.mark.parametrize(
    "private_call",
    [
        lambda a, b: torch.ops.mkldnn.renamed(a, b),
        lambda a, b: torch.ops.aten.mm(a, b, None, "another signature"),
        lambda a, b: a @ b.as_strided(b.shape, (b.shape[1], 1)).T,  # as if it ignored strides
    ],
)
def test_products_are_right_whatever_becomes_of_torchs_private_call(monkeypatch, private_call):
    monkeypatch.setattr(gptq, "_onednn_product", private_call)
    monkeypatch.setattr(gptq, "_has_onednn_product", gptq._has_onednn_product.__wrapped__)  # without its cache
    a, b = torch.randn(2, 30, 30)
    torch.testing.assert_close(gptq.product(a, b.T), a @ b)


def test_the_factor_in_blocks_is_choleskys():
    channels = torch.randn(700, 2000)
    moments = channels @ channels.T
    torch.testing.assert_close(cholesky_(moments.clone()).tril(), torch.linalg.cholesky(moments), atol=1e-3, rtol=0)


@pytest.mark.parametrize("scheme", [Int4((1, 64)), Nvfp4()])
def test_searched_scales_and_compensation_each_lower_the_error_on_new_inputs(scheme):
    weight, mixing = torch.randn(64, 320), torch.randn(320, 320) * torch.logspace(0, -2, 320)[:, None]
    seen, unseen = torch.randn(2, 8000, 320) @ mixing
    plain = scheme.scales(weight.numpy())
    rounded = torch.from_numpy(scheme.decode(scheme.encode(weight.numpy(), plain), plain))
    scales = search_scales(weight, torch.ones(320), scheme, 1.0, torch.bfloat16)
    steps = scales.repeat_interleave(scheme.block[1], 1)
    searched = nearest_(weight / steps, scheme.grid) * steps
    compensated = Compensation(seen.T @ seen, len(seen)).round(weight, scales, scheme.grid) * steps
    errors = [(unseen @ (values - weight).T).norm() for values in (rounded, searched, compensated)]
    assert errors[1] < 0.95 * errors[0] and errors[2] < 0.7 * errors[1]


@pytest.mark.parametrize("mode", ["int4", "nvfp4"])
def test_gptq_loses_less_than_rounding(original, exported, mode):
    folders = (exported(DENSE, mode, format="hf", **options) for options in ({}, {"method": "round"}))
    compensated, rounded = (verify(folder, original(DENSE), tokens=256).logits.kl for folder in folders)
    assert compensated < 0.8 * rounded


@pytest.mark.parametrize("name", ["gpt2", "llama"])  # run by transformers, and by the reference runtime
def test_calibration_sees_what_transformers_layers_are_given(original, monkeypatch, name):
    rows, model, given = torch.randint(384, (3, 20)), load_transformers(original(name)), []
    last = model.transformer.h[2].mlp.c_proj if name == "gpt2" else model.model.layers[2].mlp.down_proj
    last.register_forward_pre_hook(lambda _, args: given.append(args[0].detach().flatten(0, 1)))
    model(rows)
    monkeypatch.setattr(inputs, "_BATCH_TOKENS", 40)
    seen = inputs.Pass(open_checkpoint(original(name)), rows.tolist(), "cpu", with_cache=True).run_to(2, 100.0)
    assert {site: it.tokens for (site, _), it in seen.sites.items()} == dict.fromkeys(
        ["qkv", "dense", "fc", "proj"], 60
    )
    torch.testing.assert_close(seen.sites["proj", None].peaks, given[0].abs().amax(0), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(seen.sites["proj", None].take_moments(), given[0].T @ given[0], atol=1e-2, rtol=1e-3)
    assert seen.cache_peak > 0


def test_moments_are_whole_though_one_triangle_is_computed():
    channels = torch.randn(1100, 9, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(add_moments_(torch.ones(1100, 1100), channels), channels @ channels.T + 1)


def test_verify_does_not_judge_on_the_calibration_text():
    def lines(texts):
        return {line.strip() for text in texts for line in text.splitlines() if len(line) > 10}

    assert len(calibration_texts(None)) > 10 and not lines(calibration_texts(None)) & lines(shipped_texts("evaluation"))


def test_experts_that_the_text_barely_reaches_are_counted_and_still_right(original, tmp_path):
    (text := tmp_path / "text.txt").write_text("Hello")
    source = original("qwen3_moe", num_experts=16)
    result = convert(source, tmp_path / "out", format="hf", quantize="nvfp4", calibration=text)
    assert any("barely reached 48 of 48 experts" in note for note in result.notes)
    assert verify(result.out, source, tokens=32).wrong_weights == []


@pytest.fixture
def quantised_layers(monkeypatch):
    """Those that GPTQ has begun. It is interrupted whenever it comes to the list's `stop`."""

    class Layers(list):
        stop, error = None, KeyboardInterrupt

    layers, quantise = Layers(), CompensatedLayer.quantise

    def watched(self, sites):
        if sites[0].layer == layers.stop:
            raise layers.error
        layers.append(sites[0].layer)
        return quantise(self, sites)

    monkeypatch.setattr(CompensatedLayer, "quantise", watched)
    return layers


@pytest.mark.parametrize(("change", "redone"), [(None, [2]), ("text", [0, 1, 2]), ("damage", [0, 1, 2])])
@pytest.mark.parametrize("name", ["llama", "qwen2_moe"])
def test_an_interrupted_run_resumes_at_the_last_finished_layer(
    original, exported, text, tmp_path, quantised_layers, name, change, redone
):
    expected, options = exported(name, "nvfp4", format="hf"), {"format": "hf", "quantize": "nvfp4"}
    quantised_layers.stop = 2
    (other := tmp_path / "other.txt").write_text("Another text.")
    with pytest.raises(KeyboardInterrupt):
        convert(original(name), tmp_path / "out", calibration=other if change == "text" else text, **options)
    assert not (tmp_path / "out").exists()
    if change == "damage":
        next(tmp_path.rglob("layer1.safetensors")).write_bytes(b"")
    quantised_layers.clear()
    quantised_layers.stop, reports = None, []
    convert(
        original(name),
        tmp_path / "out",
        calibration=text,
        calibration_progress=lambda *it: reports.append(it),
        **options,
    )
    assert quantised_layers == redone and contents(tmp_path / "out") == contents(expected)
    assert len(reports) == len(redone) + 1 and reports[-1][0] == reports[-1][1]
    assert {path.name for path in tmp_path.iterdir()} == {"out", "other.txt"}


@pytest.mark.parametrize(("error", "redone"), [(StoreError, [2]), (ExportError, [0, 1, 2])])
def test_finished_layers_outlast_a_failure_unless_the_source_is_at_fault(
    original, text, tmp_path, quantised_layers, error, redone
):
    options = {"format": "hf", "quantize": "nvfp4", "calibration": text}
    quantised_layers.stop, quantised_layers.error = 2, error("it failed")
    with pytest.raises(error):
        convert(original("llama"), tmp_path / "out", **options)
    quantised_layers.clear()
    quantised_layers.stop = None
    convert(original("llama"), tmp_path / "out", **options)
    assert quantised_layers == redone


@pytest.mark.parametrize("quick", [False, True])
def test_a_run_resumes_on_a_machine_that_computes_in_another_type(original, monkeypatch, tmp_path, quick):
    monkeypatch.setattr(inputs, "_is_quick_in_bfloat16", lambda device: True)
    source, rows = open_checkpoint(original("llama")), torch.randint(384, (2, 20)).tolist()
    first, second = (inputs.Pass(source, rows, "cpu", False, it) for it in (quick, not quick))
    first.run_to(0, None)
    first.save(tmp_path / "hidden")
    second.resume(tmp_path / "hidden", 1)
    assert second.hidden[0].dtype != first.hidden[0].dtype
    peaks = [it.run_to(1, None).sites["qkv", None].peaks.float() for it in (first, second)]
    torch.testing.assert_close(*peaks, rtol=0.03, atol=0)


def test_rank_jobs_share_one_calibration(original, exported, text, tmp_path, quantised_layers):
    expected, options = exported(DENSE, "int4", tp=2), {"quantize": "int4", "tp": 2}
    quantised_layers.clear()
    convert(original(DENSE), tmp_path / "out", ranks=[1], calibration=text, **options)
    with pytest.raises(ExportError, match="another text"):
        convert(original(DENSE), tmp_path / "out", ranks=[0], **options)
    convert(original(DENSE), tmp_path / "out", ranks=[0], calibration=text, **options)
    assert quantised_layers == [0, 1] and contents(tmp_path / "out") == contents(expected)


def test_an_fp8_cache_is_calibrated_where_attention_asks_the_cache_for_its_length(original, exported):
    out = exported("llama4", "fp8", format="hf", kv_cache="fp8")
    assert verify(out, original("llama4"), tokens=32, max_kl=9).passed
