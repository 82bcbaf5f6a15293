"""Each layout of a table, written and read back, against the same thing done longhand in torch."""

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from tests.conversion.helpers import export
from tests.zoo import save_random_model

LAYER = "model.layers.1."


def alternating(*matrices):
    return torch.stack(matrices, 1).flatten(0, 1)


def by_kv_head(*matrices):
    return torch.cat([matrix.unflatten(0, (2, -1)) for matrix in matrices], 1).flatten(0, 1)


def written_and_read_back(table, source, folder):
    """The tensors in the table's form. Read with the table and written with the shipped one, they are the source's."""
    model_map = folder / "mine.yaml"
    model_map.write_text(yaml.safe_dump({"mine": table}))
    neutral = export(source, folder / "a.nemo", format="nemo").out
    out = export(neutral, folder / "out", format="hf", model_map=model_map).out
    again = export(out, folder / "b.nemo", format="nemo", model_map=model_map).out
    back = export(again, folder / "back", format="hf").out
    found, original = (load_file(it / "model.safetensors") for it in (back, source))
    torch.testing.assert_close(found, original, rtol=0, atol=0)
    return load_file(out / "model.safetensors"), original


@pytest.fixture(params=[None, 1000], ids=["whole", "in bands"], autouse=True)
def bands(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("trtllm_export.stream.dividing.ASSEMBLY_BYTES", request.param)


JOINS = {
    "in_order": lambda gate, up: torch.cat([gate, up]),
    "reversed": lambda gate, up: torch.cat([up, gate]),
    "alternating": alternating,
    "reversed alternating": lambda gate, up: alternating(up, gate),
    "transposed": lambda gate, up: torch.cat([gate, up]).t(),
    "alternating transposed": lambda gate, up: alternating(gate, up).t(),
}


@pytest.mark.parametrize("layout", JOINS)
def test_gate_and_up_in_one_tensor(layout, tmp_path):
    save_random_model("llama with biases", tmp_path / "source", tokenizer=None)
    roles = {role: {"hf": "mlp.both.*"} for role in ("mlp.gate", "mlp.up")}
    table = {"extends": "llama", "roles": roles, "hf": {"layouts": {"mlp.both.*": layout.split()}}}
    written, original = written_and_read_back(table, tmp_path / "source", tmp_path)
    for parameter in ("weight", "bias"):
        pieces = (original[f"{LAYER}mlp.{name}_proj.{parameter}"] for name in ("gate", "up"))
        assert torch.equal(written[f"{LAYER}mlp.both.{parameter}"], JOINS[layout](*pieces))


@pytest.mark.parametrize("layout", ["in_order", "alternating transposed", "reversed"])
def test_experts_stacked_in_one_tensor(layout, tmp_path):
    save_random_model("mixtral", tmp_path / "source", tokenizer=None)
    roles = {"moe.gate": {"hf": "experts.both"}, "moe.up": {"hf": "experts.both"}, "moe.down": {"hf": "experts.down"}}
    layouts = {"experts.both": layout.split(), "experts.down": "transposed"}
    table = {"extends": "mixtral", "roles": roles, "hf": {"layouts": layouts}}
    written, original = written_and_read_back(table, tmp_path / "source", tmp_path)
    gate, down, up = (
        [original[f"{LAYER}block_sparse_moe.experts.{expert}.w{number}.weight"] for expert in range(4)]
        for number in (1, 2, 3)
    )
    assert torch.equal(written[f"{LAYER}experts.both"], torch.stack(list(map(JOINS[layout], gate, up))))
    assert torch.equal(written[f"{LAYER}experts.down"], torch.stack(down).transpose(1, 2))


@pytest.mark.parametrize("transposed", [False, True])
def test_q_k_and_v_by_kv_head(transposed, tmp_path):
    save_random_model("qwen2", tmp_path / "source", tokenizer=None)
    layout = ["by_kv_head", "transposed"] if transposed else "by_kv_head"
    roles = {f"attn.{letter}": {"hf": "qkv.*"} for letter in "qkv"}
    table = {"extends": "qwen2", "roles": roles, "hf": {"layouts": {"qkv.*": layout}}}
    written, original = written_and_read_back(table, tmp_path / "source", tmp_path)
    for parameter in ("weight", "bias"):
        expected = by_kv_head(*(original[f"{LAYER}self_attn.{letter}_proj.{parameter}"] for letter in "qkv"))
        assert torch.equal(written[f"{LAYER}qkv.{parameter}"], expected.t() if transposed else expected)


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [([1], (1,)), (["2*heads"], (8,)), (["hidden", 1, 4], (64, 1, 4)), ([1, "heads", 3, "head_size"], (1, 4, 3, 16))],
)
def test_pieces_of_any_rank_are_joined(shape, sizes, tmp_path):
    """The table reads the pieces by their second names, and writes them under their first, which they share."""
    source = tmp_path / "source"
    save_random_model("llama", source, tokenizer=None)
    generator = torch.Generator().manual_seed(0)
    names = [f"model.layers.{layer}.{piece}" for layer in range(3) for piece in "ab"]
    pieces = {name: torch.randn(sizes, generator=generator) for name in names}
    save_file(load_file(source / "model.safetensors") | pieces, source / "model.safetensors")
    roles = {piece: {"shape": shape, "hf": ["joined", piece]} for piece in "ab"}
    table = {"extends": "llama", "roles": roles, "hf": {"config": {"architectures": ["MineForCausalLM"]}}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"mine": table}))
    for name in ("joined", "joined again"):
        source = export(source, tmp_path / name, format="hf", model_map=tmp_path / "mine.yaml").out
        written = load_file(source / "model.safetensors")[f"{LAYER}joined"]
        assert torch.equal(written, torch.cat([pieces[f"{LAYER}a"], pieces[f"{LAYER}b"]]))
