"""The hub by range, against a mock of it on loopback. Its client reads its settings once, so these are processes."""

import json
import os
from urllib.parse import unquote, urlsplit

import pytest

from benchmarks.s3 import HOST, Answer, Server
from tests.conversion.helpers import contents
from tests.support import LLAMA_NEMO1, run_cli
from trtllm_export import convert

COMMITS = {"main": "a" * 40, "refs/pr/1": "b" * 40}


class Hub:
    """One repository, org/name. A file's address redirects to its content, as on the real one."""

    def __init__(self, files):
        self.files, self.sent, self.commits, self.throttle = files, 0, set(), False
        self.is_mirror = False

    def __call__(self, request):
        path = unquote(urlsplit(request.path).path)
        if path.startswith("/api/models/org/name/tree/"):
            tree = [{"type": "file", "path": name, "size": len(data), "oid": ""} for name, data in self.files.items()]
            return Answer(200, {}, json.dumps(tree).encode())
        if path.startswith("/api/models/org/name"):
            if not (commit := COMMITS.get(path.partition("/revision/")[2] or "main")):
                return Answer(404, {"X-Error-Code": "RevisionNotFound"}, b"")
            siblings = [
                {"rfilename": name, "size": None if self.is_mirror else len(data)} for name, data in self.files.items()
            ]
            return Answer(200, {}, json.dumps({"id": "org/name", "sha": commit, "siblings": siblings}).encode())
        if path.startswith("/org/name/resolve/"):
            if self.throttle:
                self.throttle = False
                return Answer(429, {}, b"")
            commit, _, name = path.removeprefix("/org/name/resolve/").partition("/")
            self.commits.add(commit)
            return Answer(302, {"Location": f"/content/{name}?Signature=SECRET"}, b"")
        if not path.startswith("/content/"):
            return Answer(404, {"X-Error-Code": "RevisionNotFound"}, b"")
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        self.sent += last + 1 - first
        return Answer(206, {}, self.files[path.removeprefix("/content/")][first : last + 1])


@pytest.fixture
def folder(tmp_path):
    return convert(LLAMA_NEMO1, tmp_path / "folder", format="hf").out


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    mock = Hub(contents(folder, ["export.json"]) | {"nemo/model.nemo": LLAMA_NEMO1.read_bytes()})
    with Server(mock) as server:
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://{HOST}:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        yield mock


def test_inspect_fetches_no_weight(hub):
    result = run_cli("inspect", "org/name", "--no-tokenizer", "--json")
    assert json.loads(result.stdout)["model_type"] == "llama", result.stderr
    assert hub.sent < 10_000 < len(hub.files["model.safetensors"]) / 10
    assert "no such branch, tag or commit" in run_cli("inspect", "org/name@absent").stderr


@pytest.mark.parametrize(
    ("name", "revision"), [("org/name", "main"), ("hf://org/name@refs/pr/1/nemo/model.nemo", "refs/pr/1")]
)
def test_one_commit_is_read_and_recorded(name, revision, hub, folder, tmp_path):
    hub.throttle, hub.is_mirror = revision == "main", revision != "main"
    result = run_cli("convert", name, "-o", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    local = convert(folder if revision == "main" else LLAMA_NEMO1, tmp_path / "local").out
    assert contents(tmp_path / "out", ["export.json"]) == contents(local, ["export.json"])
    manifest = json.loads((tmp_path / "out/export.json").read_text())
    assert (manifest["source"], {manifest["source_commit"]}, hub.commits) == (name, *[{COMMITS[revision]}] * 2)
    assert not list((tmp_path / "home").rglob("*.safetensors"))
