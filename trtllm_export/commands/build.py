"""`build`: turn a TensorRT-LLM checkpoint into an engine folder, by running trtllm-build."""

import shutil
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from trtllm_export.base.arguments import normalises_arguments, require_local
from trtllm_export.base.errors import ExportError, damaged
from trtllm_export.base.options import PathArg, SourceOptions, check_options
from trtllm_export.deploy.building.flags import BuildOptions
from trtllm_export.deploy.building.recipe import Builder, Recipe, check_builder, make_recipe
from trtllm_export.deploy.tokenizer_files import TokenizerFiles, checkpoint_tokenizer, write_files
from trtllm_export.deploy.upstream import process
from trtllm_export.deploy.upstream.process import Status, quiet
from trtllm_export.deploy.upstream.toolchain import in_container
from trtllm_export.output.manifest import check_files, read_manifest
from trtllm_export.output.places import local_output
from trtllm_export.output.records import is_cut
from trtllm_export.output.staging import Staging
from trtllm_export.output.steps import export_digest
from trtllm_export.runtime.engines.folder import (
    ENGINE_OF_OURS,
    LOG,
    RECORD,
    EngineRecord,
    is_engine,
    open_engine,
    read_record,
)
from trtllm_export.sources.export_folder import checkpoint_in
from trtllm_export.sources.trtllm.checkpoint import TrtllmCheckpoint, open_trtllm_checkpoint
from trtllm_export.storage.documents import json_bytes
from trtllm_export.storage.safetensors import read_safetensors
from trtllm_export.storage.versions import Versions

if TYPE_CHECKING:
    from typing_extensions import Unpack

TIMING_CACHE = "timing.cache"
REPORT_SECONDS = 15


@dataclass(frozen=True)
class Build:
    path: Path
    commands: list[list[str]]  # one for each part
    notes: list[str]


@normalises_arguments
def build(
    checkpoint: PathArg,
    out: PathArg,
    *,
    tp: int | None = None,
    pp: int | None = None,
    tokenizer: PathArg | None = None,
    no_tokenizer: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    status: Status = quiet,
    **options: "Unpack[BuildOptions]",
) -> Build:
    """`tp` and `pp` only confirm the checkpoint's split. A dry run needs neither TensorRT-LLM nor a GPU."""
    check_options(options, BuildOptions)
    check_options({"tokenizer": tokenizer, "no_tokenizer": no_tokenizer}, SourceOptions)
    checkpoint, out = checkpoint_in(checkpoint), local_output(out)
    with Versions().watching() as inputs:
        source = require_checkpoint(checkpoint)
        source.check_split(tp, pp)
        recipe = make_recipe(source.parts, options)
        if dry_run:
            return _rehearse(source, out, recipe)
        files = checkpoint_tokenizer(source, tokenizer, no_tokenizer)
    check_outside(source, out)
    staging = Staging(out, overwrite, ENGINE_OF_OURS)
    staging.check_destination()
    return run_build(source, staging, recipe, check_builder(checkpoint, source.parts, recipe), files, status, inputs)


def _check_weights(checkpoint: TrtllmCheckpoint) -> None:
    """Now, not after the ranks before a damaged one are built. The config is the user's to edit."""
    for name in checkpoint.parts:
        for file in checkpoint.rank_files(name):
            read_safetensors(file)
    if manifest := read_manifest(checkpoint.path):
        weights = {path: record for path, record in manifest.files.items() if path.endswith(".safetensors")}
        if problems := check_files(checkpoint.path, msgspec.structs.replace(manifest, files=weights)):
            raise damaged(checkpoint.path, problems[0])


def check_outside(checkpoint: TrtllmCheckpoint, out: Path) -> None:
    if out.resolve().is_relative_to(Path(checkpoint.path).resolve()):
        raise ExportError(f"{out} lies in the checkpoint, which is never written to", "Choose another -o.")


def require_checkpoint(path: PathArg) -> TrtllmCheckpoint:
    require_local(path, "trtllm-build")
    checkpoint = open_trtllm_checkpoint(path)
    if checkpoint is not None:
        return checkpoint
    if not Path(path).exists():
        raise ExportError(f"{path} does not exist", "Pass the folder that `convert` wrote, or a .qnemo checkpoint.")
    raise ExportError(
        f"{path} is {'an engine already' if is_engine(path) else 'not a TensorRT-LLM checkpoint'}",
        "Expected config.json and rank0.safetensors, as `convert` writes them. `export` converts and builds in one go.",
    )


def run_build(
    checkpoint: TrtllmCheckpoint,
    staging: Staging,
    recipe: Recipe,
    builder: Builder,
    tokenizer: TokenizerFiles,
    status: Status,
    inputs: Versions,
    fingerprint: str = "",
) -> Build:
    """After a failure the staging folder keeps the log, and the timing cache for the next attempt.

    trtllm-build reads by path, so the engine is published only if `inputs` and the weights stayed as they were.
    """
    with inputs.watching():
        _check_weights(checkpoint)
    record = EngineRecord(
        tensorrt_llm=builder.tool.version,
        gpu=builder.gpus[0].name,
        compute_capability=builder.gpus[0].compute_capability,
        image=recipe.image,
        checkpoint=str(Path(checkpoint.path).resolve()),
        checkpoint_digest=export_digest(checkpoint.path),
        flags=recipe.flags,
        max_attention_window=checkpoint.model.windows,
        fingerprint=fingerprint,
        notes=[*recipe.notes, *builder.notes, *tokenizer.notes],
    )
    folder, view, log = staging.folder, staging.work / "checkpoint", staging.work / LOG
    # Timings from another release or kind of GPU would be rejected, and a job may be resubmitted anywhere.
    cache = staging.work / f"{zlib.crc32(f'{record.tensorrt_llm} {record.gpu}'.encode()):08x}.cache"
    commands = []
    with staging, _cleared(staging, folder, view):
        staging.keep = log.exists
        staging.check_destination()
        staging.require_room(
            builder.engine_bytes + (sum(checkpoint.rank_bytes) if Path(checkpoint.path).is_file() else 0)
        )
        log.write_bytes(b"")
        _reuse_timings(staging.out, cache, record)
        for name in checkpoint.parts:
            linked = _write_view(checkpoint, name, view / name)
            flags = [*_paths(view / name, folder / name, cache), *builder.workers, *recipe.flags[name]]
            commands.append(_command(recipe, builder.tool.command, flags, linked, staging.work))
            _run(commands[-1], f"building the {name or 'engine'}", log, status)
        try:
            open_engine(folder)
        except ExportError as error:
            raise ExportError("trtllm-build wrote no whole engine", error.summary + ".", *_evidence(log)) from error
        write_files(folder / "tokenizer", tokenizer.files)
        if generation := tokenizer.files.get("generation_config.json"):
            (folder / "generation_config.json").write_bytes(generation)  # where the LLM API looks for end tokens
        (folder / RECORD).write_bytes(json_bytes(msgspec.to_builtins(record)))
        shutil.copyfile(log, folder / LOG)
        if cache.exists():
            shutil.copyfile(cache, folder / TIMING_CACHE)
        inputs.check()
        staging.publish()
        staging.keep = lambda: False
    return Build(Path(staging.label), commands, record.notes)


@contextmanager
def _cleared(staging: Staging, *folders: Path) -> Iterator[None]:
    """Beforehand too, since a run that was killed outright cleared nothing."""

    def clear() -> None:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    clear()
    try:
        yield
    finally:
        if not staging.is_interrupted:  # or the next run could not tell how far the swap had got
            clear()


def _reuse_timings(out: Path, cache: Path, record: EngineRecord) -> None:
    """Timing kernels is the slow part of a build."""
    old = None if is_cut(out / RECORD) else read_record(out)
    alike = old and (old.tensorrt_llm, old.gpu) == (record.tensorrt_llm, record.gpu)
    if alike and (out / TIMING_CACHE).is_file() and not cache.exists():
        shutil.copyfile(out / TIMING_CACHE, cache)


def _paths(checkpoint: Path, out: Path, cache: Path) -> list[str]:
    paths = {"checkpoint_dir": checkpoint, "output_dir": out, "input_timing_cache": cache, "output_timing_cache": cache}
    return [word for flag, path in paths.items() for word in (f"--{flag}", str(path))]


def _command(recipe: Recipe, local: list[str], flags: list[str], read: Sequence[Path], write: Path) -> list[str]:
    if recipe.image is None:
        return [*local, *flags]
    # In the hub's cache, an adapter's files are links that lead out of its folder.
    linked = [file.resolve() for adapter in recipe.adapters for file in sorted(adapter.iterdir()) if file.is_symlink()]
    return in_container(recipe.image, ["trtllm-build", *flags], [*read, *recipe.adapters, *linked], [write])


def _rehearse(checkpoint: TrtllmCheckpoint, out: Path, recipe: Recipe) -> Build:
    source, folder = Path(checkpoint.path).resolve(), out.resolve()
    commands, notes = [], list(recipe.notes)
    for name, flags in recipe.flags.items():
        paths = _paths(source / name, folder / name, folder / TIMING_CACHE)
        commands.append(_command(recipe, ["trtllm-build"], [*paths, *flags], [source], folder.parent))
    if source.is_file():
        notes.append("trtllm-build takes a folder: a real build unpacks the archive first.")
    if any(part.config != part.buildable_config for part in checkpoint.parts.values()):
        notes.append("A real build hides runtime_defaults and mapping.auto_parallel, on which trtllm-build fails.")
    return Build(out, commands, notes)


def _write_view(checkpoint: TrtllmCheckpoint, name: str, view: Path) -> list[Path]:
    """The checkpoint as trtllm-build needs it, with the source untouched. Returns the files that it links to."""
    write_files(view, {"config.json": json_bytes(checkpoint.parts[name].buildable_config)})
    files = {f"rank{rank}.safetensors": file for rank, file in enumerate(checkpoint.rank_files(name))}
    if layers := checkpoint.root.file("quant_cfg.json"):
        files["quant_cfg.json"] = layers
    if Path(checkpoint.path).is_file():
        write_files(view, files)
        return []
    targets = {view / file_name: Path(file.blob.path).resolve() for file_name, file in files.items()}
    for link, target in targets.items():
        link.symlink_to(target)
    return list(targets.values())


def _run(command: list[str], action: str, log: Path, status: Status) -> None:
    status(f"{action}; the log is {log}")
    started = shown = time.monotonic()

    def report() -> None:
        nonlocal shown
        if time.monotonic() - shown >= REPORT_SECONDS:
            shown = time.monotonic()
            status(f"{action}, {shown - started:.0f} s: {process.last_lines(log, 1)[0][:120]}")

    code = process.run(command, log, report)
    if not code:
        return
    advice = []
    if code in (-9, 128 + 9):
        advice = ["The system probably ran out of memory. Build one rank at a time, with `-- --workers 1`."]
    elif process.OUT_OF_MEMORY.search("\n".join(process.last_lines(log, 100))):
        advice = ["It ran out of memory. Free the GPU, lower --max-num-tokens, or convert with a larger --tp."]
    raise ExportError(f"trtllm-build {process.ending(code)}", *_evidence(log), *advice)


def _evidence(log: Path) -> list[str]:
    return [*process.quoted(process.last_lines(log)), f"The whole log is in {log}."]
