import functools
import json
import shutil

import pytest
from click.testing import CliRunner

import trtllm_export
from tests.engine.standins import Machine
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2, SAMPLES
from trtllm_export.cli import cli

RECIPES = {
    "llama": (LLAMA_NEMO1, {"dtype": "bfloat16"}),
    "tp2": (LLAMA_NEMO1, {"dtype": "bfloat16", "tp": 2}),
    "windowed": (LLAMA_NEMO1, {"dtype": "float32", "sliding_window": 4}),
    "chat": (LLAMA_NEMO2, {}),
    "hf": (LLAMA_NEMO2, {"format": "hf"}),
    "t5": (next((SAMPLES / "t5").glob("*.nemo")), {"dtype": "float32"}),
    "adapter": (SAMPLES / "llama2/lora.nemo", {"format": "hf"}),
}


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    return Machine(tmp_path_factory.mktemp("machine"), monkeypatch)


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """The export of that name. Tests share it, and must not change it."""

    @functools.cache
    def export(name):
        source, options = RECIPES[name]
        trtllm_export.convert(source, out := tmp_path_factory.mktemp("converted") / name, **options)
        return out

    return export


@pytest.fixture
def edited(converted, tmp_path):
    """A copy of an export, as another tool might have written it, with fields of its config replaced."""

    def copy(name, **fields):
        folder = shutil.copytree(converted(name), tmp_path / "edited")
        (folder / "export.json").unlink()
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | fields))
        return folder

    return copy


@pytest.fixture
def engine(machine, converted, tmp_path):
    def build(name, folder="engine", **options):
        return trtllm_export.build(converted(name), tmp_path / folder, **options).path

    return build


@pytest.fixture
def command():
    return lambda *words, stdin=None: CliRunner().invoke(cli, list(map(str, words)), stdin, catch_exceptions=False)
