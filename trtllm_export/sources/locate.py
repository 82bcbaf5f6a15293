"""From whatever path a person passes to the checkpoint that they mean."""

import os
import re
from pathlib import Path

from trtllm_export.base.arguments import STANDARD_INPUT, is_store_url, normalised_path
from trtllm_export.base.errors import ExportError, listing
from trtllm_export.base.options import PathArg
from trtllm_export.sources import hub
from trtllm_export.sources.hf.peft_folder import Peft
from trtllm_export.sources.kinds import KINDS
from trtllm_export.sources.megatron.lightning import Lightning
from trtllm_export.sources.megatron.lm_rank_files import LM_RANK_FILE, LM_RANK_FOLDER
from trtllm_export.sources.megatron.rank_files import RANK_FOLDER
from trtllm_export.sources.runs import Location, choose_checkpoint, kind_of
from trtllm_export.storage.archive import open_archive
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.places import Place, as_place, entry_at, folder_at, split_place
from trtllm_export.storage.torch_zip import ZIP_MAGIC

_PARTS = re.compile(
    r"weights|context|model_weights(\.ckpt)?|model(_config)?\.yaml|run_config\.yaml|config\.json|model\.safetensors"
    r"|adapter_config\.json|adapter_model\.(safetensors|bin)"
    rf"|policy|{LM_RANK_FILE}|{RANK_FOLDER.pattern}|{LM_RANK_FOLDER.pattern}"
)
_EXPECTED = "Pass a .nemo file, a checkpoint folder, a URL such as s3://bucket/model, or a hub name."


def canonical_name(source: PathArg) -> str:
    """What names the same source from any working directory."""
    text = os.fspath(source)
    if is_store_url(text):
        return text.rstrip("/")
    is_no_path = text == STANDARD_INPUT or (not os.path.exists(text) and hub.is_hub_name(text))
    return text if is_no_path else os.path.abspath(os.path.expanduser(text))


def locate(source: PathArg, scratch: Path | None = None) -> Location:
    text = os.fspath(normalised_path("source", source))
    if not os.path.lexists(text) and hub.is_hub_name(text) and not os.path.isdir(text.removesuffix(".ckpt")):
        return _on_the_hub(text, scratch)
    place, entry = _existing(as_place(text))
    if not (isinstance(entry, Folder) and kind_of(entry)) and (whole := _whole_of(place)):
        return whole
    if root := _searchable(entry, scratch):
        return _search(root, scratch)
    if isinstance(place, Path):
        if place.is_symlink() and RANK_FOLDER.fullmatch(place.resolve().parent.name):
            place = place.resolve()  # a link to one rank's file stands for all the ranks
        place = Path(os.path.abspath(place))
    parent, name = split_place(place)
    above, parent_name = split_place(parent)
    return Location(Lightning, folder_at(above if RANK_FOLDER.fullmatch(parent_name) else parent), name)


def _on_the_hub(source: str, scratch: Path | None) -> Location:
    folder, name, commit = hub.open_repository(source)
    root = _searchable(folder.require(name, "Check its name."), scratch) if name else folder
    location = _search(root, scratch) if root else Location(Lightning, folder, name)
    return location._replace(commit=commit)


def _searchable(entry: File | Folder, scratch: Path | None) -> Folder | None:
    """None for a Lightning file."""
    if isinstance(entry, Folder):
        return entry
    if entry.peek(4) != ZIP_MAGIC:
        return open_archive(entry, scratch)
    if entry.label.endswith((".nemo", ".zip")):
        raise ExportError(f"{entry} is a zip file, not a tar archive", "Unpack it, and pass what is inside.")
    return None


def _existing(place: Place) -> tuple[Place, File | Folder]:
    if entry := entry_at(place):
        return place, entry
    is_link = isinstance(place, Path) and os.path.islink(place)
    # NeMo logs, and Lightning links to, NAME.ckpt for a checkpoint that is saved as the folder NAME.
    target = os.path.realpath(place) if is_link else str(place)
    if target.endswith(".ckpt") and isinstance(entry := entry_at(folder := target.removesuffix(".ckpt")), Folder):
        return as_place(folder), entry
    if isinstance(place, Path) and place.exists():  # raises if the cause is another, such as a missing permission
        raise ExportError(f"{place} is a pipe or a device, which cannot be read in place", "Save it as a file first.")
    if is_link:
        raise ExportError(f"{place} is a link to {os.readlink(place)}, which does not exist", _EXPECTED)
    raise ExportError(f"{place} does not exist", _EXPECTED)


def _whole_of(place: Place) -> Location | None:
    """The checkpoint of which `place` is a well-known part, such as weights/."""
    spellings: list[Place] = [Path(os.path.abspath(place)), place.resolve()] if isinstance(place, Path) else [place]
    for part in spellings:
        while _PARTS.fullmatch(split_place(part)[1]):
            part = split_place(part)[0]
            if kind := kind_of(folder := folder_at(part)):
                return Location(kind, folder)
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
    configs = listing(dict.fromkeys(kind.config_name for kind in KINDS if kind not in (Lightning, Peft)))
    return ExportError(
        f"{root} is not a NeMo or Hugging Face checkpoint",
        f"Expected {configs}, but it holds {listing(names, 'and', 6) or 'nothing'}.",
    )
