"""`verify`: whether two forms of a model compute the same thing."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trtllm_export.base.arguments import normalises_arguments
from trtllm_export.base.errors import ExportError, needs_extra
from trtllm_export.base.limits import MAX_KL
from trtllm_export.base.options import PathArg, Progress, SourceOptions, check_options, method_of
from trtllm_export.output.manifest import Manifest, check_files, read_manifest
from trtllm_export.runtime.engines.folder import is_engine, read_record
from trtllm_export.runtime.errors import Unloadable
from trtllm_export.runtime.text.prompts import read_texts, shipped_texts
from trtllm_export.sources.export_folder import checkpoint_in
from trtllm_export.sources.locate import canonical_name
from trtllm_export.sources.quantized import WronglyQuantized
from trtllm_export.storage.pickles import paused_collection
from trtllm_export.storage.versions import Versions
from trtllm_export.verification.results import Verification as Verification

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from trtllm_export.runtime.interface import Sizes
    from trtllm_export.runtime.text.codec import Codec

MOST_TOKENS = 1 << 16


@normalises_arguments
def verify(
    model: PathArg,
    against: PathArg,
    *,
    device: str = "cpu",
    text: PathArg | None = None,
    tokens: int | None = None,
    max_kl: float = MAX_KL,
    progress: Progress | None = None,
    **options: Unpack[SourceOptions],
) -> Verification:
    """Compare settings, tokenizers, checksums, every weight, every layer and the logits.

    A mismatch is a result, not an exception.
    The source options describe the original, and default to those that the model's export.json records.
    `text` is a text or JSON Lines file to run, of which `tokens` are used, by default up to 8,192.
    A quantised model fails if its KL exceeds `max_kl`. `progress` counts each layer twice.
    """
    check_options(options, SourceOptions)
    if tokens is not None and not 2 <= tokens <= MOST_TOKENS:
        raise ExportError(f"tokens cannot be {tokens}", f"It must lie between 2 and {MOST_TOKENS:,}.")
    model, against = checkpoint_in(model), checkpoint_in(against)
    if is_engine(against):
        raise ExportError(f"{against} is an engine", "Pass it as MODEL, and its checkpoint or source as --against.")
    texts = shipped_texts("evaluation") if text is None else read_texts(text)
    result = Verification(str(model), str(against))
    # Temporary files must outlive the check that no file has changed.
    with ExitStack() as temporary, Versions().watching(), ThreadPoolExecutor(1) as background:
        manifests = [(side, manifest) for side in (model, against) if (manifest := read_manifest(side))]
        checksums = background.submit(_wrong_checksums, manifests)  # meanwhile torch is imported, on one core
        try:
            _compare(result, options, device, text, texts, tokens, max_kl, progress, temporary)
        except ExportError as error:
            if not (checksums.result() or isinstance(error, Unloadable | WronglyQuantized)):
                raise
            result.failures.append(" ".join((f"{error.summary}.", *error.details)).removesuffix("."))
        damage = checksums.result()
    checked = sum(len(manifest.files) for _, manifest in manifests)
    good = f"{checked} files match export.json" if manifests else "not checked: there is no export.json"
    result.checks["checksums"] = "do not match export.json" if damage else good
    result.failures += damage
    return result


def _compare(
    result: Verification,
    options: SourceOptions,
    device: str,
    text: PathArg | None,
    texts: list[str],
    tokens: int | None,
    max_kl: float,
    progress: Progress | None,
    temporary: ExitStack,
) -> None:
    with needs_extra("runtime", "verify"), paused_collection():
        import torch

        from trtllm_export.runtime.opening import open_model
        from trtllm_export.runtime.tensors import find_device
        from trtllm_export.verification.engines import check_engine
        from trtllm_export.verification.proof import History
        from trtllm_export.verification.source_options import is_source_of, preferred_format, share_options
        from trtllm_export.verification.verifier import Verifier

    model, against, where = result.model, result.original, find_device(device)
    manifest = _manifest_of(model)
    recorded = manifest.options if manifest else {}
    runs_calibration_text = text is not None and recorded.get("calibration") == canonical_name(text)
    if runs_calibration_text:
        result.notes.append(
            "The text is the one that the model was calibrated on, so the loss looks smaller than it is."
        )
    with ExitStack() as cleanup, torch.inference_mode():
        ours, theirs = share_options(model, against, options, manifest, result.notes, temporary)
        with paused_collection():  # transformers imports its classes only now
            original = open_model(against, theirs, "float32", preferred_format(facing=model))
            verifier = Verifier(original, result, where, texts, tokens, text is not None, max_kl)
        cleanup.callback(verifier.conclude)
        if is_engine(model):
            check_engine(verifier, Path(model), with_adapter=bool(options.get("lora")))
            return
        exported = read_manifest(against)
        opened = open_model(model, ours, "float32", preferred_format(facing=against))
        is_export = is_source_of(against, manifest)
        # A file that export.json names may have changed since, so it is taken on the user's word only.
        knows_text = is_export and (runs_calibration_text or "calibration" not in recorded)
        history = History(
            merged=any(side.get("lora") for side in (recorded, exported.options if exported else {}))
            or any(side.source and side.source.merged for side in (opened, original)),
            model_is_export=is_export,
            original_is_export=exported is not None,
            method=method_of(recorded) if manifest else None,
            calibration=partial(_calibration_rows, recorded.get("calibration"))
            if knows_text and recorded.get("quantize") == "nvfp4"
            else None,
        )
        verifier.check_model(opened, history, progress)


def _calibration_rows(path: PathArg | None, codec: Codec, sizes: Sizes) -> list[list[int]]:
    from trtllm_export.calibration.text import calibration_texts, token_rows

    return token_rows(codec, calibration_texts(path), sizes.vocab, sizes.context)


def _manifest_of(model: PathArg) -> Manifest | None:
    """For an engine, that of the checkpoint from which it was built."""
    record = read_record(Path(model)) if is_engine(model) else None
    return read_manifest(Path(record.checkpoint) if record else model)  # a URL in a record is never followed


def _wrong_checksums(manifests: list[tuple[PathArg, Manifest]]) -> list[str]:
    return [f"wrong checksum in {side}: {it}" for side, manifest in manifests for it in check_files(side, manifest)]
