"""`convert`: open, plan, check, write, publish."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from trtllm_export.errors import ExportError, listing, needs_extra
from trtllm_export.manifest import describe_export, files_of_export
from trtllm_export.options import ConvertOptions, PathArg, Progress, SourceOptions, TargetOptions, check_options, select
from trtllm_export.plan.plan import Plan, WeightFile
from trtllm_export.sources.checkpoint import Checkpoint, open_checkpoint
from trtllm_export.sources.tokenizers import nemo1_section
from trtllm_export.storage.documents import json_bytes
from trtllm_export.stream.bands import StaleScale
from trtllm_export.stream.resume import ExportJob
from trtllm_export.stream.staging import Staging, published
from trtllm_export.stream.writer import write_weights
from trtllm_export.targets.nemo import CONFIG_NAME
from trtllm_export.targets.peft import plan_peft
from trtllm_export.targets.planning import plan_export

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class Conversion:
    out: Path
    checkpoint: Checkpoint = field(repr=False)
    plan: Plan = field(repr=False)
    files: list[WeightFile] = field(repr=False)  # this job's share of the plan
    free_bytes: int  # on the output's disk, beforehand
    kept: int = 0  # files that an earlier run had finished
    missing_ranks: list[int] = field(default_factory=list)  # that other jobs have yet to write

    @property
    def notes(self) -> list[str]:
        notes = [*self.checkpoint.notes, *self.plan.notes]
        if unknown := self.checkpoint.unknown_fields:
            notes.append(f"These config fields are not understood, and have no effect: {', '.join(unknown)}.")
        return list(dict.fromkeys(notes))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def convert(
    source: PathArg,
    out: PathArg,
    *,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ConvertOptions],
) -> Conversion:
    """Convert `source` into the folder `out`, or with format="nemo" into that file. Refusals raise ExportError.

    With `dry_run`, everything that needs no weight is checked and planned, and nothing is written.
    """
    check_options(options, ConvertOptions)
    is_archive, ranks = options.get("format") == "nemo", options.get("ranks")
    if is_archive and (ranks is not None or options.get("ray")):
        raise ExportError("--format nemo is one file, written by one job", "Leave out --ranks and --ray.")
    staging = Staging(out, overwrite, files_of_export, shared=ranks is not None, is_file=is_archive)
    nearby = next(folder for folder in staging.work.parents if folder.is_dir())
    scratch = nearby if os.access(nearby, os.W_OK) else None
    checkpoint = open_checkpoint(source, scratch=scratch, **select(options, SourceOptions))
    target: TargetOptions = select(options, TargetOptions)
    if checkpoint.adapter and target.get("format") == "hf":
        plan = plan_peft(checkpoint, checkpoint.adapter, target)
    else:
        plan = plan_export(checkpoint, **target)
        if checkpoint.missing_tokenizer:
            raise checkpoint.missing_tokenizer
    _check_places(checkpoint, staging, options, dry_run)
    conversion = Conversion(Path(out), checkpoint, plan, _share_of(plan, options), staging.free_bytes())
    if options.get("quantize") == "fp8" or options.get("kv_cache"):
        _convert_with_scales(conversion, staging, options, dry_run, progress)
    elif not dry_run:
        (_write_archive if is_archive else _write_folder)(conversion, staging, options, progress)
    return conversion


def _check_places(checkpoint: Checkpoint, staging: Staging, options: ConvertOptions, dry_run: bool) -> None:
    out, root = staging.out, Path(checkpoint.label).resolve()
    origins = {file.origin for file in checkpoint.weights.files}
    if (root.is_dir() and out.is_relative_to(root)) or any(
        Path(path).resolve().is_relative_to(out) for path in origins
    ):
        raise ExportError(f"{staging.label} overlaps the source, which is never written to", "Choose another -o.")
    if options.get("ray") and any(file.spool for file in checkpoint.weights.files):
        raise ExportError(f"{checkpoint} is compressed, so Ray's workers cannot read it in place", "Unpack it first.")
    # Whether other jobs' work is this job's too can be told only with the lock, which a dry run does not take.
    if not staging.work.exists() and (not staging.shared or (dry_run and not staging.owned(out))):
        staging.check_destination()


def _share_of(plan: Plan, options: ConvertOptions) -> list[WeightFile]:
    if (ranks := options.get("ranks")) is None:
        return plan.files
    count = 1 + max(file.rank for file in plan.files)
    if (beyond := [rank for rank in ranks if rank not in range(count)]) or not ranks:
        raise ExportError(
            f"--ranks names {listing(beyond, 'and') or 'nothing'}", f"This export has ranks 0 to {count - 1}."
        )
    return [file for file in plan.files if file.rank in ranks]


def _convert_with_scales(
    conversion: Conversion, staging: Staging, options: ConvertOptions, dry_run: bool, progress: Progress | None
) -> None:
    from trtllm_export.scales import ScaleFinder

    finder = ScaleFinder(conversion.checkpoint, options)
    if dry_run:
        return
    if not staging.work.exists():
        staging.require_room(conversion.size)

    def attempt(trust_stored: bool) -> None:
        scales = finder.find(trust_stored)
        conversion.plan = plan_export(conversion.checkpoint, scales=scales, **select(options, TargetOptions))
        conversion.plan.notes += scales.notes
        conversion.files = _share_of(conversion.plan, options)
        _write_folder(conversion, staging, options, progress)

    try:
        attempt(trust_stored=not staging.shared)  # a job that sees only its own ranks could not tell that one is stale
    except StaleScale:
        attempt(trust_stored=False)


def _small_files(checkpoint: Checkpoint, plan: Plan) -> dict[str, bytes]:
    files = {path: json_bytes(document) for path, document in plan.documents.items()}
    if checkpoint.adapter:
        return files
    if checkpoint.tokenizer:
        folder = "tokenizer/" if plan.format == "trtllm" else ""
        return files | {folder + name: data for name, data in checkpoint.tokenizer.files().items()}
    return files | ({"generation_config.json": json_bytes(checkpoint.generation)} if checkpoint.generation else {})


def _write_folder(conversion: Conversion, staging: Staging, options: ConvertOptions, progress: Progress | None) -> None:
    small_files = _small_files(conversion.checkpoint, conversion.plan)
    manifest = describe_export(conversion.checkpoint, conversion.plan, options, small_files, conversion.notes)
    write = write_weights
    if address := options.get("ray"):
        from trtllm_export.stream.cluster import write_weights_on_ray

        write = partial(write_weights_on_ray, address)
    with staging:
        job = ExportJob(staging, manifest, conversion.plan.files)
        conversion.kept = len(conversion.files)
        if not job.join(conversion.files):
            return
        with job.claim(conversion.files) as files:
            conversion.kept -= len(files)
            staging.require_room(sum(file.size for file in files) + sum(map(len, small_files.values())))
            try:
                write(files, [job.scratch_path(file) for file in files], job.mark_finished, progress)
            except ExportError:
                if not address:  # a cluster's failure says nothing about the source
                    job.discard()
                raise
        conversion.missing_ranks = job.finish(small_files)


def _write_archive(
    conversion: Conversion, staging: Staging, options: ConvertOptions, progress: Progress | None
) -> None:
    with needs_extra("runtime", "--format nemo"):
        from trtllm_export.stream.nemo_archive import write_nemo

    checkpoint, plan = conversion.checkpoint, conversion.plan
    section, small_files = nemo1_section(checkpoint.tokenizer) if checkpoint.tokenizer else (None, {})
    config = plan.documents[CONFIG_NAME] | ({"tokenizer": section} if section else {})
    small_files = {CONFIG_NAME: yaml.safe_dump(config, sort_keys=False).encode()} | small_files
    manifest = describe_export(checkpoint, plan, options, small_files, conversion.notes)
    with published(staging.label, staging.overwrite, files_of_export, is_file=True) as path:
        staging.require_room(plan.size)
        write_nemo(path, plan.files[0], small_files, manifest, progress)
