"""Which checkpoint a folder means: itself, the only one inside it, or the latest of a training run."""

import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.sources.hf.folder import HuggingFace
from trtllm_export.sources.kinds import KINDS
from trtllm_export.sources.megatron.lightning import Lightning
from trtllm_export.sources.megatron.rank_files import RANK_FOLDER
from trtllm_export.sources.source import Source
from trtllm_export.storage.archive import ArchiveFolder, plain_archive
from trtllm_export.storage.files import DiskFolder, Folder
from trtllm_export.storage.torch_zip import TorchFile

_STEP = re.compile(r"(?:step[=_-]?|^iter_|^checkpoint-)(\d{1,18})")
# Hidden files, a logger's copies, the moving average that NeMo saves beside each checkpoint, and a save in progress.
_PASSED_OVER = re.compile(r"\..*|wandb|.*-EMA\b.*|tmp-checkpoint-\d+|tmp_step_\d+", re.DOTALL)
_OUR_RECORDS = ("export.json", "engine.json")
_SEARCH_DEPTH = 5  # results/name/version/checkpoints/checkpoint


class Location(NamedTuple):
    kind: type[Source] | None  # None for an archive, which has yet to be searched
    folder: Folder
    name: str = ""  # of a Lightning checkpoint or an archive, within the folder or its rank folders
    notes: tuple[str, ...] = ()
    commit: str | None = None  # of the hub repository

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}" if self.name else str(self.folder)


class _Candidate(NamedTuple):
    location: Location
    parts: tuple[str, ...]  # of its path from the root of the search

    def __str__(self) -> str:
        return "/".join(self.parts)


class _Run(NamedTuple):
    """What the paths of one run's checkpoints share, around the name that has the step."""

    holder: str
    inside: str


class _Save(NamedTuple):
    """A candidate's place in a training run. Of two with one step, `-last` is the later."""

    step: int
    is_last: bool
    name: str


def kind_of(folder: Folder) -> type[Source] | None:
    return next((kind for kind in KINDS if kind.detect(folder)), None)


def choose_checkpoint(root: Folder) -> Location | None:
    found = sorted(_walk(root), key=lambda candidate: candidate.parts)
    if not found:  # if the root has a config, its reader says which weights are missing
        kind = kind_of(root)
        return Location(kind, root) if kind else None
    if len(found) > 1:
        found = [candidate for candidate in found if not _is_export(candidate.location)] or found
    if len(found) > 1:
        return _latest(root, found)
    only = found[0]
    if only.parts and kind_of(root):
        return only.location._replace(notes=(f"{root} has a config but no weights, so {only.location} is used.",))
    return only.location


def holds_only_exports(root: Folder) -> bool:
    return all(candidate.parts and _is_export(candidate.location) for candidate in _walk(root))


def _walk(root: Folder) -> Iterator[_Candidate]:
    """Each checkpoint once. Links come last, so that one such as `latest` gives way to the name that it leads to."""
    pending: deque[tuple[Folder, str, tuple[str, ...]]] = deque([(root, "", ())])  # a folder, or a file in it
    seen: set[str] = set()
    while pending:
        folder, name, parts = pending.popleft()
        if (path := _disk_path(folder, name)) is not None:
            real = path.resolve()
            if str(real) in seen or (parts and _is_unwanted(real, root)):
                continue
            seen.add(str(real))
        if name:
            yield _Candidate(Location(None if name.endswith(".nemo") else Lightning, folder, name), parts)
            continue
        names = folder.names()
        if kind := next((kind for kind in KINDS if kind.detect_whole(folder, names)), None):
            yield _Candidate(Location(kind, folder), parts)
        elif len(parts) <= _SEARCH_DEPTH and not {"common.pt", ".incomplete"} & set(names):
            for child, inner in _children(folder, names):
                entry = (inner, "", (*parts, child)) if inner else (folder, child, (*parts, child))
                is_link = isinstance(folder, DiskFolder) and (folder.path / child).is_symlink()
                (pending.append if is_link else pending.appendleft)(entry)


def _disk_path(folder: Folder, name: str) -> Path | None:
    if not isinstance(folder, DiskFolder):
        return None
    if not name or os.path.exists(folder.path / name):
        return folder.path / name
    return folder.path / next(filter(RANK_FOLDER.fullmatch, folder.names()), "") / name


def _is_unwanted(real: Path, root: Folder) -> bool:
    """What a link may lead to: a folder above the run, a save that never finished, or what may not be read."""
    assert isinstance(root, DiskFolder)
    holder = real.parent.parent if RANK_FOLDER.fullmatch(real.parent.name) else real.parent
    unfinished = os.path.exists(holder / _unfinished_marker(real.name))
    return unfinished or root.path.resolve().is_relative_to(real) or not os.access(real, os.R_OK)


def _unfinished_marker(name: str) -> str:
    """NeMo makes this file beside a checkpoint before it saves, and removes it afterwards."""
    return name.removesuffix(".nemo").removesuffix(".ckpt") + "-unfinished"


def _children(folder: Folder, names: list[str]) -> Iterator[tuple[str, Folder | None]]:
    """Folders to search, and with None the files that are checkpoints."""
    present = set(names)
    first_rank = folder.folder(next(filter(RANK_FOLDER.fullmatch, names), ""))
    for name in [*names, *(first_rank.names() if first_rank else ())]:
        if name == "value" and "policy" in present:  # NeMo-RL's critic
            continue
        if RANK_FOLDER.fullmatch(name) or _PASSED_OVER.fullmatch(name) or _unfinished_marker(name) in present:
            continue
        is_archive = name.endswith(".nemo") and not isinstance(folder, ArchiveFolder)
        is_lightning = name.endswith(".ckpt") and name != "model_weights.ckpt"
        if inner := folder.folder(name):
            yield name, inner
        elif (is_archive or is_lightning) and (folder.file(name) or (first_rank and first_rank.file(name))):
            yield name, None


def _is_export(location: Location) -> bool:
    folder: Folder | None = location.folder
    if location.kind is None:
        folder = plain_archive(file) if (file := location.folder.file(location.name)) else None
    elif location.name:
        return False
    return folder is not None and any(map(folder.file, _OUR_RECORDS))


def _latest(root: Folder, found: list[_Candidate]) -> Location:
    """Of one training run's finished checkpoints, the one with the highest step."""
    runs, stepless = _sort_into_runs(found)
    for candidate in stepless:  # Megatron's tracker may name release/ in place of an iteration
        holder = "/".join(candidate.parts[:-1])
        is_only_run = all(other.parts[:-1] == candidate.parts[:-1] for other in found)
        if is_only_run and candidate.parts[-1] == _tracked(root.folder(holder) or root) == "release":
            return candidate.location._replace(notes=(f"Of the {len(found)} checkpoints in {root}, release is used.",))
    # NeMo begins each name with the experiment's: llama--val_loss=1.2-step=100.
    experiments = {save.name.partition("--")[0] for saves in runs.values() for save in saves if "--" in save.name}
    if not runs:
        raise _ambiguous(root, found, "Their names give no step, so none is the latest.")
    if len(runs) > 1 or len(experiments) > 1:
        raise _ambiguous(root, found, "They belong to several runs.")
    [(run, saves)] = runs.items()
    latest = saves[max(_finished(saves, root.folder(run.holder) or root) or saves)]
    # A script around Hugging Face's Trainer saves its result under a name of its own, after the last checkpoint.
    if latest.kind is HuggingFace and (results := [it for it in stepless if it.location.kind is HuggingFace]):
        finals = [other.location for other in results if re.search(r"(^|[_-])final($|[_-])", other.parts[-1])]
        if len(finals) != 1:
            raise _ambiguous(root, found, f"{results[0]} has no step in its name, and may be the latest.")
        return finals[0]._replace(notes=(f"Of the {len(found)} checkpoints in {root}, {finals[0]} is used.",))
    note = f"Of the {len(found)} checkpoints in {root}, the latest is used: {latest}."
    if stepless:
        note += f" The step of {listing(stepless, 'and', 3)} is not known; pass it yourself if you mean it."
    return latest._replace(notes=(note,))


def _ambiguous(root: Folder, found: list[_Candidate], cause: str) -> ExportError:
    return ExportError(f"{root} holds {len(found)} checkpoints", f"{cause} Pass one of them: {listing(found, most=6)}.")


def _sort_into_runs(found: list[_Candidate]) -> tuple[dict[_Run, dict[_Save, Location]], list[_Candidate]]:
    """Also gives the candidates whose step is not known."""
    runs: dict[_Run, dict[_Save, Location]] = {}
    stepless = []
    for candidate in found:
        location, parts = candidate
        steps = [(at, int(match[1])) for at, part in enumerate(parts) if (match := _STEP.search(part))]
        if not steps and (step := _step_of_last(location)) is not None:
            steps = [(len(parts) - 1, step)]
        if steps:
            # Within each of NeMo-RL's steps, Bridge saves iteration 0.
            at, step = steps[-2 if len(steps) > 1 and parts[-3:-1] == ("policy", "weights") else -1]
            run = _Run("/".join(parts[:at]), "/".join(parts[at + 1 :]))
            runs.setdefault(run, {})[_Save(step, "last" in parts[at], parts[at])] = location
        else:
            stepless.append(candidate)
    return runs, stepless


def _step_of_last(location: Location) -> int | None:
    """Lightning's last.ckpt can be later than the best few that it keeps, and only its content has its step."""
    if re.fullmatch(r"last(-v\d+)?\.ckpt", location.name) and (file := location.folder.file(location.name)):
        saved = TorchFile(file).value
        if isinstance(saved, dict) and isinstance(step := saved.get("global_step"), int):
            return step
    return None


def _tracked(holder: Folder) -> str:
    """Megatron-LM and Bridge name the last iteration whose save was finished."""
    tracker = holder.file("latest_checkpointed_iteration.txt")
    return tracker.peek(32).decode("ascii", "replace").strip() if tracker else ""


def _finished(saves: dict[_Save, Location], holder: Folder) -> list[_Save]:
    if (text := _tracked(holder)).isdigit():
        return [save for save in saves if save.step <= int(text)]
    # Hugging Face's Trainer writes its state last.
    return [save for save, location in saves.items() if location.folder.file("trainer_state.json")]
