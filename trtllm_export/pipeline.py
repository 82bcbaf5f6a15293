"""`export`: convert, verify and build, skipping each step whose inputs and options are unchanged."""

import hashlib
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from trtllm_export.conversion import Conversion, convert
from trtllm_export.engine.building import check_outside, engine_staging, require_checkpoint, run_build
from trtllm_export.engine.checkpoint import Part, TrtllmCheckpoint, open_trtllm_checkpoint
from trtllm_export.engine.config import ModelConfig, typed
from trtllm_export.engine.flags import BuildOptions
from trtllm_export.engine.folder import open_engine
from trtllm_export.engine.process import Status, quiet
from trtllm_export.engine.recipe import check_builder, make_recipe
from trtllm_export.engine.tokenizer_files import TokenizerFiles, checkpoint_tokenizer
from trtllm_export.errors import ExportError, listing, needs_extra
from trtllm_export.manifest import describe_export, read_manifest
from trtllm_export.options import ConvertOptions, PathArg, Progress, SourceOptions, TargetOptions, check_options, select
from trtllm_export.plan.plan import Plan
from trtllm_export.sources.locate import canonical_name, locate
from trtllm_export.storage.documents import json_bytes, read_json
from trtllm_export.storage.files import File

if TYPE_CHECKING:
    from typing_extensions import Unpack

STEPS = "steps.json"


class ExportOptions(SourceOptions, TargetOptions, BuildOptions, total=False):
    device: str  # for calibration and verification


@dataclass
class Export:
    checkpoint: Path
    engine: Path | None
    steps: list[str] = field(default_factory=list)  # that ran, of "convert", "verify" and "build"
    notes: list[str] = field(default_factory=list)


class _Steps(msgspec.Struct):
    """Fingerprints of the inputs of finished steps. The build's is in the engine's own record."""

    format_version: Literal[1] = 1
    converted: str = ""
    checkpoint: str = ""  # the one in its export.json, in case it has been replaced since
    verified: str = ""


def export(
    source: PathArg,
    out: PathArg,
    *,
    against: PathArg | None = None,
    no_verify: bool = False,
    no_engine: bool = False,
    overwrite: bool = False,
    engine_folder: str = "engine",
    progress: Progress | None = None,
    status: Status = quiet,
    **options: "Unpack[ExportOptions]",
) -> Export:
    """Write `out/checkpoint` and `out/engine`. Whatever would stop a later step is refused before the first."""
    check_options(options, ExportOptions)
    if out == "":  # as from a variable that was never set; Path would take it for the working directory
        raise ExportError("-o is empty", "Name the folder to write.")
    out = Path(out).expanduser()
    if options.get("format") == "nemo":
        raise ExportError("export cannot write --format nemo", "Use `convert` for that.")
    if ready := open_trtllm_checkpoint(source):
        _refuse_changes(ready, {**options, "against": against}, no_engine)
        check_outside(ready, out / engine_folder)
        result = Export(ready.path, out / engine_folder)
        tokenizer = checkpoint_tokenizer(ready, options.get("tokenizer"), options.get("no_tokenizer", False))
        inputs = _fingerprint(_stamps(ready.path), tokenizer.files)
        _BuildStep(source, ready.parts, inputs, out / engine_folder, options, overwrite).run(result, tokenizer, status)
        return result

    builds = not no_engine and options.get("format") != "hf"
    if options.get("format") == "hf" and (given := _given(select(options, BuildOptions))):
        raise ExportError(f"--format hf has no engine, so {given} would do nothing", "Leave one or the other out.")
    result = Export(out / "checkpoint", out / engine_folder if builds else None)
    conversion_options: ConvertOptions = select(options, ConvertOptions)
    planned = convert(source, result.checkpoint, overwrite=True, dry_run=True, **conversion_options)
    if planned.checkpoint.adapter:
        raise ExportError(f"{source} is an adapter", "Export its base model, with --lora or --adapter.")
    inputs, done = _conversion_inputs(planned, conversion_options), _read_steps(out)
    converted = done.converted == inputs and _is_intact(result.checkpoint, done.checkpoint)
    if not converted and not overwrite and read_manifest(result.checkpoint):
        raise _out_of_date(result.checkpoint)
    if not no_verify:
        _check_verifier(against, options.get("device", "cpu"))
    building = result.engine and _BuildStep(source, _parts(planned.plan), inputs, result.engine, options, overwrite)
    del planned  # it may hold an expanded archive on disk

    if converted:
        status(f"{result.checkpoint} is up to date")
    else:
        conversion = convert(source, result.checkpoint, overwrite=overwrite, progress=progress, **conversion_options)
        manifest = read_manifest(result.checkpoint)
        done = _write_steps(out, _Steps(converted=inputs, checkpoint=manifest.fingerprint if manifest else ""))
        result.steps.append("convert")
        result.notes += conversion.notes
        del conversion
    if not no_verify:
        original = source if against is None else against
        verified = _fingerprint(inputs, canonical_name(original), _stamps(against))
        if done.verified == verified:
            status(f"{result.checkpoint} is already verified")
        else:
            _verify(result, original, options.get("device", "cpu"), status)
            _write_steps(out, msgspec.structs.replace(done, verified=verified))
    if building:
        building.run(result, checkpoint_tokenizer(require_checkpoint(result.checkpoint)), status)
    elif not converted and (out / engine_folder).exists():
        result.notes.append(f"{out / engine_folder} was built from an earlier checkpoint.")
    return result


class _BuildStep:
    """Making one checks all that a build needs, short of the checkpoint's files."""

    def __init__(
        self, label: object, parts: dict[str, Part], inputs: str, out: Path, options: ExportOptions, overwrite: bool
    ) -> None:
        self.out, self.overwrite = out, overwrite
        self.recipe = recipe = make_recipe(parts, select(options, BuildOptions))
        self.builder = builder = check_builder(label, parts, recipe)
        adapters = [_stamps(adapter) for adapter in recipe.adapters]
        self.fingerprint = _fingerprint(inputs, recipe.flags, adapters, builder.tool.version, builder.gpus[0].name)
        try:
            record = open_engine(out).record
        except ExportError:
            record = None
        self.is_done = record is not None and record.fingerprint == self.fingerprint
        if record and not self.is_done and not overwrite:
            raise _out_of_date(out)
        if not self.is_done:
            engine_staging(out, overwrite).require_room(builder.engine_bytes)

    def run(self, result: Export, tokenizer: TokenizerFiles, status: Status) -> None:
        if self.is_done:
            status(f"{self.out} is up to date")
            return
        checkpoint, staging = require_checkpoint(result.checkpoint), engine_staging(self.out, self.overwrite)
        built = run_build(checkpoint, staging, self.recipe, self.builder, tokenizer, status, self.fingerprint)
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
        raise ExportError(summary, f"Leave out {given}, or pass the model from which it was made.")
    if no_engine:
        raise ExportError(summary, "With --no-engine there is nothing to do.")


def _out_of_date(folder: Path) -> ExportError:
    return ExportError(
        f"{folder} is not the result of these inputs and options",
        "Pass --overwrite to redo the steps that changed, or choose another -o.",
    )


def _parts(plan: Plan) -> dict[str, Part]:
    parts = {}
    for path, config in plan.documents.items():
        folder, _, name = path.rpartition("/")
        if name == "config.json":
            sizes = [file.size for file in plan.files if file.path.rpartition("/")[0] == folder]
            parts[folder] = Part(config, typed(config, ModelConfig, path), sizes)
    return parts


def _conversion_inputs(planned: Conversion, options: ConvertOptions) -> str:
    """The export's own fingerprint covers FP8 scales, which a dry run does not measure; this covers their source."""
    checkpoint = planned.checkpoint
    tokenizer = checkpoint.tokenizer.files() if checkpoint.tokenizer else {}
    described = describe_export(checkpoint, planned.plan, options, tokenizer, [])
    others = [_stamps(options.get("calibration")), _stamps(options.get("lora")), checkpoint.generation]
    return _fingerprint(described.fingerprint, planned.plan.documents, others)


def _is_intact(folder: Path, fingerprint: str) -> bool:
    """By size alone: checksums are part of the verification."""
    manifest = read_manifest(folder)
    if manifest is None or manifest.fingerprint != fingerprint:
        return False
    files = ((folder / name, record.size) for name, record in manifest.files.items())
    return all(path.is_file() and path.stat().st_size == size for path, size in files)


def _stamps(path: PathArg | None) -> list[tuple[int, int]]:
    if path is None:
        return []
    files = sorted(file for file in (Path(path), *Path(path).glob("**/*")) if file.is_file())
    return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]


def _fingerprint(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def _read_steps(out: Path) -> _Steps:
    path = out / STEPS
    if not path.is_file():
        return _Steps()
    document = read_json(File.at(path))
    if "converted" not in document:
        raise ExportError(f"{path} is not this command's record", "Move it away, or choose another -o.")
    return typed(document, _Steps, path)


def _write_steps(out: Path, steps: _Steps) -> _Steps:
    unfinished = out / f".{STEPS}.partial"
    unfinished.write_bytes(json_bytes(msgspec.to_builtins(steps)))
    unfinished.replace(out / STEPS)
    return steps


def _check_verifier(against: PathArg | None, device: str) -> None:
    with needs_extra("runtime", "verifying (which --no-verify skips)"):
        for module in ("torch", "transformers", "safetensors"):
            if find_spec(module) is None:
                raise ModuleNotFoundError(name=module)
    if device != "cpu":
        from trtllm_export.runtime.stored import find_device

        find_device(device)
    if against is not None and not Path(against).exists():
        locate(against)  # a hub name is fetched; anything else is refused


def _verify(result: Export, original: PathArg, device: str, status: Status) -> None:
    from trtllm_export.runtime.verification import verify

    status(f"verifying {result.checkpoint} against {original}")
    verification = verify(result.checkpoint, original, device=device)
    if not verification.passed:
        raise ExportError(
            f"{result.checkpoint} failed verification against {original}",
            *verification.failures,
            "`trtllm-export verify` gives the whole report.",
        )
    status(f"{result.checkpoint} passed verification")
    result.steps.append("verify")
    result.notes += verification.notes
