"""From whatever path a person passes to the checkpoint that they mean."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trtllm_export.errors import ExportError, listing
from trtllm_export.options import PathArg
from trtllm_export.sources import hub
from trtllm_export.storage.archive import open_archive
from trtllm_export.storage.files import DiskFolder, File, Folder
from trtllm_export.storage.torch_zip import ZIP_MAGIC

RANK_FOLDER = re.compile(r"(?:mp|tp)_rank_(\d{1,4})(?:_pp_rank_(\d{1,4}))?")
_MARKERS = {
    "model_config.yaml": "nemo1",
    "context/model.yaml": "nemo2",
    "run_config.yaml": "bridge",
    "config.json": "hf",
}
_PARTS = re.compile(
    r"weights|context|model_weights(\.ckpt)?|model(_config)?\.yaml|run_config\.yaml|config\.json|model\.safetensors"
    rf"|{RANK_FOLDER.pattern}"
)
_STEP = re.compile(r"(?:step[=_-]?|^iter_)(\d+)")
_SEARCH_DEPTH = 5  # results/name/version/checkpoints/checkpoint


class Location(NamedTuple):
    format: str
    folder: Folder
    name: str = ""  # of a Lightning checkpoint or an archive, within the folder or its rank folders
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}" if self.name else str(self.folder)


def canonical_name(source: PathArg) -> str:
    """What names the same source from any working directory."""
    text = os.fspath(source)
    return text if not os.path.exists(text) and hub.is_hub_name(text) else os.path.abspath(os.path.expanduser(text))


def locate(source: PathArg, scratch: Path | None = None) -> Location:
    path = Path(os.path.expanduser(source))
    if not path.exists():
        if not hub.is_hub_name(os.fspath(source)):
            raise ExportError(f"{path} does not exist", "Pass a .nemo file, a checkpoint folder or a hub name.")
        path = hub.download(os.fspath(source))
    if whole := _whole_of(path):
        return whole
    if path.is_dir():
        return _search(DiskFolder(path), scratch)
    file = File.at(path)
    if file.peek(4) != ZIP_MAGIC:
        return _search(open_archive(file, scratch), scratch)
    if path.suffix in (".nemo", ".zip"):
        raise ExportError(f"{path} is a zip file, not a tar archive", "Unpack it, and pass what is inside.")
    parent = Path(os.path.abspath(path)).parent
    return Location("lightning", DiskFolder(parent.parent if RANK_FOLDER.fullmatch(parent.name) else parent), path.name)


def _format_of(folder: Folder) -> str | None:
    return next((format for marker, format in _MARKERS.items() if folder.file(marker)), None)


def _whole_of(path: Path) -> Location | None:
    """The checkpoint of which `path` is a well-known part, such as weights/."""
    if path.is_dir() and _format_of(DiskFolder(path)):
        return None
    for part in (Path(os.path.abspath(path)), path.resolve()):
        while _PARTS.fullmatch(part.name):
            part = part.parent
            if format := _format_of(DiskFolder(part)):
                return Location(format, DiskFolder(part))
    return None


def _search(root: Folder, scratch: Path | None) -> Location:
    found = list(_candidates(root, None, 0))
    if not found:
        raise _nothing_in(root)
    location = found[0][1] if len(found) == 1 else _latest(root, found)
    if location.format == "archive":
        inner = _search(open_archive(location.folder.require(location.name), scratch), scratch)
        location = inner._replace(notes=location.notes)
    return location


def _candidates(folder: Folder, parent: Folder | None, depth: int) -> Iterator[tuple[str, Location]]:
    """Each with the folder that holds it."""
    if format := _format_of(folder):
        yield str(parent), Location(format, folder)
        return
    names = [name for name in folder.names() if not name.startswith(".")]
    if "common.pt" in names and "metadata.json" in names:  # a distributed training checkpoint of NeMo 1
        if not folder.label.endswith("weights"):
            yield str(parent), Location("lightning", folder)
        return
    ranks = [name for name in names if RANK_FOLDER.fullmatch(name)]
    first_rank = folder.folder(ranks[0]) if ranks else None
    for name in [*names, *(first_rank.names() if first_rank else ())]:
        if name in ranks or f"{name.removesuffix('.ckpt')}-unfinished" in names or "-EMA" in name:
            continue
        if inner := folder.folder(name):
            if depth < _SEARCH_DEPTH:
                yield from _candidates(inner, folder, depth + 1)
        elif name.endswith(".ckpt") and name != "model_weights.ckpt":
            yield str(folder), Location("lightning", folder, name)
        elif name.endswith(".nemo") and isinstance(folder, DiskFolder):
            yield str(folder), Location("archive", folder, name)


def _latest(root: Folder, found: list[tuple[str, Location]]) -> Location:
    """Of one training run's checkpoints, the one with the highest step."""
    steps = {}
    for holder, location in found:
        name = str(location).rpartition("/")[2]
        if step := _STEP.search(name):
            steps[holder, int(step[1]), "-last" in name, name] = location
    if len({holder for holder, *_ in steps}) != 1:
        names = (str(location).removeprefix(f"{root}/") for _, location in found)
        raise ExportError(f"{root} holds {len(found)} checkpoints", f"Pass one of them: {listing(names, most=6)}.")
    # Bridge names the last iteration whose save was finished.
    if (tracker := root.file("latest_checkpointed_iteration.txt")) and (text := tracker.peek(32).strip()).isdigit():
        steps = {key: location for key, location in steps.items() if key[1] <= int(text)} or steps
    latest = steps[max(steps)]
    return latest._replace(notes=(f"Of the {len(found)} checkpoints in {root}, the latest is used: {latest}.",))


def _nothing_in(root: Folder) -> ExportError:
    names = root.names()
    if {"weights", "model_weights", "model_weights.ckpt", ".metadata"} & set(names):
        wanted = "context/model.yaml" if "weights" in names else "model_config.yaml or context/model.yaml"
        return ExportError(f"{root} has weights but no config", f"Expected {wanted}. Copy the whole checkpoint again.")
    return ExportError(
        f"{root} is not a NeMo or Hugging Face checkpoint",
        f"Expected {listing(_MARKERS)}, but it holds {listing(names, 'and', 6) or 'nothing'}.",
    )
