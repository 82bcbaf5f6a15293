"""The engine's rounding, and verify's verdict on scales."""

import tarfile

import pytest
import torch

from tests.runtime.models import CPU, edit_json, edit_tensor, layered_logits
from tests.support import LLAMA_NEMO2
from trtllm_export import ExportError, convert, generate, verify
from trtllm_export.quant.schemes import Fp8
from trtllm_export.runtime.opening import open_model
from trtllm_export.runtime.rounding import Rounding, round_to_integers

LAYER = "transformer.layers.1."
FP8 = {"quantize": "fp8", "kv_cache": "fp8"}
IDS = torch.arange(3, 35)[None]


def test_fp8_rounding_saturates_and_scales_on_the_way_back():
    values = torch.tensor([0.0, 0.53125, 0.54, -1000.0, 2.0**-12])
    assert Rounding(Fp8(), 0.5)(values).tolist() == [0.0, 0.5, 0.5625, -224.0, 0.0]


def test_integer_rounding_is_symmetric_per_channel():
    weight = torch.tensor([[8.0, -8.0, 2.5, -0.5, 0.4], [0.0] * 5, [1.0, 0.3, -0.3, 0.0, -1.0]])
    expected = [[7, -8, 3, -1, 0], [0] * 5, [0.875, 0.25, -0.25, 0, -1]]
    assert round_to_integers(weight, 4, torch.bfloat16).tolist() == expected


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", FP8 | {"tp": 4, "pp": 2}),
        ("llama", FP8 | {"format": "hf"}),
        ("llama", {"kv_cache": "fp8"}),
        ("gpt2", FP8),
        ("mixtral", FP8 | {"tp": 2, "ep": 2}),
        ("mixtral", FP8 | {"format": "hf"}),
        ("wide", {"quantize": "int8", "tp": 2}),
    ],
)
@torch.inference_mode()
def test_sound_quantisation_passes_with_its_loss_reported(original, exported, name, options):
    folder = exported(name, **options)
    result = verify(folder, original(name))
    assert result.failures == [] and result.quantization
    assert result.logits.kl > 1e-5 and result.logits.model_perplexity != result.logits.original_perplexity
    losses = [layer.quantization_loss for layer in result.lossiest_layers]
    assert losses == sorted(losses, reverse=True) and 1e-3 < losses[-1] <= losses[0] < 0.6
    # Generation rounds just as verification does.
    logits, advance = open_model(folder, {}).backend.runner(CPU, "float32").start([IDS[0, :1].tolist()])
    found = torch.cat([logits, *(advance(token[None]) for token in IDS[0, 1:8])])
    rounded, exact = (layered_logits(path, IDS[:, :8])[0] for path in (folder, original(name)))
    assert (found - rounded).norm() < (exact - rounded).norm() / 4
    assert generate(folder, "Hello", max_new_tokens=3).completions[0].token_ids


def test_both_formats_round_alike(original, exported):
    trtllm, hf, exact = (
        layered_logits(path, IDS)
        for path in (
            exported("llama", quantize="fp8"),
            exported("llama", quantize="fp8", format="hf"),
            original("llama"),
        )
    )
    assert (trtllm - hf).norm() < (trtllm - exact).norm() / 2


def test_stored_scales_pass(tmp_path):
    convert(LLAMA_NEMO2, tmp_path / "out", quantize="fp8")
    assert verify(tmp_path / "out", LLAMA_NEMO2).failures == []


@pytest.mark.parametrize(
    ("format", "tensor", "change", "part"),
    [
        ("trtllm", f"{LAYER}mlp.proj.weights_scaling_factor", torch.reciprocal, "proj weight scale"),
        ("trtllm", f"{LAYER}attention.qkv.weights_scaling_factor", lambda scale: scale * 1.05, "qkv weight scale"),
        ("trtllm", f"{LAYER}attention.qkv.activation_scaling_factor", torch.reciprocal, "qkv activation scale"),
        ("trtllm", f"{LAYER}attention.dense.activation_scaling_factor", lambda scale: scale / 8, "dense activation"),
        ("trtllm", f"{LAYER}mlp.proj.activation_scaling_factor", lambda scale: scale * 1000, "proj activation scale"),
        ("trtllm", f"{LAYER}attention.kv_cache_scaling_factor", lambda scale: scale * 0 + 100, "KV cache scale"),
        ("hf", "model.layers.1.mlp.up_proj.weight_scale", lambda scale: scale * 2, "fc weight scale"),
        ("hf", "model.layers.1.mlp.down_proj.input_scale", torch.reciprocal, "proj activation scale"),
        ("hf", "model.layers.1.self_attn.k_proj.k_scale", lambda scale: scale * 0 + 100, "KV cache scale"),
    ],
)
def test_a_wrong_scale_fails(original, foreign, format, tensor, change, part):
    folder = foreign("llama", **FP8, format=format)
    edit_tensor(folder, tensor, change)
    layer = verify(folder, original("llama")).first_divergence
    assert layer.name == "layer 1" and layer.worst.part.startswith(part)


def test_a_scale_of_zero_fails(original, foreign):
    folder = foreign("llama", **FP8)
    edit_tensor(folder, f"{LAYER}mlp.fc.activation_scaling_factor", torch.zeros_like)
    assert "not a positive, finite scale" in verify(folder, original("llama")).failures[0]


def test_int4s_own_loss_hides_no_fault(original, foreign):
    """As 0.1.0 wrote it: 16-bit files, which the build packs."""
    folder = foreign("wide", quantize="int8")
    edit_json(folder / "config.json", quantization={"quant_algo": "W4A16"})
    assert verify(folder, original("wide"), max_kl=9).failures == []
    edit_tensor(folder, f"{LAYER}mlp.proj.weight", lambda weight: weight * 1.02)
    assert verify(folder, original("wide")).first_divergence.name == "layer 1"


def test_a_qnemo_archive_runs_with_its_tokenizer(original, foreign):
    folder = foreign("llama", **FP8)
    expected = generate(folder, "Hello", max_new_tokens=4).completions
    (folder / "tokenizer").rename(folder / "huggingface_tokenizer")
    with tarfile.open(path := folder.with_suffix(".qnemo"), "w") as archive:
        archive.add(folder, ".")
    assert generate(path, "Hello", max_new_tokens=4).completions == expected
    assert verify(path, original("llama")).failures == []


def test_packed_weights_are_refused(foreign):
    folder = foreign("wide", quantize="int8")
    edit_tensor(folder, f"{LAYER}mlp.proj.weight", lambda weight: weight.T.to(torch.int8))
    with pytest.raises(ExportError, match="packed for one generation of GPU"):
        generate(folder, "Hello")


@pytest.mark.parametrize(
    ("format", "tensor", "factor", "part"),
    [
        ("trtllm", f"{LAYER}mlp.proj.weights_scaling_factor", torch.tensor([[1], [1], [1], [1.03]]), "expert 3 proj"),
        ("hf", "model.layers.1.block_sparse_moe.experts.2.w3.weight_scale", 1.05, "expert 2 fc"),
    ],
)
def test_one_experts_wrong_scale_fails(original, foreign, format, tensor, factor, part):
    folder = foreign("mixtral", **FP8, format=format)
    edit_tensor(folder, tensor, lambda scale: scale * factor)
    layer = verify(folder, original("mixtral")).first_divergence
    assert (layer.name, layer.worst.part) == ("layer 1", f"{part} weight scale")
