"""`export`: convert, verify and build, skipping each step whose inputs and options are unchanged."""

import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trtllm_export.base.arguments import normalises_arguments, require_local
from trtllm_export.base.errors import ExportError, listing, needs_extra
from trtllm_export.base.limits import MAX_KL
from trtllm_export.base.options import (
    ConvertOptions,
    PathArg,
    Progress,
    SourceOptions,
    TargetOptions,
    check_options,
    format_of,
    select,
)
from trtllm_export.commands.build import TIMING_CACHE, check_outside, require_checkpoint, run_build
from trtllm_export.commands.convert import Conversion, Converter
from trtllm_export.deploy.building.flags import BuildOptions
from trtllm_export.deploy.building.recipe import check_builder, make_recipe
from trtllm_export.deploy.tokenizer_files import TokenizerFiles, checkpoint_tokenizer
from trtllm_export.deploy.upstream.process import Status, quiet
from trtllm_export.output.manifest import check_files, read_manifest
from trtllm_export.output.mending import out_of_date
from trtllm_export.output.places import output_place, write_whole
from trtllm_export.output.records import fingerprint, is_cut, records_of
from trtllm_export.output.staging import Staging
from trtllm_export.output.steps import Steps, export_digest, folder_digest, read_steps, write_steps
from trtllm_export.runtime.engines.folder import ENGINE_OF_OURS, LOG, RECORD, EngineRecord, read_record
from trtllm_export.runtime.text.prompts import read_texts
from trtllm_export.sources.export_folder import checkpoint_in
from trtllm_export.sources.locate import locate
from trtllm_export.sources.trtllm.checkpoint import Component, TrtllmCheckpoint, open_trtllm_checkpoint
from trtllm_export.sources.trtllm.config import ModelConfig
from trtllm_export.storage.blobs import changed_while_read
from trtllm_export.storage.documents import json_bytes, typed
from trtllm_export.storage.files import DiskFolder
from trtllm_export.storage.places import Place, entry_at, inside, split_place
from trtllm_export.storage.versions import Versions
from trtllm_export.targets.plan import Plan

if TYPE_CHECKING:
    from typing_extensions import Unpack

REPORT = "verification.json"


class ExportOptions(SourceOptions, TargetOptions, BuildOptions, total=False):
    device: str  # for calibration and verification


@dataclass
class Export:
    checkpoint: Place  # a Path, or the text of a URL
    engine: Path | None
    steps: list[str] = field(default_factory=list)  # that ran or would run, of "convert", "verify" and "build"
    notes: list[str] = field(default_factory=list)
    conversion: Conversion | None = field(default=None, repr=False)  # the plan, after a dry run
    loss: str | None = None  # of a quantised model, in words


class _Gate(NamedTuple):
    """What the checkpoint is verified against, and how."""

    against: PathArg | None
    text: PathArg | None
    max_kl: float


@normalises_arguments
def export(
    source: PathArg,
    out: PathArg,
    *,
    against: PathArg | None = None,
    text: PathArg | None = None,
    max_kl: float = MAX_KL,
    no_verify: bool = False,
    no_engine: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    engine_folder: str = "engine",
    progress: Progress | None = None,
    calibration_progress: Progress | None = None,
    status: Status = quiet,
    **options: "Unpack[ExportOptions]",
) -> Export:
    """Write `out/checkpoint` and `out/engine`. Whatever would stop a later step is refused before the first.

    A dry run writes nothing, reads no weight, and needs neither TensorRT-LLM nor a GPU.
    """
    check_options(options, ExportOptions)
    source, out = checkpoint_in(source), output_place(out)
    if (options.get("format") or format_of(out)) == "nemo":
        raise ExportError("export cannot write --format nemo", "Use `convert` for a .nemo file.")
    is_hf = options.get("format") == "hf"
    with Versions().watching() as versions:
        ready = None if is_hf else open_trtllm_checkpoint(source)
    if ready:
        _refuse_changes(ready, {**options, "against": against, "text": text}, no_engine)
        require_local(ready.path, "trtllm-build")
        engine = _engine_place(out, engine_folder)
        check_outside(ready, engine)
        if dry_run:
            make_recipe(ready.parts, select(options, BuildOptions))
            return Export(ready.path, engine, ["build"])
        return _build_only(ready, versions, engine, options, overwrite, status)

    if is_hf and (given := _given({**select(options, BuildOptions), "adapters": None})):
        raise ExportError(f"--format hf has no engine, so {given} would do nothing", "Leave one or the other out.")
    result = Export(inside(out, "checkpoint"), None if no_engine or is_hf else _engine_place(out, engine_folder))
    converter = Converter(
        source,
        result.checkpoint,
        overwrite,
        select(options, ConvertOptions),
        for_engine=not is_hf,  # with --no-engine too: a later run may build from the same checkpoint
        adapters=options.get("adapters", ()) if is_hf else (),
    )
    if converter.conversion.checkpoint.adapter:
        raise ExportError(f"{source} is an adapter", "Export its base model, with --lora or --adapter.")
    done = read_steps(out)
    if converter.conversion.plan.recipe:
        result.loss = "its loss was not measured"
    if not no_verify:
        _check_verifier(against, options.get("device", "cpu"))
        if text is not None:
            read_texts(text)
    if dry_run:
        return _rehearse(converter, result, no_verify, options)
    building = None
    if result.engine:
        building = _BuildStep(source, _parts(converter.conversion.plan), result.engine, options, overwrite)
        if (earlier := export_digest(result.checkpoint)) or not (result.engine / RECORD).exists():
            building.check(earlier)

    _convert(converter, done, result, progress, calibration_progress, status)
    write_steps(out, done)
    source_versions = converter.versions
    del converter  # it may hold an expanded archive on disk
    if building:
        building.check(done.checkpoint)
    if not no_verify:
        with source_versions.watching():
            _verify(source, _Gate(against, text, max_kl), done, result, options, status)
        write_steps(out, done)
    if building:
        with building.inputs.watching():
            checkpoint = require_checkpoint(result.checkpoint)
            tokenizer = checkpoint_tokenizer(checkpoint)
            if export_digest(result.checkpoint) != done.checkpoint:
                raise changed_while_read(str(result.checkpoint))
        building.run(checkpoint, tokenizer, result, status)
    elif "convert" in result.steps and os.path.exists(engine_path := inside(out, engine_folder)):
        result.notes.append(f"{engine_path} was built from an earlier checkpoint.")
    return result


def _engine_place(out: Place, name: str) -> Path:
    if isinstance(out, str):
        raise ExportError(
            f"{out} is a URL, and an engine is built only on a local disk",
            "Add --no-engine or --format hf, or give -o a local path.",
        )
    return out / name


def _rehearse(converter: Converter, result: Export, no_verify: bool, options: ExportOptions) -> Export:
    """Only the weights can tell whether an earlier export is up to date, so every step is listed."""
    result.conversion, result.notes = converter.conversion, converter.conversion.notes
    if export_digest(result.checkpoint):
        result.notes.append(f"{result.checkpoint} exists. Steps that are up to date would be skipped.")
    else:
        converter.check_destination(dry_run=True)
    result.steps = ["convert"] if no_verify else ["convert", "verify"]
    if result.engine:
        make_recipe(_parts(converter.conversion.plan), select(options, BuildOptions))
        result.steps.append("build")
    return result


def _build_only(
    ready: TrtllmCheckpoint, versions: Versions, engine: Path, options: ExportOptions, overwrite: bool, status: Status
) -> Export:
    result, building = Export(ready.path, engine), _BuildStep(ready.path, ready.parts, engine, options, overwrite)
    with versions.watching(), building.inputs.watching():
        tokenizer = checkpoint_tokenizer(ready, options.get("tokenizer"), options.get("no_tokenizer", False))
        building.check(fingerprint(folder_digest(ready.root), tokenizer.files))
    building.run(ready, tokenizer, result, status)
    return result


def _convert(
    converter: Converter,
    done: Steps,
    result: Export,
    progress: Progress | None,
    calibrating: Progress | None,
    status: Status,
) -> None:
    """Afterwards the checkpoint's files are as its export.json says, and are what the source gives."""
    inputs = _inexact_inputs(converter)
    is_known = inputs and (done.converted, done.checkpoint) == (inputs, export_digest(result.checkpoint))
    manifest = read_manifest(result.checkpoint) if is_known else None
    is_intact = manifest is not None and not check_files(result.checkpoint, manifest)
    if is_intact or converter.write(progress, calibrating, reuse=True).was_up_to_date:
        status(f"{result.checkpoint} is up to date")
    else:
        result.steps.append("convert")
        if entry_at(report := _report_place(result)):  # it speaks of an earlier checkpoint
            write_whole(report, json_bytes({"passed": None}))
        result.notes += converter.conversion.notes
    done.converted, done.checkpoint = inputs, export_digest(result.checkpoint)


def _inexact_inputs(converter: Converter) -> str:
    """Calibrating is slow and, like merging, rounds differently on other machines, so these go by their inputs.

    Any other conversion is known by its result, which costs the first run nothing.
    """
    checkpoint, plan, calibrator = converter.conversion.checkpoint, converter.conversion.plan, converter.calibrator
    texts = calibrator.texts if calibrator else None
    if texts is None and not checkpoint.merged:
        return ""
    tokenizer = checkpoint.tokenizer.files() if checkpoint.tokenizer else {}
    planned = converter.describe(tokenizer).fingerprint
    return fingerprint(planned, plan.documents, checkpoint.generation, texts, records_of(checkpoint.weights.files))


class _BuildStep:
    """Making one checks all that a build needs, short of the checkpoint's files and the place to write."""

    def __init__(
        self, label: object, parts: dict[str, Component], out: Path, options: ExportOptions, overwrite: bool
    ) -> None:
        self.out, self.staging, self.inputs = out, Staging(out, overwrite, ENGINE_OF_OURS), Versions()
        with self.inputs.watching():
            self.recipe = recipe = make_recipe(parts, select(options, BuildOptions))
            adapters = {str(adapter): folder_digest(DiskFolder(adapter)) for adapter in recipe.adapters}
        self.builder = builder = check_builder(label, parts, recipe)
        flags = {name: [adapters.get(word, word) for word in words] for name, words in recipe.flags.items()}
        self._method = fingerprint(flags, builder.tool.version, builder.gpus[0].name)
        self._fingerprint, self._is_done = "", False

    def check(self, checkpoint_digest: str) -> None:
        """Find whether the engine of that checkpoint is there. If not, refuse a place that cannot take it."""
        self._fingerprint = fingerprint(checkpoint_digest, self._method)
        is_ours = not self.staging.is_interrupted and ENGINE_OF_OURS(self.out) is not None
        record = read_record(self.out) if is_ours and not is_cut(self.out / RECORD) else None
        self._is_done = record is not None and record.fingerprint == self._fingerprint and self._is_intact(record)
        if self._is_done:
            return
        if record and record.fingerprint != self._fingerprint and not self.staging.overwrite:
            raise out_of_date(self.out)
        self.staging.check_destination()
        self.staging.require_room(self.builder.engine_bytes)

    def _is_intact(self, record: EngineRecord) -> bool:
        root, lost = DiskFolder(self.out), []
        for name, written in record.files.items():
            if name in (LOG, TIMING_CACHE):  # the engine runs without them
                continue
            if difference := self.staging.checksums.difference(root.file(name), written):
                lost.append(f"{name} {difference}.")
        if lost and not self.staging.overwrite:
            advice = "Move away or delete what has changed, and pass --overwrite to build it again."
            raise ExportError(f"{self.out} is not as it was built", *lost[:5], advice)
        return not lost

    def run(self, checkpoint: TrtllmCheckpoint, tokenizer: TokenizerFiles, result: Export, status: Status) -> None:
        if self._is_done:
            status(f"{self.out} is up to date")
            return
        built = run_build(
            checkpoint, self.staging, self.recipe, self.builder, tokenizer, status, self.inputs, self._fingerprint
        )
        result.steps.append("build")
        result.notes += built.notes


def _given(options: dict[str, Any]) -> str:
    spelled = {"overrides": "--set", "adapters": "--adapter", "flags": "the flags after --"}
    return listing((spelled.get(name, "--" + name.replace("_", "-")) for name in options if options[name]), "and")


def _refuse_changes(checkpoint: TrtllmCheckpoint, options: dict[str, Any], no_engine: bool) -> None:
    checkpoint.check_split(options.get("tp"), options.get("pp"))
    harmless = {*BuildOptions.__annotations__, "tp", "pp", "tokenizer", "no_tokenizer", "device"}
    as_stored = {"format": "trtllm", "dtype": checkpoint.model.dtype, "ep": 1}
    changes = {name: value for name, value in options.items() if name not in harmless and value != as_stored.get(name)}
    summary = f"{checkpoint.path} is a TensorRT-LLM checkpoint already, and is built as it is"
    if given := _given(changes):
        raise ExportError(summary, f"Leave out {given}, or `convert` it or the model from which it was made.")
    if no_engine:
        raise ExportError(summary, "With --no-engine there is nothing to do.")


def _parts(plan: Plan) -> dict[str, Component]:
    parts = {}
    for path, config in plan.documents.items():
        folder, _, name = path.rpartition("/")
        if name == "config.json":
            sizes = [file.size for file in plan.files if file.path.rpartition("/")[0] == folder]
            parts[folder] = Component(config, typed(config, ModelConfig, f"{path} cannot be used"), sizes)
    return parts


def _check_verifier(against: PathArg | None, device: str) -> None:
    with needs_extra("runtime", "verifying (which --no-verify skips)"):
        for module in ("torch", "transformers", "safetensors"):
            if find_spec(module) is None:
                raise ModuleNotFoundError(name=module)
    if device != "cpu":
        from trtllm_export.runtime.tensors import find_device

        find_device(device)
    if against is not None and not Path(against).exists():
        locate(against)  # a hub name or a URL is looked up; anything else is refused


def _original_digest(against: PathArg) -> str:
    if checkpoint := open_trtllm_checkpoint(against):
        return folder_digest(checkpoint.root)
    location = locate(against)
    if location.commit:  # which names the content
        return fingerprint(location.commit, str(location))
    return folder_digest(location.folder, only=location.name)


def _report_place(result: Export) -> Place:
    return inside(split_place(result.checkpoint)[0], REPORT)


def _verify(source: PathArg, gate: _Gate, done: Steps, result: Export, options: ExportOptions, status: Status) -> None:
    """The source needs no digest of its own here: the checkpoint has just been shown to be what it gives."""
    against, report = gate.against, _report_place(result)
    texts = None if gate.text is None else read_texts(gate.text)
    inputs = fingerprint(done.checkpoint, None if against is None else _original_digest(against), texts, gate.max_kl)
    if done.verified == inputs and entry_at(report):
        status(f"{result.checkpoint} is already verified")
        result.loss = done.loss
        return
    from trtllm_export.commands.verify import verify

    original = source if against is None else against
    # export.json may name the places where an earlier run had its copies.
    reading: SourceOptions = select(options, SourceOptions) if against is None else {}
    status(f"verifying {result.checkpoint} against {original}")
    device = options.get("device", "cpu")
    verification = verify(result.checkpoint, original, device=device, text=gate.text, max_kl=gate.max_kl, **reading)
    write_whole(report, verification.to_json().encode())
    result.loss = verification.loss
    if not verification.passed:
        raise ExportError(
            f"{result.checkpoint} failed verification against {original}",
            *verification.failures,
            f"The whole report is in {report}" + (f"; {result.loss}." if result.loss else "."),
        )
    status(f"{result.checkpoint} passed verification" + (f"; {result.loss}" if result.loss else ""))
    done.verified, done.loss = inputs, result.loss
    result.steps.append("verify")
    result.notes += verification.notes
