"""The checks of tool, release, GPU and memory, on configs of real sizes."""

import pytest

from tests.engine.standins import H100
from trtllm_export import ExportError
from trtllm_export.deploy.building.recipe import check_builder, make_recipe
from trtllm_export.deploy.upstream.gpus import visible_gpus
from trtllm_export.sources.trtllm.checkpoint import Component
from trtllm_export.sources.trtllm.config import ModelConfig
from trtllm_export.storage.documents import typed

LLAMA_70B = {
    "architecture": "LlamaForCausalLM",
    "dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "position_embedding_type": "rope_gpt_neox",
}
A10 = {"name": "NVIDIA A10", "compute_cap": "8.6", "memory.total": "23028"}
T4 = {"name": "Tesla T4", "compute_cap": "7.5", "memory.total": "15360"}
B200 = {"name": "NVIDIA B200", "compute_cap": "10.0", "memory.total": "183359"}


def parts(gigabytes=1.0, tp=1, quant=None, **fields):
    config = LLAMA_70B | {"mapping": {"tp_size": tp, "world_size": tp}, "quantization": quant or {}} | fields
    return {"": Component(config, typed(config, ModelConfig, "config"), [int(gigabytes * 1e9)] * tp)}


def check(model, **options):
    return check_builder("model", model, make_recipe(model, options))


@pytest.mark.parametrize("version", ["0.20.0", "1.0.0", "1.2.0rc3"])
def test_supported_releases(machine, version):
    machine.set(version=version)
    assert check(parts()).tool.version == version


@pytest.mark.parametrize(
    ("version", "fields", "message"),
    [
        ("0.19.0", {}, "Expected 0.20 to 1.2"),
        ("1.3.0rc29", {}, "--format hf"),
        ("1.0.0", {"architecture": "Qwen3MoeForCausalLM"}, "needs 1.1 or later"),
        ("1.1.0", {"architecture": "Gemma3ForCausalLM", "rotary_scaling": {"type": "linear"}}, "needs 1.2 or later"),
    ],
)
def test_wrong_releases(machine, version, fields, message):
    machine.set(version=version)
    with pytest.raises(ExportError, match=message):
        check(parts(**fields))


def test_missing_and_broken_tools(machine):
    (machine.bin / "trtllm-build").write_text("#!/bin/sh\necho 'ImportError: libcuda.so.1' >&2; exit 1\n")
    with pytest.raises(ExportError, match=r"libcuda\.so\.1"):
        check(parts())
    machine.remove("trtllm-build", "docker")
    with pytest.raises(ExportError, match=r"(?s)trtllm-build was not found.*--docker.*--format hf"):
        check(parts())
    with pytest.raises(ExportError, match="docker was not found"):
        check(parts(), docker=True)


def test_visible_gpus(machine, monkeypatch):
    machine.set(gpus=[T4, A10, H100])
    for chosen, names in (("2,0", [H100, T4]), ("GPU-1c0", [A10]), ("1,7,0", [A10])):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
        assert [gpu.name for gpu in visible_gpus()] == [gpu["name"] for gpu in names]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ExportError, match="CUDA_VISIBLE_DEVICES is ''"):
        visible_gpus()
    machine.set(gpus=[])
    with pytest.raises(ExportError, match="No devices were found"):
        visible_gpus()
    machine.remove("nvidia-smi")
    with pytest.raises(ExportError, match="no NVIDIA GPU"):
        visible_gpus()


@pytest.mark.parametrize(
    ("gpu", "quant", "message"),
    [
        (T4, {}, "needs 8.0"),
        (A10, {"quant_algo": "FP8"}, "FP8 needs 8.9"),
        (H100, {"quant_algo": "NVFP4"}, "NVFP4 needs 10.0"),
        (B200, {"quant_algo": "W8A16"}, "no INT8 or INT4 kernels"),
        (B200, {"quant_algo": "W4A16"}, "no INT8 or INT4 kernels"),
        (B200, {"kv_cache_quant_algo": "INT8"}, "no INT8 or INT4 kernels"),
    ],
)
def test_a_gpu_without_the_kernels(machine, gpu, quant, message):
    machine.set(gpus=[gpu])
    with pytest.raises(ExportError, match=message):
        check(parts(quant=quant))


@pytest.mark.parametrize(
    ("quant", "gemm", "unfused"),
    [
        ({}, True, False),
        ({"quant_algo": "W4A16"}, True, False),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}, False, False),
        ({"quant_algo": "W8A8_SQ_PER_CHANNEL"}, False, False),
        ({"quant_algo": "FP8", "exclude_modules": ["lm_head", "transformer.layers.0.mlp.gate"]}, False, True),
    ],
)
def test_plugins_follow_the_quantisation(quant, gemm, unfused):
    flags = " ".join(make_recipe(parts(quant=quant), {}).flags[""])
    assert ("--gemm_plugin auto" in flags, "--use_fused_mlp disable" in flags) == (gemm, unfused)


@pytest.mark.parametrize(
    ("gpu", "model", "options", "advice"),
    [
        (H100, parts(141), {}, "141.0 GB of weights and 2.7 GB of KV cache.*--tp 2,"),
        (H100, parts(71.6, tp=2), {"max_seq_len": 131072}, "21.5 GB of KV cache.*--tp 4,.*or lower --max-seq-len"),
        (A10, parts(141), {}, "--tp 8,"),
        (A10, parts(141, quant={"quant_algo": "W8A16"}), {}, "72.6 GB of weights.*--tp 4,"),
        (A10, parts(141, num_attention_heads=7, num_key_value_heads=7, head_size=128), {}, "No TP would fit"),
    ],
)
def test_a_model_that_does_not_fit_is_given_a_tp_that_would(machine, gpu, model, options, advice):
    machine.set(gpus=[gpu])
    with pytest.raises(ExportError, match=f"(?s){advice}"):
        check(model, **options)


def test_packing_windows_and_an_fp8_cache_make_room(machine):
    assert check(parts(141, quant={"quant_algo": "W4A16"})).engine_bytes == pytest.approx(38.4e9, rel=0.01)
    for fields in ({"runtime_defaults": {"max_attention_window": [4096]}}, {"quant": {"kv_cache_quant_algo": "FP8"}}):
        assert "more requests will queue" in check(parts(50, **fields), max_seq_len=131072).notes[0]
    with pytest.raises(ExportError, match="does not fit"):
        check(parts(50), max_seq_len=131072)


def test_one_gpu_builds_every_rank_and_unknown_memory_is_no_obstacle(machine):
    machine.set(gpus=[H100 | {"memory.total": "[N/A]"}, A10])
    builder = check(parts(tp=4))
    assert builder.workers == ["--workers", "1"]
    assert "needs 4 GPUs" in builder.notes[0]
    assert "was not checked" in check(parts(500)).notes[0]


def test_llama_3_scaling_needs_fused_attention():
    scaling = {"type": "llama3", "factor": 8.0}
    with pytest.raises(ExportError, match=r"(?s)llama3 RoPE scaling.*--dtype bfloat16"):
        make_recipe(parts(rotary_scaling=scaling, dtype="float32"), {})
    with pytest.raises(ExportError, match="Leave --context_fmha on"):
        make_recipe(parts(rotary_scaling=scaling), {"flags": ["--context_fmha=disable"]})
    linear = make_recipe(parts(rotary_scaling=scaling | {"type": "linear"}, dtype="float32"), {})
    assert "--context_fmha" in linear.flags[""]


def test_a_scaling_factor_must_be_a_number():
    with pytest.raises(ExportError, match=r"rotary_scaling\.factor"):
        parts(rotary_scaling={"type": "linear", "factor": "x"})


def test_no_dtype_builds_before_ampere(machine):
    machine.set(gpus=[T4])
    with pytest.raises(ExportError, match="Ampere"):
        check(parts(dtype="float16"))
