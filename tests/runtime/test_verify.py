"""Right exports pass; each planted fault fails, and is named."""

import json
import shutil
import sys

import pytest
import torch
from click.testing import CliRunner

from tests.runtime.models import edit_json, edit_tensor, edit_tensors, layered_logits
from tests.support import LLAMA_NEMO1, SAMPLES
from tests.zoo import WITH_ENGINE
from trtllm_export import ExportError, convert, verify
from trtllm_export.cli import cli
from trtllm_export.verification.metrics import LogitComparison

LAYER = "transformer.layers.1."


def divergence(result):
    assert not result.passed
    return result.first_divergence.name, result.first_divergence.worst.part


@pytest.mark.parametrize("name", WITH_ENGINE)
def test_a_right_export_passes(original, exported, name):
    result = verify(exported(name, tp=2), original(name))
    assert result.failures == []
    assert result.logits.kl < 1e-2 and len(result.layers) == 5


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "gemma3"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_to_a_narrower_dtype_passes(original, tmp_path, name, dtype):
    convert(original(name, "float32"), tmp_path / "out", format="hf", dtype=dtype)
    result = verify(tmp_path / "out", original(name, "float32"))
    assert result.failures == [] and result.logits.largest_error > 1e-4


def test_attention_that_magnifies_rounding_passes(original, tmp_path):
    source = shutil.copytree(original("llama", "float32"), tmp_path / "source")
    edit_tensor(source, "model.layers.1.self_attn.q_proj.weight", lambda weight: weight * 100)
    convert(source, tmp_path / "out", dtype="bfloat16")
    result = verify(tmp_path / "out", source)
    assert result.failures == [] and result.layers[2].accumulated > 5 * result.layers[1].accumulated


def test_any_two_forms_can_be_compared(original, exported, tmp_path):
    convert(original("qwen2"), tmp_path / "model.nemo", format="nemo")
    forms = [original("qwen2"), exported("qwen2", tp=2), tmp_path / "model.nemo"]
    for model in forms:
        for against in forms:
            result = verify(model, against, tokens=16)
            assert result.failures == []
            assert any("rest on this package's reader" in note for note in result.notes) == (against == forms[2])


def swap_branches(tensors):
    fc, gate = f"{LAYER}mlp.fc.weight", f"{LAYER}mlp.gate.weight"
    tensors[fc], tensors[gate] = tensors[gate], tensors[fc]


def test_swapped_branches(original, foreign):
    folder = foreign("llama")
    edit_tensors(folder, swap_branches)
    result = verify(folder, original("llama"))
    assert divergence(result) == ("layer 1", "MLP")
    assert [layer.name for layer in result.layers if layer.worst.fails] == ["layer 1"]
    assert "layer 1, MLP" in result.failures[0]


def test_swapped_ranks(original, foreign):
    folder = foreign("llama", tp=2)
    first, second = folder / "rank0.safetensors", folder / "rank1.safetensors"
    content = first.read_bytes()
    second.replace(first)
    second.write_bytes(content)
    assert divergence(verify(folder, original("llama")))[0] == "layer 0"


def regroup(qkv):
    return qkv.view(8, 16, -1)[[0, 1, 4, 6, 2, 3, 5, 7]].flatten(0, 1)


def zero_row(table):
    return table.index_fill(0, torch.tensor([383]), 0)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "where"),
    [
        ("llama", f"{LAYER}attention.qkv.weight", regroup, ("layer 1", "attention")),
        ("llama", f"{LAYER}mlp.proj.weight", lambda weight: weight * 1.01, ("layer 1", "MLP")),
        ("llama", f"{LAYER}mlp.proj.weight", lambda weight: weight * torch.nan, ("layer 1", "MLP")),
        ("gemma2", f"{LAYER}post_layernorm.weight", lambda norm: norm - 1, ("layer 1", "attention output norm")),
        ("nemotron", "transformer.ln_f.weight", lambda norm: norm - 1, ("head", "final norm")),
        ("qwen2", f"{LAYER}attention.qkv.bias", torch.zeros_like, ("layer 1", "attention")),
        ("mixtral", f"{LAYER}mlp.fc.weight", lambda fc: fc.roll(128, 1), ("layer 1", "MLP")),
        ("mixtral", f"{LAYER}mlp.router.weight", lambda router: router.roll(1, 0), ("layer 1", "MLP")),
        ("gpt2", "transformer.position_embedding.weight", lambda table: table.roll(1, 0), ("embedding", "output")),
        ("llama", "transformer.vocab_embedding.weight", zero_row, ("embedding", "tokens")),
        ("llama", "lm_head.weight", zero_row, ("head", "logits")),
    ],
)
def test_a_wrong_tensor(original, foreign, name, tensor, change, where):
    folder = foreign(name)
    edit_tensor(folder, tensor, change)
    result = verify(folder, original(name))
    assert divergence(result) == where
    assert json.loads(result.to_json(), parse_constant=pytest.fail)["first_divergence"]["layer"] == where[0]


def test_a_lost_bias_fails_even_when_it_is_smaller_than_the_rounding(original, tmp_path):
    source = shutil.copytree(original("gpt2", "float32"), tmp_path / "source")
    edit_tensors(source, lambda tensors: [tensor.mul_(0.01) for name, tensor in tensors.items() if "bias" in name])
    convert(source, tmp_path / "out", dtype="bfloat16")
    assert verify(tmp_path / "out", source).passed
    edit_tensor(tmp_path / "out", f"{LAYER}mlp.proj.bias", torch.zeros_like)
    assert divergence(verify(tmp_path / "out", source)) == ("layer 1", "MLP")


def test_a_bias_that_one_rank_lacks(original, foreign):
    folder = foreign("gpt2", tp=2)
    edit_tensor(folder, f"{LAYER}attention.dense.bias", torch.zeros_like, "rank1.*")
    assert f"{LAYER}attention.dense.bias differs" in verify(folder, original("gpt2")).failures[0]


def test_a_missing_tensor(original, foreign):
    folder = foreign("llama")
    edit_tensors(folder, lambda tensors: tensors.pop(f"{LAYER}mlp.gate.weight"))
    assert f"lacks {LAYER}mlp.gate.weight" in verify(folder, original("llama")).failures[0]


@pytest.mark.parametrize(
    ("name", "change", "setting"),
    [
        ("llama", {"rotary_base": 5e5}, "RoPE base"),
        ("llama", {"rotary_scaling": None}, "RoPE scaling"),
        ("llama", {"norm_epsilon": 1e-5}, "norm epsilon"),
        ("llama", {"num_hidden_layers": 2}, "layer count"),
        ("long_window", {"max_attention_window": None}, "sliding window"),
        ("gemma2", {"max_attention_window": [160, 8]}, "sliding window"),
        ("gemma2", {"final_logit_softcapping": None}, "logit soft cap"),
        ("mixtral", {"moe": {"num_experts": 4, "top_k": 2, "normalization_mode": 0}}, "renormalisation"),
    ],
)
def test_a_wrong_setting(original, foreign, name, change, setting):
    folder = foreign(name)
    edit_json(folder / "config.json", **change)
    assert verify(folder, original(name)).failures[0].startswith(setting)


def test_context_special_ids_and_a_missing_tokenizer_are_only_reported(original, foreign):
    folder = foreign("llama")
    edit_json(folder / "config.json", max_position_embeddings=100)
    edit_json(folder / "tokenizer/generation_config.json", eos_token_id=[7])
    result = verify(folder, original("llama"))
    assert result.passed and "Context length is 100" in str(result.notes) and "EOS ids" in str(result.notes)
    shutil.rmtree(folder / "tokenizer")
    result = verify(folder, original("llama"))
    assert result.passed and "the model has none" in result.checks["tokenizer"]


def test_tokenizers_that_encode_differently(original, foreign):
    path = foreign("llama") / "tokenizer/tokenizer.json"
    document = json.loads(path.read_text())
    vocab = document["model"]["vocab"]
    vocab["^"], vocab["~"] = vocab["~"], vocab["^"]
    path.write_text(json.dumps(document))
    (failure,) = verify(path.parent.parent, original("llama")).failures
    assert "the tokenizers encode '^' differently" in failure


def test_lost_tokens(original, foreign):
    folder = foreign("llama")
    for name in ("transformer.vocab_embedding.weight", "lm_head.weight"):
        edit_tensor(folder, name, lambda table: table[:380])
    edit_json(folder / "config.json", vocab_size=380)
    assert verify(folder, original("llama")).failures[0].startswith("vocabulary size is 380")


@pytest.mark.parametrize(("size", "passes"), [(0.0, True), (9.0, False)])
def test_padding_rows_fail_if_they_get_chosen(original, foreign, size, passes):
    folder = foreign("llama")
    for name in ("transformer.vocab_embedding.weight", "lm_head.weight"):
        edit_tensor(folder, name, lambda table: torch.cat([table, size * table[:16]]))
    edit_json(folder / "config.json", vocab_size=400)
    assert verify(folder, original("llama")).passed == passes


@pytest.mark.parametrize("damage", [lambda data: data[:-2] + bytes([data[-2] ^ 1, data[-1]]), lambda data: data[:-9]])
def test_a_wrong_checksum(original, exported, tmp_path, damage):
    path = shutil.copytree(exported("llama"), tmp_path / "copy") / "rank0.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    result = verify(path.parent, original("llama"))
    assert result.checks["checksums"] == "do not match export.json" and "rank0.safetensors" in result.failures[-1]


def test_recorded_options_need_no_repeating(tmp_path, monkeypatch):
    monkeypatch.chdir(SAMPLES / "llama2")
    convert("nemo1.nemo", tmp_path / "out", lora="lora.nemo", overrides={"rotary_base": 500})
    monkeypatch.chdir(tmp_path)
    assert verify("out", LLAMA_NEMO1).failures == []
    assert verify("out", LLAMA_NEMO1, overrides={"rotary_base": 600}).failures[0].startswith("RoPE base")
    (tmp_path / "out/export.json").unlink()
    assert divergence(verify("out", LLAMA_NEMO1, overrides={"rotary_base": 500}))[0] == "layer 0"


def test_t5_is_a_weaker_proof_that_still_finds_faults(tmp_path):
    source, out = SAMPLES / "t5/relative-tp2.nemo", tmp_path / "t5"
    convert(source, out, tp=2)
    result = verify(out, source)
    assert result.failures == [] and "weaker proof" in str(result.notes)
    edit_tensor(out / "decoder", f"{LAYER}cross_attention.qkv.weight", lambda qkv: qkv.flip(0), "rank1.*")
    assert divergence(verify(out, source)) == ("decoder layer 1", "cross-attention")


def test_activations_beyond_float16_are_reported(original, tmp_path):
    source = shutil.copytree(original("llama"), tmp_path / "source")
    edit_tensor(source, "model.layers.1.mlp.down_proj.weight", lambda weight: weight * 2**17)
    convert(source, tmp_path / "out")
    result = verify(tmp_path / "out", source)
    assert result.passed and result.float16_overflows[0].startswith("layer 1")
    assert "overflow float16" in str(result.notes)


def test_logit_figures_in_blocks_equal_those_of_the_whole(exported):
    ids = torch.arange(3, 43)[None]
    found, expected = (layered_logits(exported(name), ids)[0].double() for name in ("llama", "qwen2"))
    comparison = LogitComparison(torch.cat([ids[0, 1:], torch.tensor([-1])]))
    for blocks in zip(found.split(50, 1), expected.split(50, 1), strict=True):
        comparison.add(*blocks)
    result, functional = comparison.result(), torch.nn.functional
    kl = functional.kl_div(found.log_softmax(1), expected.log_softmax(1), reduction="batchmean", log_target=True)
    assert result.kl == pytest.approx(kl.item())
    assert result.largest_error == pytest.approx((found - expected).abs().max().item())
    assert result.top1_agreement == pytest.approx((found.argmax(1) == expected.argmax(1)).double().mean().item())
    assert result.model_perplexity == pytest.approx(functional.cross_entropy(found[:-1], ids[0, 1:]).exp().item())


def test_the_command_draws_a_chart_and_sets_the_exit_status(original, foreign):
    folder = foreign("llama")
    arguments = ["verify", str(folder), "--against", str(original("llama"))]
    good = CliRunner().invoke(cli, arguments)
    assert good.exit_code == 0 and "PASSED" in good.stdout and "top-1 agreement 100.0%" in good.stdout
    edit_tensors(folder, swap_branches)
    bad = CliRunner().invoke(cli, arguments)
    (line,) = (line for line in bad.stdout.splitlines() if "FAILS" in line)
    assert bad.exit_code == 1 and line.startswith("layer 1") and "#|#" in line
    scripted = CliRunner().invoke(cli, [*arguments, "--json"])
    assert scripted.exit_code == 1 and json.loads(scripted.stdout)["first_divergence"] == {
        "layer": "layer 1",
        "part": "MLP",
    }


def test_an_unusable_device_is_refused(original):
    with pytest.raises(ExportError, match="cannot use the device 'abacus'"):
        verify(original("llama"), original("llama"), device="abacus")


def test_without_torch_the_extra_is_named(original, monkeypatch):
    folder = original("llama")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ExportError, match=r"verify needs torch(.|\n)*runtime extra"):
        verify(folder, folder)


@pytest.mark.parametrize("expert", range(4))
def test_an_expert_that_the_text_never_reaches_is_still_checked(original, foreign, tmp_path, expert):
    folder = foreign("mixtral")
    edit_tensor(folder, "transformer.layers.1.mlp.proj.weight", lambda w: w.index_fill(0, torch.tensor(expert), 0))
    (tmp_path / "short.txt").write_text("a")
    layer = verify(folder, original("mixtral"), text=tmp_path / "short.txt", tokens=2).first_divergence
    assert layer.name == "layer 1"


def test_a_folder_that_servers_would_run_as_another_class_fails(original, foreign):
    folder = foreign("granite", format="hf")
    edit_json(folder / "config.json", architectures=["LlamaForCausalLM"])
    assert "LlamaForCausalLM" in verify(folder, original("granite"), tokens=8).failures[0]
    assert verify(folder, folder, tokens=8).passed


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_config_whose_dtype_is_not_that_of_the_tensors_fails(original, foreign, dtype):
    folder = foreign("llama")
    edit_json(folder / "config.json", dtype=dtype)
    (failure,) = verify(folder, original("llama"), tokens=8).failures
    assert f"calls for {dtype}, but the files have bfloat16 in transformer.vocab_embedding.weight" in failure
    assert verify(original("llama"), folder, tokens=8).passed  # an original is only a source of values


@pytest.mark.parametrize(
    ("tensor", "dtype"),
    [("post_layernorm.weight", "float32"), ("mlp.proj.weight", "float32"), ("mlp.router.weight", "bfloat16")],
)
def test_one_ranks_tensor_of_another_dtype_fails(original, foreign, tensor, dtype):
    folder = foreign("mixtral", tp=2)
    edit_tensor(folder, LAYER + tensor, lambda values: values.to(getattr(torch, dtype)), "rank1.*")
    (failure,) = verify(folder, original("mixtral"), tokens=8).failures
    assert f"the files have {dtype} in {LAYER}{tensor}." in failure


def test_the_wrong_class_fails_in_an_export_of_an_export_too(exported, tmp_path):
    source = exported("granite", format="hf")
    folder = convert(source, tmp_path / "out", format="hf").out
    edit_json(folder / "config.json", architectures=["LlamaForCausalLM"])
    edit_json(folder / "export.json", files={})
    assert "LlamaForCausalLM" in verify(folder, source, tokens=8).failures[0]


def test_tokens_that_do_not_fill_whole_contexts_are_all_run(original, exported):
    assert verify(exported("llama"), original("llama"), tokens=300).logits.positions == 300  # the context is 160
