"""Opening the two sides of a verification, each with the options that are meant for it."""

import os
from typing import Any, cast

from trtllm_export.engine.checkpoint import open_trtllm_checkpoint
from trtllm_export.engine.folder import is_engine
from trtllm_export.errors import listing
from trtllm_export.manifest import Manifest
from trtllm_export.options import PathArg, SourceOptions, select
from trtllm_export.runtime.forms import TOKENIZER_OPTIONS, local_path, weight_options
from trtllm_export.sources.locate import canonical_name


def _is_nemo(location: PathArg) -> bool:
    path = local_path(location)
    return not ((path / "config.json").is_file() or is_engine(path) or open_trtllm_checkpoint(path))


def share_options(
    model: PathArg, original: PathArg, given: SourceOptions, manifest: Manifest | None, notes: list[str]
) -> tuple[SourceOptions, SourceOptions]:
    """The options of the model, and those of the original.

    They describe a source, so they go to the original, unless only the model is a NeMo checkpoint.
    """
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value}
    original_is_nemo = _is_nemo(original)
    for_model, for_original = (chosen, {}) if not original_is_nemo and _is_nemo(model) else ({}, chosen)
    recorded: Any = select(manifest.options, SourceOptions) if manifest else {}
    flags = listing(weight_options(recorded), "and")
    if manifest and (original_is_nemo or manifest.source == canonical_name(original)):
        for_original = _merged(recorded, for_original)
        note = f"The original is read with the {flags} that export.json records."
    else:
        note = f"The export was made with {flags}. The original is not its source, and is taken as it is."
    if flags:
        notes.append(note)
    return cast(SourceOptions, for_model), cast(SourceOptions, for_original)


def _merged(recorded: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    tokenizer = str(recorded.get("tokenizer", ""))
    gone = os.path.isabs(tokenizer) and not os.path.exists(tokenizer)  # the export still has its copy
    if gone or given.keys() & TOKENIZER_OPTIONS:
        recorded = {name: value for name, value in recorded.items() if name not in TOKENIZER_OPTIONS}
    return recorded | given | {"overrides": {**recorded.get("overrides", {}), **given.get("overrides", {})}}
