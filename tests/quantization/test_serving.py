"""Quantised folders, and the splits in which the PyTorch backend could not load or run them."""

import json

import pytest

from trtllm_export import ExportError, convert
from trtllm_export.deploy.serving.llm_options import LlmOptions
from trtllm_export.deploy.serving.pytorch_folder import check_folder

DENSE = "llama with biases"  # 256 wide, with K and V of 128
EXPERTS = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 128}


def check(folder, tp, *flags):
    return check_folder(folder, "1.3.0rc3", tp, 1, LlmOptions.parse(flags))


@pytest.mark.parametrize(
    ("mode", "options", "most", "words"),
    [
        ("int4", {"method": "round"}, 2, r"cannot share the 2 along its inputs\. Use --tp 1 or 2\."),
        ("fp8-block", {}, 1, r"k_proj is quantised in blocks.* 1 along its outputs\. Use --tp 1\."),
    ],
)
def test_each_rank_must_get_whole_blocks(original, tmp_path, mode, options, most, words):
    source = original(DENSE, attention_bias=False)
    out = convert(source, tmp_path / "out", format="hf", quantize=mode, **options).out
    assert check(out, most) is None
    with pytest.raises(ExportError, match=words):
        check(out, 2 * most)


def test_whole_experts_need_no_blocks_shared(original, tmp_path):
    source = original("qwen3_moe", norm_topk_prob=True, **EXPERTS)
    out = convert(source, tmp_path / "out", format="hf", quantize="fp8-block").out
    assert check(out, 2, "--ep_size=2") is None
    with pytest.raises(ExportError, match=r"experts\.0\.\w+ is quantised in blocks"):
        check(out, 2)


def test_a_large_fp8_llama_with_a_16_bit_mlp_runs_on_one_rank_or_unfused(foreign, monkeypatch):
    folder = foreign(DENSE, "fp8", format="hf", keep=("layers.1",))
    assert check(folder, 2) is None
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": 8192}))
    assert check(folder, 1) is None
    with pytest.raises(ExportError, match=r"layers\.1\.mlp\.gate_proj is 16-bit.*TRTLLM_LLAMA_EAGER_FUSION_DISABLED=1"):
        check(folder, 2)
    monkeypatch.setenv("TRTLLM_LLAMA_EAGER_FUSION_DISABLED", "1")
    assert check(folder, 2) is None


@pytest.mark.parametrize("keep", ["gate_proj", "layers.1"])
def test_an_nvfp4_llama_with_a_16_bit_mlp_is_written_with_a_note_but_not_served(original, tmp_path, keep):
    conversion = convert(
        original("llama"), tmp_path / "out", format="hf", quantize="nvfp4", method="round", keep=[keep]
    )
    assert any("gate_proj is 16-bit" in note for note in conversion.notes)
    with pytest.raises(ExportError, match="would not run"):
        check(conversion.out, 1)


@pytest.mark.parametrize(("keep", "fails"), [("layers.0.mlp", True), ("layers.0", False), ("shared_experts", False)])
def test_deepseek_needs_a_dense_layer_to_be_kept_whole(original, tmp_path, keep, fails):
    options = {"format": "hf", "quantize": "nvfp4", "keep": [keep], "dry_run": True}
    notes = convert(original("deepseek_v3"), tmp_path / "out", **options).notes
    assert any("TRTLLM_DEEPSEEK_EAGER_FUSION_DISABLED" in note for note in notes) == fails
