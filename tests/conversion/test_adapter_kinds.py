"""DoRA, canonical LoRA and adapters on experts, saved as Bridge's ranks save them, against a merge by hand."""

import re

import pytest
import torch
import yaml
from peft import PeftModel
from torch.testing import assert_close

from benchmarks.megatron_lm import Index, random_values, weights_of, write_torch_dist
from tests.conversion.helpers import assert_refused, export, load_model
from tests.conversion.megatron_args import FAMILIES, hf_tensors
from tests.conversion.test_bridge_adapters import ALPHA, RANK, bridge_config

DENSE, SPARSE = FAMILIES["llama"], FAMILIES["qwen3_moe"]
IDS = torch.tensor([[1, 3, 8, 50, 7]])


class Saver:
    def __init__(self, folder, args, kind, tp=1, **fields):
        self.args, self.tp, self.values = args, tp, random_values(args)
        self.merged = {name: value.float() for name, value in self.values.items()}
        config = bridge_config(args)
        config["peft"] |= {"_target_": f"megatron.bridge.peft.{kind}"} | fields
        folder.mkdir()
        (folder / "run_config.yaml").write_text(yaml.safe_dump(config))
        (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
        self.folder, self.index = folder, Index(folder)
        torch.manual_seed(0)

    def linears(self, pattern):
        return [(name, name.removesuffix("weight")) for name in weights_of(self.args) if re.search(pattern, name)]

    def save(self, key, value, count, axis=0):
        for number, chunk in enumerate(value.chunk(count, axis)):
            offsets = [number * chunk.shape[axis] if it == axis else 0 for it in range(value.ndim)]
            self.index.add_chunk(key, value.shape, tuple(offsets), chunk.contiguous())

    def pair(self, prefix, height, width, halves=False):
        """Returns the update. With `halves`, every rank's first half of B is saved before any second half."""
        a, b = 0.2 * torch.randn(RANK, width), 0.2 * torch.randn(height, RANK)
        self.save(f"{prefix}linear_in.weight", a, self.tp, axis=int(bool(re.search("linear_(proj|fc2)", prefix))))
        self.save(f"{prefix}linear_out.weight", b, 2 * self.tp if halves else self.tp)
        return ALPHA / RANK * b @ a

    def check(self, tmp_path):
        self.index.close()
        base = write_torch_dist(tmp_path / "base", self.args, self.values)
        by_hand = write_torch_dist(tmp_path / "sum", self.args, self.merged)
        found = hf_tensors(base, tmp_path / "out", lora=self.folder, dtype="float32")
        assert_close(found, hf_tensors(by_hand, tmp_path / "expected", dtype="float32"))
        peft = export(self.folder, tmp_path / "peft", format="hf", dtype="float32").out
        plain = load_model(export(base, tmp_path / "plain", format="hf", dtype="float32").out)
        with torch.no_grad():
            expected = load_model(tmp_path / "expected")(IDS).logits
            assert_close(PeftModel.from_pretrained(plain, peft)(IDS).logits, expected, rtol=1e-3, atol=1e-3)


def regrouped(value, outer, inner):
    return value.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)


def write_dora(saver, pattern):
    for name, module in saver.linears(pattern):
        weight, gated = saver.merged[name], "fc1" in name
        weight += saver.pair(f"{module}adapter.", *weight.shape, halves=gated)
        lengths = torch.rand(len(weight)) + 0.5
        weight *= (lengths / weight.norm(dim=1))[:, None]
        saver.save(f"{module}adapter.weight_magnitude", regrouped(lengths, 2, saver.tp) if gated else lengths, saver.tp)


@pytest.mark.parametrize(("tp", "modules"), [(1, "qkv|proj|fc1|fc2"), (2, "qkv|fc1")])
def test_dora(tp, modules, tmp_path):
    saver = Saver(tmp_path / "lora", DENSE, "dora.DoRA", tp)
    write_dora(saver, rf"linear_({modules})\.weight")
    saver.check(tmp_path)


def test_dora_whose_ranks_each_had_their_own_lengths_is_refused(tmp_path):
    saver = Saver(tmp_path / "lora", DENSE, "dora.DoRA", tp=2)
    write_dora(saver, r"linear_proj\.weight")
    saver.index.close()
    assert_refused(saver.folder, tmp_path / "out", "linear_proj", "Under TP", options=["--format", "hf"])


def write_canonical(saver, groups):
    """Each of `groups` slices of the output has its share of Q, then of K, then of V."""
    queries = saver.args["num_attention_heads"] * saver.args["kv_channels"]
    for name, module in saver.linears(r"linear_qkv\.weight"):
        height, width = saver.merged[name].shape
        heights = {"q": queries, "k": (height - queries) // 2, "v": (height - queries) // 2}
        updates = [saver.pair(f"{module}adapter.adapter_{it}.", heights[it], width) for it in heights]
        saver.merged[name] += torch.cat([update.unflatten(0, (groups, -1)) for update in updates], 1).flatten(0, 1)
    for name, module in saver.linears(r"linear_fc1\.weight"):
        for branch, rows in zip(("gate", "up"), saver.merged[name].chunk(2), strict=True):
            rows += regrouped(saver.pair(f"{module}adapter.adapter_{branch}.", *rows.shape, halves=True), 2, saver.tp)


@pytest.mark.parametrize("tp", [1, 2])
def test_canonical_lora(tp, tmp_path):
    saver = Saver(tmp_path / "lora", DENSE, "canonical_lora.CanonicalLoRA", tp, normalize_moe_lora=False)
    write_canonical(saver, DENSE["num_query_groups"])
    saver.check(tmp_path)


def test_canonical_lora_of_a_bridge_that_leaves_the_order_open_is_refused(tmp_path):
    saver = Saver(tmp_path / "lora", DENSE, "canonical_lora.CanonicalLoRA")
    write_canonical(saver, groups=1)
    saver.index.close()
    assert_refused(saver.folder, tmp_path / "out", "normalize_moe_lora", options=["--format", "hf"])


@pytest.mark.parametrize("tp", [1, 2])
def test_nemos_canonical_lora_keeps_the_order_that_it_was_trained_in(tp, tmp_path):
    (context := tmp_path / "lora/context").mkdir(parents=True)
    saver = Saver(tmp_path / "lora/weights", DENSE, "canonical_lora.CanonicalLoRA", tp)
    (saver.folder / "run_config.yaml").unlink()
    config = bridge_config(DENSE)["model"]["transformer"] | {"share_embeddings_and_output_weights": False}
    document = {
        "_target_": "nemo.collections.llm.gpt.model.llama.LlamaModel",
        "config": config | {"_target_": "nemo.collections.llm.gpt.model.llama.LlamaConfig"},
        "model_transform": {"_target_": "nemo.collections.llm.peft.CanonicalLoRA", "dim": RANK, "alpha": ALPHA},
    }
    (context / "model.yaml").write_text(yaml.safe_dump(document))
    saver.folder = context.parent
    write_canonical(saver, groups=tp)
    saver.check(tmp_path)


@pytest.mark.parametrize("shared", [True, False])
def test_routed_experts(shared, tmp_path):
    saver, count, rank = Saver(tmp_path / "lora", SPARSE, "lora.LoRA"), SPARSE["num_experts"], 1
    for name, module in saver.linears(r"linear_qkv\.weight"):
        saver.merged[name] += saver.pair(f"{module}adapter.", *saver.merged[name].shape)
    for name, module in saver.linears(r"experts\.0\.linear_fc\d\.weight"):
        (height, width), axes = saver.merged[name].shape, () if shared else (count,)
        a, b = 0.2 * torch.randn(*axes, rank, width), 0.2 * torch.randn(*axes, height, rank)
        for side, matrix in (("in", a), ("out", b)):
            key = module.replace("experts.0.", "experts.experts.") + f"adapter.linear_{side}.weight"
            saver.save(key, matrix, 1 if shared else count)
        for expert, update in enumerate((ALPHA / rank * b @ a).expand(count, -1, -1)):
            saver.merged[name.replace("experts.0.", f"experts.{expert}.")] += update
    saver.check(tmp_path)
