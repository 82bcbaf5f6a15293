import re
from pathlib import Path
from typing import get_args

import pytest
import torch
import yaml

from tests import zoo
from tests.conversion.helpers import assert_refused, config_of, load_model
from tests.support import LLAMA_NEMO1
from trtllm_export import convert, verify
from trtllm_export.model.tables.checks import problems_in
from trtllm_export.model.tables.loading import TABLE_FOLDER, built_in_architectures
from trtllm_export.model.tables.schema import Architecture, Layout, Role, Target
from trtllm_export.storage.documents import read_yaml
from trtllm_export.storage.files import File

MANUAL = (Path(__file__).parents[2] / "docs/model-maps.md").read_text()


def test_the_shipped_tables_pass_the_checks_of_a_users():
    for path in TABLE_FOLDER.glob("*.yaml"):
        assert read_yaml(File.at(path)) == yaml.safe_load(path.read_text())
    assert [problem for table in built_in_architectures() for problem in problems_in(table)] == []


def test_every_table_is_loaded():
    assert {path.stem for path in TABLE_FOLDER.glob("*.yaml")} == {
        "base",
        *(table.family for table in built_in_architectures()),
    }


def test_the_manuals_example_adds_a_family(tmp_path, monkeypatch):
    table, original = tmp_path / "arcee.yaml", tmp_path / "original"
    table.write_text(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    monkeypatch.setitem(zoo.MODELS, "arcee", ("arcee", zoo.SIZES))
    model = zoo.save_random_model("arcee", original)
    source = convert(original, tmp_path / "model.nemo", format="nemo", model_map=table).out
    out = convert(source, tmp_path / "afm", format="hf", model_map=table).out
    assert config_of(out)["model_type"] == "arcee"
    ids = torch.arange(20)[None]
    torch.testing.assert_close(load_model(out)(ids).logits, model(ids).logits)
    assert verify(out, original).passed
    assert_refused(source, tmp_path / "ranks", "states no `trtllm` form", options=["--model-map", table])


def test_the_manual_lists_every_key_and_layout():
    keys = {name for struct in (Architecture, Role, Target) for name in struct.__struct_fields__}
    filled_by_the_loader = {"name", "family", "class_roles"}
    assert [name for name in {*keys, *get_args(Layout)} - filled_by_the_loader if f"`{name}`" not in MANUAL] == []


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


def test_only_a_hugging_face_source_falls_back_to_the_built_in_tables(tmp_path):
    table = tmp_path / "mine.yaml"
    table.write_text("mine: {extends: gemma, hf: {config: {architectures: [MineForCausalLM], model_type: mine}}}")
    folder, ranks = (convert(LLAMA_NEMO1, tmp_path / format, format=format).out for format in ("hf", "trtllm"))
    assert convert(folder, tmp_path / "out", model_map=table, dry_run=True).checkpoint.model_type == "llama"
    for source in (LLAMA_NEMO1, ranks):
        assert_refused(source, tmp_path / "out", "matches no mapping table", options=["--model-map", table])
