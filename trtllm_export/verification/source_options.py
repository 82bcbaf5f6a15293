"""Opening the two sides of a verification, each with the options that are meant for it."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, cast

from trtllm_export.base.arguments import is_store_url
from trtllm_export.base.errors import ExportError, listing
from trtllm_export.base.options import PathArg, SourceOptions, select
from trtllm_export.output.manifest import Manifest, read_manifest
from trtllm_export.runtime.engines.folder import is_engine
from trtllm_export.runtime.opening import TOKENIZER_OPTIONS, local_path, weight_options
from trtllm_export.sources.locate import canonical_name
from trtllm_export.sources.trtllm.checkpoint import open_trtllm_checkpoint
from trtllm_export.storage.places import folder_at


def _format_of(location: PathArg) -> Literal["trtllm", "hf", "nemo"]:
    path = local_path(location)
    if is_engine(path) or open_trtllm_checkpoint(path):
        return "trtllm"
    return "hf" if folder_at(path).file("config.json") else "nemo"


def preferred_format(facing: PathArg) -> Literal["hf", "trtllm"]:
    """A source runs in the format that the other model lacks, so that no column of its table is on both sides."""
    return "trtllm" if _format_of(facing) == "hf" else "hf"


def is_source_of(location: PathArg, manifest: Manifest | None) -> bool:
    return manifest is not None and manifest.source == canonical_name(location)


def share_options(
    model: PathArg,
    original: PathArg,
    given: SourceOptions,
    manifest: Manifest | None,
    notes: list[str],
    cleanup: ExitStack,
) -> tuple[SourceOptions, SourceOptions]:
    """The options of the model, and those of the original.

    They describe a source, so they go to the original, unless only the model is a NeMo checkpoint. A table
    serves both, unless one is in TensorRT-LLM's form, which is read without.
    """
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value}
    formats = _format_of(model), _format_of(original)
    original_is_nemo = formats[1] == "nemo"
    table = chosen.pop("model_map", None) or _recorded_table(manifest, cleanup)
    table = table or _recorded_table(read_manifest(original), cleanup)
    for_model, for_original = (chosen, {}) if not original_is_nemo and formats[0] == "nemo" else ({}, chosen)
    recorded: Any = select(manifest.options, SourceOptions) if manifest else {}
    recorded.pop("model_map", None)
    flags = listing(weight_options(recorded), "and")
    if manifest and (original_is_nemo or is_source_of(original, manifest)):
        for_original = _merged(recorded, for_original)
        note = f"The original is read with the {flags} that export.json records."
    else:
        note = f"The export was made with {flags}. The original is not its source, and is taken as it is."
    if flags:
        notes.append(note)
    for side, format in zip((for_model, for_original), formats, strict=True):
        if table and format != "trtllm":
            side["model_map"] = table
    return cast(SourceOptions, for_model), cast(SourceOptions, for_original)


def _recorded_table(manifest: Manifest | None, cleanup: ExitStack) -> PathArg | None:
    """The one that an export was made with. Exports of 0.1.0 record only its path."""
    if manifest is None or not (path := manifest.options.get("model_map")):
        return None
    if manifest.model_map_text is None:
        return str(path) if os.path.isfile(path) else None
    copy = Path(cleanup.enter_context(TemporaryDirectory()), "recorded_in_export_json.yaml")
    copy.write_text(manifest.model_map_text, "utf-8")
    return copy


def _merged(recorded: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    tokenizer = str(recorded.get("tokenizer", ""))
    # The export still has its copy. A URL in its export.json is a stranger's word, and is never followed.
    gone = is_store_url(tokenizer) or (os.path.isabs(tokenizer) and not os.path.exists(tokenizer))
    if is_store_url(lora := str(recorded.get("lora", ""))) and "lora" not in given:
        raise ExportError(
            "the export was made with an adapter in an object store",
            f"A URL that only a checkpoint names is never followed. Pass it yourself: --lora {lora}",
        )
    if gone or given.keys() & TOKENIZER_OPTIONS:
        recorded = {name: value for name, value in recorded.items() if name not in TOKENIZER_OPTIONS}
    return recorded | given | {"overrides": {**recorded.get("overrides", {}), **given.get("overrides", {})}}
