"""Sources on the Hugging Face hub. Only data files are fetched, into the hub's own cache."""

import re
from pathlib import Path

from trtllm_export.errors import ExportError

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WANTED = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", "context/*", "weights/*"]
_UNWANTED = ["onnx/*", "original/*", "runs/*", "coreml/*"]


def is_hub_name(source: str) -> bool:
    """org/name, unless it reads like a path that was mistyped."""
    if source.startswith("hf://"):
        return True
    plausible = _NAME.fullmatch(source) and not source.endswith((".nemo", ".ckpt", ".tar", ".gz", ".qnemo"))
    return bool(plausible) and not Path(source).parent.exists()


def download(source: str) -> Path:
    """org/name, hf://org/name, or hf://org/name/file.nemo."""
    from huggingface_hub import hf_hub_download, snapshot_download

    parts = source.removeprefix("hf://").strip("/").split("/")
    repository, name = "/".join(parts[:2]), "/".join(parts[2:])
    try:
        if name:
            return Path(hf_hub_download(repository, name))
        folder = Path(snapshot_download(repository, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
    except Exception as error:  # the client's errors have no common base, and differ between its releases
        raise ExportError(
            f"{source} is no local path, and could not be fetched from the Hugging Face hub",
            f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error).strip() else ''}",
            "Check the name. For a gated or private model, run `hf auth login` first.",
        ) from error
    if not (folder / "config.json").exists() and not (folder / "context").exists():
        raise ExportError(
            f"{source} holds no Hugging Face model", f"For a .nemo in it, pass hf://{repository}/FILE.nemo."
        )
    return folder
