"""steps.json: which steps of `export` are finished, and for what content."""

import re
from typing import Literal

import msgspec

from trtllm_export.base.errors import ExportError
from trtllm_export.output.manifest import MANIFEST_NAME, inventory_of_export
from trtllm_export.output.places import write_whole
from trtllm_export.output.records import fingerprint, is_cut, records_of, walk
from trtllm_export.sources.export_folder import STEPS_NAME
from trtllm_export.storage.documents import json_bytes, read_json, typed
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.places import Place, entry_at, inside

_LOG = re.compile(r"\.(log|out|err)$|\.tfevents\.")  # which may grow while a model lies finished beside it


class Steps(msgspec.Struct):
    """Digests. The build's is in the engine's own record. Losing this one costs only time."""

    format_version: Literal[1] = 1
    converted: str = ""  # the inputs of a conversion that calibrates or merges
    checkpoint: str = ""  # the checksums of its result
    verified: str = ""  # those, and the original
    loss: str | None = None  # that the verification found, in words


def read_steps(out: Place) -> Steps:
    path = entry_at(inside(out, STEPS_NAME))
    if not isinstance(path, File) or is_cut(path):
        return Steps()
    document = read_json(path)
    if "converted" not in document:
        raise ExportError(f"{path} is not this command's record", "Move it away, or choose another -o.")
    return typed(document, Steps, f"{path} cannot be read by this release", "Delete it, and run again.")


def write_steps(out: Place, steps: Steps) -> None:
    if steps != read_steps(out):
        write_whole(inside(out, STEPS_NAME), json_bytes(msgspec.to_builtins(steps)))


def export_digest(export: Place) -> str:
    """Of the checksums in its export.json. Empty if there are none."""
    inventory = inventory_of_export(export)
    return fingerprint(sorted(inventory.files.items())) if inventory and inventory.files else ""


def folder_digest(folder: Folder, only: str = "") -> str:
    """Of every file, or of those at a name `only`. An export.json says where a source lay, so it is left out."""
    files = {path: file for path, file in walk(folder) if path != MANIFEST_NAME and not _LOG.search(path)}
    if only:
        files = {path: file for path, file in files.items() if only in path.split("/")}
    return fingerprint([path.replace(only, "") for path in files], records_of(list(files.values())))
