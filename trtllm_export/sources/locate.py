"""From whatever path a person passes to the checkpoint that they mean."""

import os
import re
from pathlib import Path

from trtllm_export.base.arguments import STANDARD_INPUT, normalised_path
from trtllm_export.base.errors import ExportError, listing
from trtllm_export.base.options import PathArg
from trtllm_export.sources import hub
from trtllm_export.sources.kinds import KINDS
from trtllm_export.sources.megatron.lightning import Lightning
from trtllm_export.sources.megatron.rank_files import RANK_FOLDER
from trtllm_export.sources.runs import Location, choose_checkpoint, kind_of
from trtllm_export.storage.archive import open_archive
from trtllm_export.storage.files import DiskFolder, File, Folder
from trtllm_export.storage.torch_zip import ZIP_MAGIC

_PARTS = re.compile(
    r"weights|context|model_weights(\.ckpt)?|model(_config)?\.yaml|run_config\.yaml|config\.json|model\.safetensors"
    rf"|{RANK_FOLDER.pattern}"
)
_EXPECTED = "Pass a .nemo file, a checkpoint folder or a hub name."


def canonical_name(source: PathArg) -> str:
    """What names the same source from any working directory."""
    text = os.fspath(source)
    is_no_path = text == STANDARD_INPUT or (not os.path.exists(text) and hub.is_hub_name(text))
    return text if is_no_path else os.path.abspath(os.path.expanduser(text))


def locate(source: PathArg, scratch: Path | None = None) -> Location:
    path = _existing_path(os.fspath(normalised_path("source", source)))
    if whole := _whole_of(path):
        return whole
    if path.is_dir():
        return _search(DiskFolder(path), scratch)
    if not path.is_file():
        raise ExportError(f"{path} is a pipe or a device, which cannot be read in place", "Save it as a file first.")
    file = File.at(path)
    if file.peek(4) != ZIP_MAGIC:
        return _search(open_archive(file, scratch), scratch)
    if path.suffix in (".nemo", ".zip"):
        raise ExportError(f"{path} is a zip file, not a tar archive", "Unpack it, and pass what is inside.")
    if RANK_FOLDER.fullmatch(path.resolve().parent.name):  # a link to one rank's file stands for all the ranks
        path = path.resolve() if path.is_symlink() else path
    parent = Path(os.path.abspath(path)).parent
    return Location(Lightning, DiskFolder(parent.parent if RANK_FOLDER.fullmatch(parent.name) else parent), path.name)


def _existing_path(source: str) -> Path:
    if os.path.exists(source):
        return Path(source)
    # NeMo logs, and Lightning links to, NAME.ckpt for a checkpoint that is saved as the folder NAME.
    target = os.path.realpath(source) if os.path.islink(source) else source
    if target.endswith(".ckpt") and os.path.isdir(folder := target.removesuffix(".ckpt")):
        return Path(folder)
    if os.path.islink(source):
        raise ExportError(f"{source} is a link to {os.readlink(source)}, which does not exist", _EXPECTED)
    if hub.is_hub_name(source):
        return hub.download(source)
    if Path(source).exists():  # raises if the cause is another, such as a missing permission
        return Path(source)
    raise ExportError(f"{source} does not exist", _EXPECTED)


def _whole_of(path: Path) -> Location | None:
    """The checkpoint of which `path` is a well-known part, such as weights/."""
    if path.is_dir() and kind_of(DiskFolder(path)):
        return None
    for part in (Path(os.path.abspath(path)), path.resolve()):
        while _PARTS.fullmatch(part.name):
            part = part.parent
            if kind := kind_of(DiskFolder(part)):
                return Location(kind, DiskFolder(part))
    return None


def _search(root: Folder, scratch: Path | None) -> Location:
    location = choose_checkpoint(root)
    if location is None:
        raise _nothing_in(root)
    if location.kind is None:
        inner = _search(open_archive(location.folder.require(location.name), scratch), scratch)
        location = inner._replace(notes=location.notes)
    return location


def _nothing_in(root: Folder) -> ExportError:
    names = root.names()
    if {"weights", "model_weights", "model_weights.ckpt", ".metadata"} & set(names):
        wanted = "context/model.yaml" if "weights" in names else "model_config.yaml or context/model.yaml"
        return ExportError(f"{root} has weights but no config", f"Expected {wanted}. Copy the whole checkpoint again.")
    if markers := [name for name in names if name.endswith("-unfinished")]:
        return ExportError(f"{root} holds no finished checkpoint", f"{markers[0]} marks a save that never ended.")
    configs = listing(kind.config_name for kind in KINDS if kind is not Lightning)
    return ExportError(
        f"{root} is not a NeMo or Hugging Face checkpoint",
        f"Expected {configs}, but it holds {listing(names, 'and', 6) or 'nothing'}.",
    )
