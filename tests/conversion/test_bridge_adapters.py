"""Bridge's LoRA adapters on today's families, against the same model merged by hand."""

import re

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from benchmarks.megatron_lm import Index, random_values, share_of_rank, weights_of, write_torch_dist
from tests.conversion.helpers import assert_refused, export
from tests.conversion.megatron_args import FAMILIES, hf_tensors

RANK, ALPHA, TP = 2, 3, 2
LINEAR = re.compile(r"(linear_\w+|_proj)\.weight$")


def bridge_config(args):
    """In the two levels of Bridge 0.8."""
    inner = {name: value for name, value in args.items() if name not in ("params_dtype", "window_size", "norm_epsilon")}
    inner |= {
        "num_moe_experts": args["num_experts"],
        "layernorm_epsilon": args["norm_epsilon"],
        "layernorm_zero_centered_gamma": args.get("apply_layernorm_1p"),
        "gated_linear_unit": args["swiglu"],
        "activation_func": "silu" if args["swiglu"] else "squared_relu",
        "original_max_position_embeddings": 4096,
    }
    return {
        "model": {"transformer": inner, "share_embeddings_and_output_weights": False},
        "peft": {"_target_": "megatron.bridge.peft.lora.LoRA", "dim": RANK, "alpha": ALPHA},
    }


def write_adapter(folder, args, values, is_adapted):
    """Returns the merged values, in float32."""
    folder.mkdir()
    (folder / "run_config.yaml").write_text(yaml.safe_dump(bridge_config(args)))
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    index, merged = Index(folder), {name: value.float() for name, value in values.items()}
    torch.manual_seed(0)
    for name, weight in weights_of(args).items():
        if not is_adapted(name):
            continue
        if name.endswith("expert_bias"):
            merged[name] = torch.randn(weight.shape)
            index.add_chunk(name, weight.shape, (0,), merged[name])
            continue
        a, b = torch.randn(RANK, weight.shape[1]), torch.randn(weight.shape[0], RANK)
        merged[name] += ALPHA / RANK * b @ a
        key = name.removesuffix("weight") + "adapter.linear_{}.weight"
        index.add_chunk(key.format("in"), a.shape, (0, 0), a)
        if "mixer.in_proj" in name:
            for piece, rows in zip(weight.pieces, b.split(list(weight.pieces.values())), strict=True):
                index.add_chunk(f"{key.format('out')}.{piece}", rows.shape, (0, 0), rows)
        elif "self_attention.in_proj" in name:  # each rank's slice is saved as it is
            for rank in range(TP):
                index.add_chunk(
                    key.format("out"), b.shape, (rank * len(b) // TP, 0), share_of_rank(b, weight, rank, TP)
                )
        else:
            index.add_chunk(key.format("out"), b.shape, (0, 0), b)
    index.close()
    return merged


def is_dense_linear(name):
    return LINEAR.search(name) and ".experts." not in name


@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h", "qwen3_next"])
def test_adapters_are_merged(family, tmp_path):
    args = FAMILIES[family]
    values = random_values(args)
    merged = write_adapter(tmp_path / "lora", args, values, lambda it: is_dense_linear(it) or "expert_bias" in it)
    base, by_hand = write_torch_dist(tmp_path / "base", args, values), write_torch_dist(tmp_path / "sum", args, merged)
    found = hf_tensors(base, tmp_path / "out", lora=tmp_path / "lora", dtype="float32")
    assert_close(found, hf_tensors(by_hand, tmp_path / "expected", dtype="float32"))


@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h", "qwen3_next"])
def test_peft_adapters_add_up_to_the_same(family, tmp_path):
    args = FAMILIES[family] | {"mtp_num_layers": None}
    values = random_values(args)
    merged = write_adapter(tmp_path / "lora", args, values, is_dense_linear)
    found = hf_tensors(write_torch_dist(tmp_path / "base", args, values), tmp_path / "base-hf", dtype="float32")
    folder = export(tmp_path / "lora", tmp_path / "peft", format="hf", dtype="float32").out
    matrices = load_file(folder / "adapter_model.safetensors")
    for name in (name for name in matrices if "lora_A" in name):
        update = ALPHA / RANK * matrices[name.replace("lora_A", "lora_B")] @ matrices[name]
        found[name.removeprefix("base_model.model.").replace("lora_A.", "")] += update
    assert_close(found, hf_tensors(write_torch_dist(tmp_path / "sum", args, merged), tmp_path / "out", dtype="float32"))


def test_what_cannot_be_carried_over_is_named(tmp_path):
    args, out, options = FAMILIES["deepseek_v3"], tmp_path / "out", ("--no-tokenizer", "--format", "hf")
    values = random_values(args)
    write_adapter(tmp_path / "biases", args, values, lambda it: is_dense_linear(it) or "expert_bias" in it)
    assert_refused(tmp_path / "biases", out, "router.expert_bias", "--lora", options=options)
