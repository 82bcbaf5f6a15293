"""Tables for families that only Hugging Face has: they work there, and fail closed everywhere else."""

import pytest
import yaml

from tests import zoo
from tests.conversion.helpers import assert_refused, invoke, load_model
from tests.settings.differential import logits_of, same
from tests.support import SAMPLES

TABLES = yaml.safe_load((SAMPLES / "maps/new_families.yaml").read_text())
CONFIGS = {
    "granite": zoo.MODELS["granite"][1],
    "ernie4_5": zoo.SIZES | {"head_dim": 16},
    "smollm3": zoo.SIZES | {"no_rope_layers": [1, 0, 1]},
    "olmo2": zoo.SIZES,
    "arcee": zoo.SIZES,
}


@pytest.fixture(params=CONFIGS)
def family(request, tmp_path, monkeypatch):
    monkeypatch.setitem(zoo.MODELS, "new", (request.param, CONFIGS[request.param]))
    return TABLES[request.param], zoo.save_random_model("new", tmp_path / "source")


def map_option(table, folder):
    (folder / "mine.yaml").write_text(yaml.safe_dump({"mine": table}))
    return ["--model-map", folder / "mine.yaml"]


def test_the_folder_is_right_and_verifies_with_no_further_option(family, tmp_path):
    table, model = family
    source, out = tmp_path / "source", tmp_path / "out"
    result = invoke("convert", source, "-o", out, "--format", "hf", *map_option(table, tmp_path))
    assert result.exit_code == 0, result.output
    assert same(logits_of(load_model(out)), logits_of(model))
    (tmp_path / "mine.yaml").unlink()
    result = invoke("verify", out, "--against", source)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("format", ["trtllm", "nemo"])
def test_no_other_target_is_inherited(family, format, tmp_path):
    options = ["--format", format, *map_option(family[0], tmp_path)]
    assert_refused(tmp_path / "source", tmp_path / "out.nemo", "Use --format hf", options=options)


def test_llamas_engine_cannot_be_claimed(family, tmp_path):
    options = map_option(family[0] | {"trtllm": {}}, tmp_path)
    assert_refused(tmp_path / "source", tmp_path / "out", "cannot express", options=options)


@pytest.mark.parametrize("format", ["trtllm", "nemo"])
def test_a_new_model_type_alone_closes_the_other_targets(format, tmp_path, monkeypatch):
    monkeypatch.setitem(zoo.MODELS, "new", ("smollm3", CONFIGS["smollm3"] | {"tie_word_embeddings": False}))
    zoo.save_random_model("new", tmp_path / "source")
    table = {"extends": "llama", "hf": {"config": {"model_type": "smollm3"}}}
    options = ["--format", format, *map_option(table, tmp_path)]
    assert_refused(tmp_path / "source", tmp_path / "out.nemo", f"states no `{format}` form", options=options)
