"""Model maps that were written for 0.1.0."""

import pytest

from benchmarks.synthetic import Model
from tests.conversion.helpers import assert_refused, config_of, contents, export, load_model, make
from tests.settings.differential import logits_of, same
from tests.support import SAMPLES
from tests.zoo import save_random_model
from trtllm_export import inspect

MAP = SAMPLES / "maps/version1.yaml"


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gemma3", "stablelm"])
def test_an_old_table_gives_what_the_shipped_one_does(name, tmp_path):
    source = tmp_path / "source"
    model = save_random_model(name, source, tokenizer=None)
    report = inspect(source, model_map=MAP)
    assert report.model_type == f"old_{name}"
    assert report.targets.keys() == {"trtllm", "hf", "nemo"}
    assert all((report.targets[it] is None) == (why is None) for it, why in inspect(source).targets.items())
    old, shipped = export(source, tmp_path / "old", tp=2, model_map=MAP), export(source, tmp_path / "shipped", tp=2)
    assert config_of(old.out) == config_of(shipped.out)
    assert contents(old.out, ["export.json", "config.json"]) == contents(shipped.out, ["export.json", "config.json"])
    assert same(
        logits_of(load_model(export(source, tmp_path / "hf", format="hf", model_map=MAP).out)), logits_of(model)
    )


def test_the_example_in_the_old_manual(tmp_path):
    source = make(tmp_path / "source", Model(head_size=16, vocab=96), config={"softmax_scale": 0.5})
    llama = load_model(export(source, tmp_path / "llama", format="hf", overrides={"softmax_scale": None}).out)
    for layer in llama.model.layers:
        layer.self_attn.scaling = 0.5
    out = export(source, tmp_path / "granite", format="hf", model_map=MAP).out
    assert config_of(out)["model_type"] == "granite"
    assert same(logits_of(load_model(out)), logits_of(llama))
    assert_refused(source, tmp_path / "ranks", "Use --format hf", options=["--no-tokenizer", "--model-map", MAP])
