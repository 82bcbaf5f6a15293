"""export.json: what an export was made from, each file's checksum, and every judgement made for the user."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from isal.isal_zlib import crc32

from trtllm_export import __version__, limits
from trtllm_export.errors import ExportError
from trtllm_export.options import ConvertOptions, PathArg, SourceOptions, TargetOptions, select
from trtllm_export.storage.archive import open_in_place
from trtllm_export.storage.checksums import file_crc
from trtllm_export.storage.documents import json_bytes, read_json
from trtllm_export.storage.files import File, path_parts
from trtllm_export.stream.staging import is_config

if TYPE_CHECKING:
    from trtllm_export.plan.plan import Plan
    from trtllm_export.sources.checkpoint import Checkpoint

MANIFEST_NAME = "export.json"
FORMAT_VERSION = 1
_PRODUCER = "trtllm-export"
_PATHS = ("tokenizer", "lora", "model_map", "calibration")


class FileRecord(msgspec.Struct):
    size: int
    crc32: str  # eight hexadecimal digits


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    producer: str
    source: str
    source_format: str
    model_type: str
    options: dict[str, Any]  # as keyword arguments of `convert`
    notes: list[str]
    ignored_tensors: dict[str, int]  # reason: how many
    fingerprint: str  # equal for jobs that would write the same bytes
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
    digest = hashlib.sha256(json_bytes([producer, checkpoint.source, recorded]))
    for stamp in (*_stamps(checkpoint, recorded.get("model_map")), *small_files.values()):
        digest.update(stamp)
    for file in plan.files:
        scales = [tensor.content for tensor in file.tensors.values() if type(tensor.content) is tuple]
        digest.update(file.layout[0] + repr(scales).encode())
    return Manifest(
        producer=producer,
        source=checkpoint.source,
        source_format=checkpoint.format,
        model_type=checkpoint.model_type,
        options=recorded,
        notes=notes,
        ignored_tensors=dict(Counter(checkpoint.weights.ignored.values())),
        fingerprint=digest.hexdigest()[:32],
    )


def _stamps(checkpoint: Checkpoint, model_map: str | None) -> list[bytes]:
    """A retrained model may differ in nothing but its weights, so the files' times stand for those."""
    paths = {file.origin for file in checkpoint.weights.files} | set(filter(None, [model_map]))
    return sorted(f"{status.st_size} {status.st_mtime_ns}".encode() for status in map(os.stat, paths))


def encode_manifest(manifest: Manifest) -> bytes:
    return json_bytes(msgspec.to_builtins(manifest))


def record_of(data: bytes) -> FileRecord:
    return FileRecord(len(data), f"{crc32(data):08x}")


def read_manifest(export: PathArg) -> Manifest | None:
    """Of an export's folder or .nemo archive. None if it is not an export of ours."""
    root = open_in_place(Path(export))
    if root is None or (file := root.file(MANIFEST_NAME)) is None:
        return None
    fields = read_json(file, limits.CONFIG_BYTES)
    if not str(fields.get("producer")).startswith(_PRODUCER):
        return None
    if fields.get("format_version") != FORMAT_VERSION:
        found = f"{file} has format version {fields.get('format_version')}"
        raise ExportError(f"{found}, but this release reads {FORMAT_VERSION}", "Upgrade trtllm-export.")
    try:
        return msgspec.convert(fields, Manifest)
    except msgspec.ValidationError as error:
        raise ExportError(f"{file} is damaged", f"{error}. Remove the export and convert again.") from error


def files_of_export(export: Path) -> list[str] | None:
    """Its own files, in the order in which to remove them; None if it is not an export of ours."""
    manifest = read_manifest(export)
    if manifest is None:
        return None
    paths = (path for path in manifest.files if path_parts(path))
    return [*sorted(paths, key=lambda path: not is_config(path)), MANIFEST_NAME]


def _differs(file: File | None, record: FileRecord) -> str | None:
    if file is None:
        return "is missing"
    if file.size != record.size:
        return f"has {file.size:,} bytes, but was written with {record.size:,}"
    found = f"{file_crc(file):08x}"
    return f"has the CRC-32 {found}, but was written with {record.crc32}" if found != record.crc32 else None


def matches(path: Path, record: FileRecord | None) -> bool:
    return record is not None and path.is_file() and not _differs(File.at(path), record)


def check_files(export: PathArg, manifest: Manifest) -> list[str]:
    """A sentence for each file that is not as it was written."""
    root = open_in_place(Path(export))
    found = ((path, _differs(root.file(path) if root else None, record)) for path, record in manifest.files.items())
    return [f"{path} {problem}" for path, problem in found if problem]
