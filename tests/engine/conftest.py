import pytest

from tests.engine.standins import Machine


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    return Machine(tmp_path_factory.mktemp("machine"), monkeypatch)
