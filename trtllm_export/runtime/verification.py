"""`verify`: whether two forms of a model compute the same thing."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from trtllm_export.engine.folder import is_engine, read_record
from trtllm_export.errors import ExportError, needs_extra
from trtllm_export.manifest import Manifest, check_files, read_manifest
from trtllm_export.options import PathArg, Progress, SourceOptions, check_options
from trtllm_export.runtime.prompts import read_texts, shipped_texts
from trtllm_export.runtime.results import Verification as Verification

if TYPE_CHECKING:
    from typing_extensions import Unpack

MOST_TOKENS = 1 << 16


def verify(
    model: PathArg,
    against: PathArg,
    *,
    device: str = "cpu",
    text: PathArg | None = None,
    tokens: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[SourceOptions],
) -> Verification:
    """Compare settings, tokenizers, checksums, every layer and the logits. A mismatch is a result, not an exception.

    The source options describe the original, and default to those that the model's export.json records.
    `text` is a text or JSON Lines file to run, of which `tokens` are used. `progress` counts layers.
    """
    check_options(options, SourceOptions)
    if tokens is not None and not 2 <= tokens <= MOST_TOKENS:
        raise ExportError(f"tokens cannot be {tokens}", f"It must lie between 2 and {MOST_TOKENS:,}.")
    if is_engine(against):
        raise ExportError(f"{against} is an engine", "Pass it as MODEL, and its checkpoint or source as --against.")
    texts = shipped_texts("evaluation") if text is None else read_texts(text)
    with needs_extra("runtime", "verify"):
        import torch

        from trtllm_export.runtime.engine_check import check_engine
        from trtllm_export.runtime.forms import open_model
        from trtllm_export.runtime.judging import Trial
        from trtllm_export.runtime.sides import share_options
        from trtllm_export.runtime.stored import Unloadable, find_device

    result, where, manifest = Verification(str(model), str(against)), find_device(device), _manifest_of(model)
    recorded = manifest.options if manifest else {}
    if text is not None and recorded.get("calibration") == os.path.abspath(text):
        result.notes.append(
            "The text is the one that the model was calibrated on, so the loss looks smaller than it is."
        )
    damage, trial = _check_sums([model, against], result), None
    try:
        model_options, original_options = share_options(model, against, options, manifest, result.notes)
        merged = any(side.get("lora") for side in (model_options, original_options, recorded))
        with torch.inference_mode():
            # In float32, a source's norms and merged adapters are exact.
            trial = Trial(open_model(against, original_options, "float32"), result, where, texts, tokens)
            if is_engine(model):
                check_engine(trial, Path(model), with_adapter=bool(options.get("lora")))
            else:
                trial.check_model(open_model(model, model_options, "float32"), merged, progress)
    except ExportError as error:
        if not (damage or isinstance(error, Unloadable)):
            raise
        damage.insert(0, " ".join((f"{error.summary}.", *error.details)).removesuffix("."))
    if trial:
        trial.conclude()
    result.failures += damage
    return result


def _manifest_of(model: PathArg) -> Manifest | None:
    """For an engine, that of the checkpoint from which it was built."""
    record = read_record(Path(model)) if is_engine(model) else None
    return read_manifest(record.checkpoint if record else model)


def _check_sums(sides: list[PathArg], result: Verification) -> list[str]:
    damage, checked = [], 0
    for side in sides:
        if manifest := read_manifest(side):
            checked += len(manifest.files)
            damage += [f"wrong checksum in {side}: {problem}" for problem in check_files(side, manifest)]
    good = f"{checked} files match export.json" if checked else "not checked: there is no export.json"
    result.checks["checksums"] = "do not match export.json" if damage else good
    return damage
