"""Models and tokenizers on the Hugging Face hub. Only data files are fetched: by range, or into the hub's own cache."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from trtllm_export.base.arguments import HUB_SCHEME
from trtllm_export.base.errors import ExportError
from trtllm_export.storage.files import DiskFolder, File, Folder
from trtllm_export.storage.remote import RemoteBlob, RemoteFolder
from trtllm_export.storage.requests import StoreError

SCHEME = HUB_SCHEME
_FILE_SUFFIXES = (".nemo", ".ckpt", ".tar", ".gz", ".qnemo", ".json", ".model", ".txt")
_WANTED = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", "adapter_model.*", "context/*", "weights/*"]
_UNWANTED = ["onnx/*", "original/*", "runs/*", "coreml/*"]


class Unavailable(Exception):
    """The message is a sentence for the user."""


def is_repository_name(name: str) -> bool:
    """org/name, or one of the old names without an owner, such as gpt2."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)) and not name.endswith(_FILE_SUFFIXES)


def is_hub_name(source: str) -> bool:
    """hf://org/name; or org/name, with or without @revision, unless it reads like a path that was mistyped."""
    name = source.partition("@")[0]
    return source.startswith(SCHEME) or (is_repository_name(name) and not Path(name).parent.exists())


class _Address(NamedTuple):
    repository: str
    revision: str | None
    name: str  # of one file

    @staticmethod
    def of(source: str) -> "_Address":
        """[hf://]org/name[@revision][/file.nemo]. A revision such as refs/pr/1 is the only kind with slashes."""
        text = source.removeprefix(SCHEME).strip("/")
        match = re.fullmatch(r"([^/@]*(?:/[^/@]+)?)(?:@(refs/\w+/[^/]+|[^/]*))?/?(.*)", text, re.DOTALL)
        assert match
        if match[2] == "":
            raise ExportError(f"{source} has an empty revision", "If it comes from a variable, that is not set.")
        return _Address(match[1], match[2], match[3])


class _Repository:
    """A store that holds one commit. Files that the hub's cache has are read from there."""

    def __init__(self, name: str, commit: str, sizes: dict[str, int]) -> None:
        self.name, self.commit, self._sizes = name, commit, sizes

    def children(self, prefix: str) -> dict[str, File | None]:
        names = (key.removeprefix(prefix).partition("/") for key in self._sizes if key.startswith(prefix))
        return {name: None if is_folder else self._file(prefix + name) for name, is_folder, _ in names}

    def _file(self, key: str) -> File:
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(self.name, key, revision=self.commit), str):
            return File.at(Path(cached))
        return RemoteBlob(f"{SCHEME}{self.name}/{key}", self.commit, self._sizes[key], self, key).as_file()

    def fetch(self, blob: RemoteBlob, start: int, stop: int) -> memoryview:
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

        try:
            with _explained(self.name):
                answer = http_backoff(
                    "GET",
                    hf_hub_url(self.name, blob.key, revision=self.commit),
                    headers=build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"},
                    retry_on_status_codes=(429, 500, 502, 503, 504),
                    timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                )
                hf_raise_for_status(answer)
        except Unavailable as error:
            raise StoreError(f"{blob.path} could not be read", str(error)) from None
        return memoryview(answer.content)[slice(None) if answer.status_code == 206 else slice(start, stop)]

    def is_current(self, blob: RemoteBlob) -> bool:
        return True  # a commit never changes


def open_repository(source: str) -> tuple[Folder, str, str | None]:
    """The repository, the file in it that `source` names if any, and its commit. Nothing is downloaded."""
    address = _Address.of(source)
    try:
        repository = _listed(address)
    except Unavailable:
        return _from_the_cache(source, address)  # which serves when offline, and otherwise says what is wrong
    folder = RemoteFolder(SCHEME + address.repository, repository, "")
    if not address.name:
        _require_model(source, folder, address)
    return folder, address.name, repository.commit


def _listed(address: _Address) -> _Repository:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    api, name = HfApi(), address.repository
    with _explained(name):
        found = api.model_info(name, revision=address.revision, files_metadata=True)
        sizes = {file.rfilename: file.size for file in found.siblings or () if file.size is not None}
        if not sizes:  # some mirrors give sizes only in the tree
            tree = api.list_repo_tree(name, revision=found.sha, recursive=True)
            sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
    return _Repository(name, str(found.sha), sizes)


def _from_the_cache(source: str, address: _Address) -> tuple[Folder, str, str | None]:
    path = download(source)
    commit = next((part for part in path.parts if re.fullmatch("[0-9a-f]{40}", part)), None)
    return (DiskFolder(path.parent), path.name, commit) if address.name else (DiskFolder(path), "", commit)


def _require_model(source: str, folder: Folder, address: _Address) -> None:
    if not (folder.file("config.json") or folder.file("adapter_config.json") or folder.folder("context")):
        raise ExportError(
            f"{source} holds no Hugging Face model", f"For a .nemo in it, pass hf://{address.repository}/FILE.nemo."
        )


def download(source: str) -> Path:
    """Into the hub's cache, for what reads a model many times."""
    from huggingface_hub import hf_hub_download, snapshot_download

    repository, revision, name = address = _Address.of(source)
    try:
        with _explained(repository):
            if name:
                return Path(hf_hub_download(repository, name, revision=revision))
            folder = Path(
                snapshot_download(repository, revision=revision, allow_patterns=_WANTED, ignore_patterns=_UNWANTED)
            )
            if (folder / "config.json").exists() and not any(folder.glob("model*.safetensors")):
                snapshot_download(repository, revision=revision, allow_patterns=["pytorch_model*.bin"])
    except Unavailable as error:
        summary = f"{source} is no local path, and could not be fetched from the Hugging Face hub"
        raise ExportError(summary, str(error)) from error
    _require_model(source, DiskFolder(folder), address)
    return folder


def download_files(name: str, patterns: Sequence[str]) -> Path:
    """The folder that holds those of the files that the repository has. Raises Unavailable."""
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    with _explained(repository):
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns)))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise Unavailable(f"{name} is gated: accept its terms on the hub, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise Unavailable(f"{name} has no such branch, tag or commit.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Unavailable(f"The hub has no {name}. If it is private, run `hf auth login`.") from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise Unavailable(f"{name} is not in the cache, and the hub is offline or does not serve it.") from error
    except Exception as error:  # the client's versions use different HTTP libraries, and let their errors through
        cause = re.sub(r"\?\S+", "", " ".join(str(error).split()))  # the query of a redirect is a signature
        raise Unavailable(f"{name} could not be fetched from the hub: {cause}") from error
