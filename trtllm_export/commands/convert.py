"""`convert`: open, plan, check, write, publish."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from trtllm_export.base.arguments import is_store_url, normalises_arguments
from trtllm_export.base.errors import ExportError, TransientError, listing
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
from trtllm_export.output.manifest import MANIFEST_NAME, Manifest, describe_export, encode_manifest, inventory_of_export
from trtllm_export.output.mending import EarlierExport, out_of_date
from trtllm_export.output.prefix import Prefix
from trtllm_export.output.provenance import source_stamp
from trtllm_export.output.records import FileRecord
from trtllm_export.output.resume import ExportJob
from trtllm_export.output.staging import Staging
from trtllm_export.output.uploads import UploadJob
from trtllm_export.sources.checkpoint import Checkpoint, open_checkpoint
from trtllm_export.sources.export_folder import checkpoint_in
from trtllm_export.sources.tokenizers import nemo1_section
from trtllm_export.storage.documents import json_bytes
from trtllm_export.storage.places import Place, as_place, contains
from trtllm_export.storage.versions import Versions
from trtllm_export.stream.writer import write_weights
from trtllm_export.targets.nemo import CONFIG_NAME
from trtllm_export.targets.plan import Plan, WeightFile
from trtllm_export.targets.planning import plan_export

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class Conversion:
    out: Place  # a Path, or the text of a URL
    checkpoint: Checkpoint = field(repr=False)
    plan: Plan = field(repr=False)
    files: list[WeightFile] = field(repr=False)  # this job's share of the plan
    free_bytes: int | None  # on the output's disk, beforehand; None for an object store
    kept: int = 0  # files that an earlier run had finished
    missing_ranks: list[int] = field(default_factory=list)  # that other jobs have yet to write
    was_up_to_date: bool = False  # the whole export was there already, and nothing was written

    @property
    def notes(self) -> list[str]:
        notes = [*self.checkpoint.notes, *self.plan.notes]
        written = self.plan.documents.get("config.json", {}) if self.plan.format == "hf" else {}
        if unknown := [name for name in self.checkpoint.unknown_fields if name not in written]:
            notes.append(f"These config fields are unknown, and are not applied: {', '.join(unknown)}.")
        return list(dict.fromkeys(notes))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@normalises_arguments
def convert(
    source: PathArg,
    out: PathArg,
    *,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    calibration_progress: Progress | None = None,
    **options: Unpack[ConvertOptions],
) -> Conversion:
    """Convert `source` into the folder `out`, or with format="nemo" into that file. Refusals raise ExportError.

    With `dry_run`, everything that needs no weight is checked and planned, and nothing is written.
    """
    options["format"] = options.get("format") or format_of(out)
    converter = Converter(checkpoint_in(source), out, overwrite, options)
    converter.check_destination(dry_run)
    return converter.conversion if dry_run else converter.write(progress, calibration_progress)


class Converter:
    """Making one opens the source, plans the export and refuses bad options. No weight is read until `write`."""

    def __init__(
        self,
        source: PathArg,
        out: PathArg,
        overwrite: bool,
        options: ConvertOptions,
        for_engine: bool = False,
        adapters: Sequence[PathArg] = (),
    ) -> None:
        check_options(options, ConvertOptions)
        is_archive, ranks = options.get("format") == "nemo", options.get("ranks")
        if is_archive and (ranks is not None or options.get("ray")):
            raise ExportError("--format nemo is one file, written by one job", "Leave out --ranks and --ray.")
        self.staging: Staging | Prefix
        if is_store_url(out):
            self.staging = Prefix(os.fspath(out), overwrite, shared=ranks is not None, is_file=is_archive)
        else:
            self.staging = Staging(out, overwrite, inventory_of_export, shared=ranks is not None, is_file=is_archive)
        # All that opening reads is there at once when it ends, and every later read is of those same versions.
        with Versions().watching() as self.versions:
            checkpoint = open_checkpoint(source, scratch=self.staging.scratch, **select(options, SourceOptions))
        self.options = options.copy()
        if for_engine and not options.get("dtype") and checkpoint.dtype == "float32":
            self.options["dtype"] = "bfloat16"
            checkpoint.notes.append(
                "The float32 weights are rounded to bfloat16, since an engine has fused attention only in 16 bits. "
                "--dtype float32 keeps them."
            )
        plan = _plan(checkpoint, select(self.options, TargetOptions), self.staging.store)
        if adapters:
            from trtllm_export.commands.attaching import attach_adapters

            with self.versions.watching():
                attach_adapters(adapters, checkpoint, plan, self.staging.scratch)
        _check_places(checkpoint, self.staging, options)
        self.conversion = Conversion(
            as_place(out), checkpoint, plan, _share_of(plan, options), self.staging.free_bytes()
        )
        self.calibrator = None
        if plan.recipe and plan.recipe.files:
            from trtllm_export.calibration.calibrator import Calibrator

            self.calibrator = Calibrator(checkpoint, plan.recipe, self.options)

    def check_destination(self, dry_run: bool) -> None:
        """Whether other jobs' work is this job's too can be told only with the lock, which this does not take."""
        staging = self.staging
        if not staging.has_work and (not staging.shared or (dry_run and not inventory_of_export(staging.out))):
            staging.check_destination(by_checksum=not dry_run)

    def write(
        self, progress: Progress | None, calibration_progress: Progress | None = None, reuse: bool = False
    ) -> Conversion:
        """With `reuse`, as with --ranks, an earlier export that has the very same content is kept."""
        reuse = reuse or self.staging.shared
        if self.staging.is_file:
            self._write_archive(progress)
        else:
            self._write_folder(progress, reuse, calibration_progress)
            if self.calibrator and isinstance(self.staging, Prefix) and not self.conversion.missing_ranks:
                shutil.rmtree(self.staging.store, ignore_errors=True)
        return self.conversion

    def describe(self, small_files: dict[str, bytes]) -> Manifest:
        conversion = self.conversion
        with self.versions.watching():  # it reads the model map again
            return describe_export(conversion.checkpoint, conversion.plan, self.options, small_files, conversion.notes)

    def _calibrate(self, manifest: Manifest, progress: Progress | None) -> str | None:
        """Fill the store at which the plan points, if it does. Returns a digest of that and of the source."""
        conversion, staging, calibrator = self.conversion, self.staging, self.calibrator
        if calibrator is None:
            return None
        if not staging.store.exists():
            staging.require_room(conversion.size + sum(file.size for file in calibrator.recipe.files.values()))
        digest, notes = calibrator.fill(manifest.fingerprint, staging.shared, progress)
        conversion.plan.notes += notes
        manifest.notes = conversion.notes
        return digest

    def _write_folder(self, progress: Progress | None, reuse: bool, calibration_progress: Progress | None) -> None:
        conversion, staging = self.conversion, self.staging
        checkpoint, plan = conversion.checkpoint, conversion.plan
        small_files = _small_files(checkpoint, plan)
        manifest = self.describe(small_files)
        earlier = EarlierExport(staging.out, plan.files, small_files, staging.checksums)
        conversion.kept = len(conversion.files)
        # The long comparison is made without the lock, which other jobs wait for and a read-only folder cannot give.
        can_compare = reuse and not staging.is_interrupted and not self.calibrator
        is_there = can_compare and earlier.is_same_export(conversion.files)
        if is_there and not earlier.lost_files() and not staging.has_work:
            conversion.was_up_to_date = True
            return
        with staging:
            stamp = self._calibrate(manifest, calibration_progress) or source_stamp(checkpoint.weights.files)
            work = manifest, plan.files, stamp
            job = ExportJob(staging, *work) if isinstance(staging, Staging) else UploadJob(staging, *work)
            with job.turn():
                if reuse and earlier.is_same_export(conversion.files):
                    lost = earlier.lost_files()
                    job.restore(earlier, lost, progress)
                    conversion.kept -= sum(file.path in lost for file in conversion.files)
                    conversion.was_up_to_date = not lost
                    return
                if reuse and not staging.overwrite and inventory_of_export(staging.out):
                    raise out_of_date(staging.label)
                job.join()
            with job.claim(conversion.files) as files:
                conversion.kept -= len(files)
                staging.require_room(sum(file.size for file in files) + sum(map(len, small_files.values())))
                self._write_weights(job, files, progress)
            conversion.missing_ranks = job.finish(small_files)

    def _write_weights(self, job: ExportJob | UploadJob, files: list[WeightFile], progress: Progress | None) -> None:
        places = [job.place(file) for file in files]
        if address := self.options.get("ray"):  # a cluster's failure says nothing about the source
            from trtllm_export.stream.cluster import write_weights_on_ray

            write_weights_on_ray(address, files, places, job.mark_finished, progress)
            return
        try:
            write_weights(files, places, job.mark_finished, progress)
        except ExportError as error:
            if not isinstance(error, TransientError):
                job.discard()
            raise

    def _write_archive(self, progress: Progress | None) -> None:
        from trtllm_export.stream.nemo_archive import write_nemo

        checkpoint, plan = self.conversion.checkpoint, self.conversion.plan
        section, small_files = nemo1_section(checkpoint.tokenizer) if checkpoint.tokenizer else (None, {})
        config = plan.documents[CONFIG_NAME] | ({"tokenizer": section} if section else {})
        small_files = {CONFIG_NAME: yaml.safe_dump(config, sort_keys=False).encode()} | small_files
        manifest = self.describe(small_files)

        def listed(members: dict[str, tuple[int, int]]) -> dict[str, bytes]:
            records = {name: FileRecord.of(size, crc) for name, (size, crc) in members.items()}
            return {MANIFEST_NAME: encode_manifest(manifest, records)}

        with self.staging.new_file(plan.size) as archive:
            write_nemo(archive, plan.files[0], small_files, listed, progress)


def _plan(checkpoint: Checkpoint, target: TargetOptions, store: Path) -> Plan:
    if checkpoint.adapter and target.get("format") == "hf":
        from trtllm_export.targets.peft import plan_peft

        return plan_peft(checkpoint, checkpoint.adapter, target)
    plan = plan_export(checkpoint, store=store, **target)
    if checkpoint.missing_tokenizer:
        raise checkpoint.missing_tokenizer
    return plan


def _check_places(checkpoint: Checkpoint, staging: Staging | Prefix, options: ConvertOptions) -> None:
    out, root = staging.out, checkpoint.label
    origins = {file.blob.origin for file in checkpoint.weights.files}
    is_folder = is_store_url(root) or os.path.isdir(root)
    if (is_folder and contains(root, out)) or any(contains(out, origin) for origin in origins):
        raise ExportError(f"{staging.label} overlaps the source, which is never written to", "Choose another -o.")
    if options.get("ray") and any(file.blob.spool for file in checkpoint.weights.files):
        raise ExportError(f"{checkpoint} is compressed, so Ray's workers cannot read it in place", "Unpack it first.")


def _share_of(plan: Plan, options: ConvertOptions) -> list[WeightFile]:
    if (ranks := options.get("ranks")) is None:
        return plan.files
    count = 1 + max(file.rank for file in plan.files)
    if (beyond := [rank for rank in ranks if rank not in range(count)]) or not ranks:
        raise ExportError(
            f"--ranks names {listing(beyond, 'and') or 'nothing'}", f"This export has ranks 0 to {count - 1}."
        )
    return [file for file in plan.files if file.rank in ranks]


def _small_files(checkpoint: Checkpoint, plan: Plan) -> dict[str, bytes]:
    files = {path: json_bytes(document) for path, document in plan.documents.items()}
    if checkpoint.adapter:
        return files
    if checkpoint.tokenizer:
        folder = "tokenizer/" if plan.format == "trtllm" else ""
        return files | {folder + name: data for name, data in checkpoint.tokenizer.files().items()}
    return files | ({"generation_config.json": json_bytes(checkpoint.generation)} if checkpoint.generation else {})
