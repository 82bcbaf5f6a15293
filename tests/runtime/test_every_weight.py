"""`verify` sees every element of every weight, whether or not its text reaches it."""

import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file

from tests.runtime.models import (
    edit_tensor,
    edit_tensors,
    nudge,
    nudge_every_tensor,
    run_verify,
    verify_report,
    wrong_tensors,
)
from tests.zoo import MODELS, WITH_ENGINE, random_model
from trtllm_export import convert
from trtllm_export.runtime import tensors as lazy


def saved(name, folder, dtype=torch.bfloat16, **changes):
    random_model(name, **changes).to(dtype).save_pretrained(folder)
    return folder


def foreign_export(source, folder, **options):
    convert(source, folder, no_tokenizer=True, **options)
    (folder / "export.json").unlink()
    return folder


def faults_by_rank(report):
    return {(fault["tensor"], fault["rank"]) for fault in report["wrong_weights"]}


def test_positions_beyond_the_text(tmp_path):
    source = saved("gpt2", tmp_path / "source")
    out, name = foreign_export(source, tmp_path / "out"), "transformer.position_embedding.weight"
    edit_tensor(out, name, lambda table: table.index_fill(0, torch.arange(128, 160), 0))
    run = run_verify(out, source)
    assert run.exit_code == 1 and f"{name} differs from the original in 2,048 values: positions[128, 0]" in run.stdout


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    return saved("qwen3_moe", tmp_path_factory.mktemp("experts"), num_experts=128, num_hidden_layers=1)


def test_one_of_128_experts_on_its_rank(many_experts, tmp_path):
    out, name = foreign_export(many_experts, tmp_path / "out", tp=2, ep=2), "transformer.layers.0.mlp.proj.weight"
    edit_tensors(out, lambda tensors: tensors[name][77 - 64].neg_(), "rank1.*")
    report = verify_report(out, many_experts)
    (failure,) = report["failures"]
    assert f"on rank 1, for expert 77, {name} differs" in failure


def test_one_of_128_experts_in_a_folder(many_experts, tmp_path):
    out, name = foreign_export(many_experts, tmp_path / "out", format="hf"), "layers.0.mlp.experts.77.up_proj.weight"
    edit_tensor(out, f"model.{name}", torch.neg)
    (failure,) = verify_report(out, many_experts)["failures"]
    assert f"model.{name} differs" in failure


@pytest.mark.parametrize("format", ["trtllm", "hf"])
def test_memory_holds_one_expert_at_a_time(tmp_path, monkeypatch, format):
    source = saved("qwen3_moe", tmp_path / "source", torch.float32, num_experts=32, moe_intermediate_size=256)
    out, sizes, as_torch = foreign_export(source, tmp_path / "out", format=format, dtype="bfloat16"), [], lazy._as_torch
    live = weakref.WeakValueDictionary()

    def counted(array, dtype):
        live[id(array)] = array
        sizes.append(sum(held.size for held in list(live.values())))
        return as_torch(array, dtype)

    monkeypatch.setattr(lazy, "_as_torch", counted)
    monkeypatch.setattr("trtllm_export.verification.weights._MOST_THREADS", 1)
    assert verify_report(out, source)["passed"]
    one_expert = 3 * 256 * 64
    assert 0 < max(sizes) <= 2 * one_expert  # of each side


LAYOUTS = [
    *((name, {"tp": 2}, 1) for name in WITH_ENGINE),
    ("llama", {"tp": 4, "pp": 2, "parallel_embedding": True}, 2),
    ("llama", {"tp": 4, "pp": 2, "parallel_embedding": True}, 7),
    ("gemma2", {"pp": 3}, 2),
    ("gpt2", {"tp": 2, "parallel_embedding": True}, 0),
    ("mixtral", {"tp": 4, "ep": 2}, 3),
    ("qwen3_moe", {"tp": 2, "ep": 2, "pp": 2}, 2),
]


@pytest.mark.parametrize(("name", "layout", "rank"), LAYOUTS, ids=str)
def test_one_step_in_each_tensor_of_a_rank(original, foreign, name, layout, rank):
    folder = foreign(name, **layout)
    names = nudge_every_tensor(folder, f"rank{rank}.*")
    assert faults_by_rank(verify_report(folder, original(name))) == {(tensor, rank) for tensor in names}


@pytest.mark.parametrize("name", MODELS)
def test_one_step_in_each_tensor_of_a_folder(original, foreign, name):
    folder = foreign(name, format="hf")
    names = nudge_every_tensor(folder)
    assert wrong_tensors(verify_report(folder, original(name))) == names


@pytest.mark.parametrize("name", ["llama with biases", "mixtral", "gemma2", "gpt2", "nemotron", "qwen3"])
def test_one_step_in_each_tensor_of_a_nemo_archive(original, tmp_path, name):
    changed = shutil.copytree(original(name), tmp_path / "changed")
    names = nudge_every_tensor(changed)
    convert(changed, tmp_path / "changed.nemo", format="nemo")
    report = verify_report(tmp_path / "changed.nemo", original(name))
    assert len(report["wrong_weights"]) >= len(names)


def test_one_step_alone_is_named_in_words(original, foreign):
    folder, name = foreign("llama", tp=2), "transformer.layers.2.input_layernorm.weight"
    edit_tensor(folder, name, nudge, "rank1.*")
    run = run_verify(folder, original("llama"))
    assert run.exit_code == 1 and f"on rank 1, {name} differs from the original in 1 value" in run.stdout


@pytest.mark.parametrize("format", ["trtllm", "hf"])
def test_truncation_is_not_rounding(original, tmp_path, format):
    source = original("llama", "float32")
    cut = shutil.copytree(source, tmp_path / "cut")
    edit_tensors(cut, lambda tensors: [it.view(torch.int32).bitwise_and_(-1 << 16) for it in tensors.values()])
    assert verify_report(foreign_export(source, tmp_path / "rounded", format=format, dtype="bfloat16"), source)[
        "passed"
    ]
    report = verify_report(foreign_export(cut, tmp_path / "truncated", format=format, dtype="bfloat16"), source)
    assert len(wrong_tensors(report)) == len(load_file(next((tmp_path / "truncated").glob("*.safetensors"))))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_float32_model_with_two_trained_rows_passes(original, tmp_path, dtype):
    source = shutil.copytree(original("llama"), tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors.update({name: it.float() for name, it in tensors.items()}))
    edit_tensors(source, lambda tensors: tensors["model.embed_tokens.weight"][300:302].mul_(1.001))
    report = verify_report(foreign_export(source, tmp_path / "out", dtype=dtype), source)
    assert report["failures"] == []


def test_a_pass_is_a_few_lines_that_count_the_parameters(original, exported):
    arguments = exported("llama", tp=2), original("llama")
    report = run_verify(*arguments).stdout
    assert f"{random_model('llama').num_parameters():,} parameters compared: all identical" in report
    assert len(report.splitlines()) < 12 and "layer 0" not in report
    assert "layer 0" in run_verify(*arguments, "--verbose").stdout
    assert "layer 0" in run_verify(exported("wide", quantize="int8"), original("wide")).stdout
