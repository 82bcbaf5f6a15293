"""Models and tokenizers on the Hugging Face hub. Only data files are fetched, into the hub's own cache."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trtllm_export.base.arguments import HUB_SCHEME
from trtllm_export.base.errors import ExportError

SCHEME = HUB_SCHEME
_FILE_SUFFIXES = (".nemo", ".ckpt", ".tar", ".gz", ".qnemo", ".json", ".model", ".txt")
_WANTED = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", "context/*", "weights/*"]
_UNWANTED = ["onnx/*", "original/*", "runs/*", "coreml/*"]


class Unavailable(Exception):
    """The message is a sentence for the user."""


def is_repository_name(name: str) -> bool:
    """org/name, or one of the old names without an owner, such as gpt2."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)) and not name.endswith(_FILE_SUFFIXES)


def is_hub_name(source: str) -> bool:
    """hf://org/name; or org/name, unless it reads like a path that was mistyped."""
    return source.startswith(SCHEME) or (is_repository_name(source) and not Path(source).parent.exists())


def download(source: str) -> Path:
    """org/name, hf://org/name, or hf://org/name/file.nemo."""
    from huggingface_hub import hf_hub_download, snapshot_download

    parts = source.removeprefix(SCHEME).strip("/").split("/")
    repository, name = "/".join(parts[:2]), "/".join(parts[2:])
    try:
        with _explained(repository):
            if name:
                return Path(hf_hub_download(repository, name))
            folder = Path(snapshot_download(repository, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
            if (folder / "config.json").exists() and not any(folder.glob("*.safetensors")):
                snapshot_download(repository, allow_patterns=["pytorch_model*.bin"])
    except Unavailable as error:
        summary = f"{source} is no local path, and could not be fetched from the Hugging Face hub"
        raise ExportError(summary, str(error)) from error
    if not (folder / "config.json").exists() and not (folder / "context").exists():
        raise ExportError(
            f"{source} holds no Hugging Face model", f"For a .nemo in it, pass hf://{repository}/FILE.nemo."
        )
    return folder


def download_files(repository: str, patterns: Sequence[str]) -> Path:
    """The folder that holds those of the files that the repository has. Raises Unavailable."""
    from huggingface_hub import snapshot_download

    with _explained(repository):
        return Path(snapshot_download(repository, allow_patterns=list(patterns)))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise Unavailable(f"{name} is gated: accept its terms on the hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Unavailable(f"The hub has no {name}. If it is private, run `hf auth login`.") from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise Unavailable(f"{name} is not in the cache, and the hub is offline or does not serve it.") from error
    except Exception as error:  # the client's versions use different HTTP libraries, and let their errors through
        raise Unavailable(f"{name} could not be fetched from the hub: {' '.join(str(error).split())}") from error
