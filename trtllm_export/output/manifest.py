"""export.json: what an export was made from, each file's checksum, and every judgement made for the user."""

from __future__ import annotations

import hashlib
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import ConvertOptions, PathArg, SourceOptions, TargetOptions, select
from trtllm_export.base.version import __version__
from trtllm_export.output.ownership import Inventory
from trtllm_export.output.records import Checksums, FileRecord, is_cut
from trtllm_export.storage.archive import open_in_place
from trtllm_export.storage.documents import json_bytes, read_json, typed
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.places import Place, inside

if TYPE_CHECKING:
    from trtllm_export.sources.checkpoint import Checkpoint
    from trtllm_export.targets.plan import Plan

MANIFEST_NAME = "export.json"
FORMAT_VERSION = 1
_PRODUCER = "trtllm-export"
_PATHS = ("tokenizer", "lora", "model_map", "calibration")


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    producer: str
    source: str
    source_commit: str | msgspec.UnsetType = msgspec.UNSET  # of a hub repository
    source_format: str
    model_type: str
    options: dict[str, Any]  # as keyword arguments of `convert`
    notes: list[str]
    ignored_tensors: dict[str, int]  # reason: how many
    fingerprint: str  # of all that decides the bytes, but for the values of the weights
    model_map_text: str | None = None  # so that `verify` has the table even after its file has moved
    files: dict[str, FileRecord] = {}


def describe_export(
    checkpoint: Checkpoint, plan: Plan, options: ConvertOptions, small_files: dict[str, bytes], notes: list[str]
) -> Manifest:
    """All but the files' checksums."""
    from trtllm_export.sources.locate import canonical_name

    given = (
        select(options, SourceOptions) | select(options, TargetOptions) | {"format": plan.format, "dtype": plan.dtype}
    )
    chosen: dict[str, Any] = {"tp": 1, "pp": 1, "ep": 1} | {name: value for name, value in given.items() if value}
    recorded = {name: canonical_name(value) if name in _PATHS else value for name, value in sorted(chosen.items())}
    producer = f"{_PRODUCER} {__version__}"
    placeless = {name: name in _PATHS or value for name, value in recorded.items()}
    model_map = options.get("model_map")
    table = File.at(Path(model_map)).read(limits.CONFIG_BYTES).decode(errors="replace") if model_map else None
    digest = hashlib.sha256(json_bytes([producer, placeless, table]))
    for data in small_files.values():
        digest.update(data)
    for file in plan.files:
        digest.update(file.layout[0])
    return Manifest(
        producer=producer,
        source=checkpoint.source,
        source_commit=checkpoint.commit or msgspec.UNSET,
        source_format=checkpoint.format,
        model_type=checkpoint.model_type,
        options=recorded,
        notes=notes,
        ignored_tensors=dict(Counter(checkpoint.weights.ignored.values())),
        fingerprint=digest.hexdigest()[:32],
        model_map_text=table,
    )


def encode_manifest(manifest: Manifest, files: dict[str, FileRecord]) -> bytes:
    return json_bytes(msgspec.to_builtins(msgspec.structs.replace(manifest, files=dict(sorted(files.items())))))


def read_manifest(export: PathArg) -> Manifest | None:
    """Of an export's folder or .nemo archive. None if it is not an export of ours."""
    return manifest_in(root) if (root := open_in_place(export)) else None


def manifest_in(root: Folder) -> Manifest | None:
    if (file := root.file(MANIFEST_NAME)) is None:
        return None
    if is_cut(file):
        raise ExportError(f"{file} is empty or cut", "Run the command that wrote it again, with --overwrite.")
    fields = read_json(file, limits.CONFIG_BYTES)
    if not str(fields.get("producer")).startswith(_PRODUCER):
        return None
    if fields.get("format_version") != FORMAT_VERSION:
        found = f"{file} has format version {fields.get('format_version')}"
        raise ExportError(f"{found}, but this release reads {FORMAT_VERSION}", "Upgrade trtllm-export.")
    return typed(fields, Manifest, f"{file} is damaged", "Remove the export and convert again.")


def inventory_of_export(export: Place) -> Inventory | None:
    if is_cut(inside(export, MANIFEST_NAME)):
        return Inventory(MANIFEST_NAME, None)
    manifest = read_manifest(export)
    return Inventory(MANIFEST_NAME, manifest.files) if manifest else None


def check_files(export: PathArg, manifest: Manifest) -> list[str]:
    """A sentence for each file that is not as it was written."""
    root, checksums = open_in_place(export), Checksums()
    problems = []
    for path, record in manifest.files.items():
        if difference := checksums.difference(root.file(path) if root else None, record):
            problems.append(f"{path} {difference}")
    return problems
