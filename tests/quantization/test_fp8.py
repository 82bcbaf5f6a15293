import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.synthetic import LAYERS, Model, fp8_state
from tests.conversion.helpers import TINY, assert_refused, config_of, contents, export, make, rank
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2, SAMPLES
from trtllm_export import convert
from trtllm_export.storage import checksums

LINEARS = ["attention.qkv", "attention.dense", "mlp.fc", "mlp.gate", "mlp.proj"]
WIDE = Model(hidden=256, head_size=64, ffn=256)


def saturating_cast(weight, scale):
    return (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def assert_same_bytes(a, b):
    assert a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def test_an_fp8_trained_checkpoint_exports_in_16_bits_by_default(tmp_path):
    out = convert(LLAMA_NEMO2, tmp_path / "out").out
    assert "quantization" not in config_of(out) and {it.dtype for it in rank(out).values()} == {torch.bfloat16}


def test_names_shapes_dtypes_and_the_direction_of_stored_scales(tmp_path):
    plain = rank(convert(LLAMA_NEMO2, tmp_path / "plain").out)
    out = convert(LLAMA_NEMO2, tmp_path / "out", quantize="fp8").out
    assert config_of(out)["quantization"] == {"quant_algo": "FP8", "kv_cache_quant_algo": None}
    written = rank(out)
    for module in (f"transformer.layers.{layer}.{linear}." for layer in range(4) for linear in LINEARS):
        scale, input_scale = (written.pop(f"{module}{kind}_scaling_factor") for kind in ("weights", "activation"))
        assert (scale.shape, scale.dtype) == (input_scale.shape, input_scale.dtype) == ((1,), torch.float32)
        weight = plain.pop(f"{module}weight")
        assert_same_bytes(written.pop(f"{module}weight"), saturating_cast(weight, scale))
        if "mlp.fc" not in module and "mlp.gate" not in module:  # those two share the larger of their scales
            assert scale.item() == pytest.approx(weight.abs().max().item() / 448, rel=1e-6)
    torch.testing.assert_close(written, plain, rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["pickle", "bytesio"])
def test_experts_have_a_scale_each_in_either_encoding(encoding, tmp_path):
    model = Model(experts=4)
    state = fp8_state(model, 7.0, 1.75, encoding)
    last = f"{LAYERS}mlp.experts.experts.linear_fc1._extra_state/shard_1.3_2.4"
    state[last] = fp8_state(model, 14.0, 3.5, encoding)[last]
    source = make(tmp_path / "source", model, extra_state=state)
    plain, written = (
        rank(export(source, tmp_path / str(mode), tp=2, ep=2, pp=2, quantize=mode).out, 3) for mode in (None, "fp8")
    )
    module = "transformer.layers.0.mlp."
    scales = written[f"{module}fc.weights_scaling_factor"]
    assert scales.tolist() == [[1.75 / 448], [3.5 / 448]]
    assert written[f"{module}fc.activation_scaling_factor"].tolist() == [14 / 448]
    assert_same_bytes(written[f"{module}fc.weight"], saturating_cast(plain[f"{module}fc.weight"], scales[..., None]))
    assert written[f"{module}router.weight"].dtype == torch.float32


def test_stale_scales_are_replaced_and_rank_jobs_agree(tmp_path):
    tensors = TINY.random_tensors()
    tensors[f"{LAYERS}mlp.linear_fc2.weight"][1, 0, -1] = 56.0
    source = make(tmp_path / "source", tensors=tensors, extra_state=fp8_state(TINY, 7.0, 1.75, history=28.0))
    conversion = export(source, tmp_path / "whole", quantize="fp8", tp=2)
    assert any("1 stored weight scales" in note for note in conversion.notes)
    written = rank(conversion.out, 1)
    scales = [written[f"transformer.layers.{layer}.mlp.proj.weights_scaling_factor"].item() for layer in (0, 1)]
    assert scales == [1.75 / 448, 56 / 448]
    assert written["transformer.layers.1.mlp.proj.weight"].float()[0, -1] == 448
    assert written["transformer.layers.0.mlp.proj.activation_scaling_factor"].item() == 28 / 448
    for number in (0, 1):
        export(source, tmp_path / "parts", quantize="fp8", tp=2, ranks=[number])
    assert contents(tmp_path / "parts") == contents(conversion.out)


def test_a_calibrated_hf_export_with_a_kv_cache(tmp_path):
    plain = load_file(convert(LLAMA_NEMO1, tmp_path / "plain", format="hf").out / "model.safetensors")
    out = convert(LLAMA_NEMO1, tmp_path / "out", format="hf", quantize="fp8", kv_cache="fp8").out
    assert config_of(out, "hf_quant_config.json")["quantization"] == {
        "quant_algo": "FP8",
        "kv_cache_quant_algo": "FP8",
        "exclude_modules": ["lm_head"],
    }
    written, module = load_file(out / "model.safetensors"), "model.layers.2.self_attn."
    scale = written[f"{module}o_proj.weight_scale"]
    assert scale.shape == () and scale == plain[f"{module}o_proj.weight"].float().abs().max() / 448
    assert_same_bytes(written[f"{module}o_proj.weight"], saturating_cast(plain[f"{module}o_proj.weight"], scale))
    assert 1 < written[f"{module}q_proj.input_scale"] * 448 < 20  # the largest output of a norm of width 64
    assert 1 < written[f"{module}k_proj.k_scale"] * 448 == written[f"{module}v_proj.v_scale"] * 448 < 20
    inline, fp8 = config_of(out)["quantization_config"], {"dynamic": False, "num_bits": 8, "type": "float"}
    assert (inline["quant_method"], inline["quant_algo"], inline["ignore"]) == ("modelopt", "FP8", ["lm_head"])
    assert inline["config_groups"] == {"group_0": {"weights": fp8, "input_activations": fp8, "targets": ["Linear"]}}
    assert inline["kv_cache_scheme"] == fp8
    assert written["lm_head.weight"].dtype == torch.bfloat16


def test_keys_that_the_pytorch_backend_would_clip_are_refused_for_hf_only(tmp_path):
    source = convert(LLAMA_NEMO1, tmp_path / "source", format="hf").out
    (source / "export.json").unlink()
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.1.self_attn.k_proj.weight"] = tensors["model.layers.1.self_attn.k_proj.weight"] * 1000
    save_file(tensors, tmp_path / "changed.safetensors")
    (tmp_path / "changed.safetensors").replace(source / "model.safetensors")
    options = ["--quantize", "fp8", "--kv-cache", "fp8", "--format", "hf"]
    assert_refused(source, tmp_path / "out", "layer 1", "clip them at 448", options=options)
    out = convert(source, tmp_path / "out", quantize="fp8", kv_cache="fp8").out
    assert rank(out)["transformer.layers.1.attention.kv_cache_scaling_factor"] > 1


def test_the_kv_cache_alone(tmp_path):
    out = convert(LLAMA_NEMO1, tmp_path / "out", kv_cache="fp8").out
    assert config_of(out)["quantization"] == {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    assert rank(out)["transformer.layers.3.attention.kv_cache_scaling_factor"].tolist() == [1.0]
    assert rank(out)["transformer.layers.3.attention.qkv.weight"].dtype == torch.bfloat16


def test_int8_files_stay_16_bit(tmp_path):
    conversion = convert(LLAMA_NEMO1, tmp_path / "out", quantize="int8")
    assert config_of(conversion.out)["quantization"]["quant_algo"] == "W8A16"
    assert any("stay 16-bit" in note for note in conversion.notes)
    torch.testing.assert_close(rank(conversion.out), rank(convert(LLAMA_NEMO1, tmp_path / "plain").out), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "options", "word"),
    [
        (LLAMA_NEMO1, "--quantize int8 --tp 2", "multiple of 128"),
        (LLAMA_NEMO1, "--quantize int8 --format hf", "--format trtllm"),
        (LLAMA_NEMO1, "--kv-cache fp8 --format hf", "Add --quantize fp8"),
        (LLAMA_NEMO1, "--quantize fp8 --format nemo", "--format trtllm"),
        (LLAMA_NEMO1, "--quantize fp8 --dtype float32", "16 bits"),
        (LLAMA_NEMO1, "--quantize fp8 --no-tokenizer", "tokenizer"),
        (LLAMA_NEMO1, "--quantize fp8 --calibration absent.txt", "absent.txt"),
        (LLAMA_NEMO1, "--quantize fp8 --calibration empty.txt", "empty.txt"),
        (LLAMA_NEMO1, "--quantize int8 --calibration empty.txt", "no effect"),
        (SAMPLES / "t5/relative-tp2.nemo", "--quantize fp8", "encoder-decoder"),
        (SAMPLES / "gpt2b/legacy-tp2.nemo", "--quantize fp8 --format hf", "PyTorch backend"),
    ],
)
def test_refusals_come_before_any_work(source, options, word, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n\n")
    assert_refused(source, tmp_path / "out", word, options=[*options.split(), "--dry-run"])


@pytest.mark.parametrize("options", ["--quantize fp8", "--quantize fp8-block --format hf"])
def test_a_flipped_bit_is_found_while_rounding(options, tmp_path):
    tensors = WIDE.random_tensors()
    source = make(tmp_path / "source", WIDE, tensors, extra_state=fp8_state(WIDE, 7.0, 1.75))
    data = source / "model_weights/__0_0.distcp"
    raw = bytearray(data.read_bytes())
    raw[raw.index(tensors[f"{LAYERS}mlp.linear_fc2.weight"][1, -1].view(torch.uint8).numpy().tobytes())] ^= 1
    data.write_bytes(raw)
    assert_refused(source, tmp_path / "out", "CRC-32", "linear_fc2", options=["--no-tokenizer", *options.split()])


@pytest.mark.parametrize("options", [{"quantize": "fp8"}, {"quantize": "fp8-block", "format": "hf"}])
def test_rounding_reads_nothing_again_for_its_checksum(options, tmp_path, monkeypatch):
    source, again = make(tmp_path / "source", WIDE, extra_state=fp8_state(WIDE, 7.0, 1.75)), []
    read = checksums._continue_crc
    monkeypatch.setattr(checksums, "_continue_crc", lambda file, crc: again.append(file.size) or read(file, crc))
    monkeypatch.setattr("trtllm_export.stream.bands.BAND_BYTES", 5000)
    export(source, tmp_path / "out", **options)
    assert sum(again) < 2 * WIDE.hidden * WIDE.ffn  # one matrix
