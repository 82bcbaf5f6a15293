import shutil
from functools import cache

import pytest

from tests.zoo import save_random_model
from trtllm_export import convert


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The Hugging Face folder of a tiny model, shared between tests."""

    @cache
    def make(name, dtype="bfloat16"):
        folder = tmp_path_factory.mktemp(name)
        save_random_model(name, folder, dtype)
        return folder

    return make


@pytest.fixture(scope="session")
def exported(original, tmp_path_factory):
    """An export of a tiny model, shared between tests."""

    @cache
    def make(name, **options):
        folder = tmp_path_factory.mktemp(name) / "export"
        convert(original(name), folder, **options)
        return folder

    return make


@pytest.fixture
def foreign(exported, tmp_path):
    """A copy to tamper with. As from another tool, it has no export.json whose checksums would give that away."""

    def make(name, **options):
        return shutil.copytree(
            exported(name, **options), tmp_path / "copy", ignore=shutil.ignore_patterns("export.json")
        )

    return make
