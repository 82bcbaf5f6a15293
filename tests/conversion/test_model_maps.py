import re
from pathlib import Path

import pytest
import torch

from benchmarks.synthetic import Model
from tests.conversion.helpers import assert_refused, config_of, export, load_model, make
from tests.support import LLAMA_NEMO1
from trtllm_export.model.tables.loading import TABLE_FOLDER, built_in_architectures


def test_every_table_is_loaded():
    assert {path.stem for path in TABLE_FOLDER.glob("*.yaml")} == {
        "base",
        *(table.family for table in built_in_architectures()),
    }


def test_the_manuals_example_adds_a_family(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/model-maps.md").read_text()
    (tmp_path / "granite.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    source = make(tmp_path / "source", Model(head_size=16), config={"softmax_scale": 0.5})
    llama = load_model(export(source, tmp_path / "llama", format="hf", overrides={"softmax_scale": None}).out)
    for layer in llama.model.layers:
        layer.self_attn.scaling = 0.5
    out = export(source, tmp_path / "granite", format="hf", model_map=tmp_path / "granite.yaml").out
    assert config_of(out)["model_type"] == "granite"
    ids = torch.arange(20)[None]
    torch.testing.assert_close(load_model(out)(ids).logits, llama(ids).logits)


@pytest.mark.parametrize(
    ("table", "word"),
    [
        ("mine: {extends: lama}", "It extends lama"),
        ("mine: {extends: llama, role: {}}", "unknown field `role`"),
        ("mine: {extends: llama, roles: {attn.q: {split: diagonal}}}", "diagonal"),
        ("mine: {extends: llama, roles: {attn.q: {shape: [width, hidden]}}}", "width is no field"),
        ("mine: {extends: llama, roles: {attn.q: {shape: [norm, hidden]}}}", "norm is no size"),
        ("mine: {extends: llama, trtllm: {config: {a: $nothing}}}", "$nothing"),
        ("mine: {extends: llama, trtllm: {layouts: {mlp.fc1.*: reversed}}}", "mlp.fc1.*"),
        ("mine: {extends: llama, roles: {mlp.up: {trtllm: null}}}", "no trtllm name for mlp.up"),
        ("mine: {extends: llama, roles: {mlp.down: $drop}}", "linear_fc2.weight is stored"),
        ("mine: {extends: llama, roles: {mlp.down: {trtllm: mlp.fc.*}}}", "cannot share"),
        ("mine: {extends: llama, roles: {final_norm: {trtllm: transformer.vocab_embedding.*}}}", "cannot share"),
        ("mine: {extends: llama, trtllm: {config: {architecture: $drop}}}", "architecture"),
        ("mine: {extends: qwen2}", "qkv_bias = False"),
        ("mine: {extends: llama, trtllm: {layer: 'layers.{i}.'}}", "lacks {layer}"),
        ("mine: {extends: llama, roles: {attn.norm: {trtllm: /norm.*}}}", "two tensors the trtllm name norm.weight"),
        ("mine: {extends: llama, hf: {layouts: {model.norm.*: transposed}}}", "cannot be transposed"),
        ("mine: 3", "Expected a mapping"),
        ("version: 2", "format version 2"),
        ("version: 1", "no architecture"),
    ],
)
def test_a_faulty_table(table, word, tmp_path):
    (tmp_path / "mine.yaml").write_text(table)
    assert_refused(LLAMA_NEMO1, tmp_path / "out", word, options=["--model-map", tmp_path / "mine.yaml"])
