import json
import time
from typing import TYPE_CHECKING, Any

import click

from trtllm_export.base.errors import format_bytes, listing
from trtllm_export.cli import common

if TYPE_CHECKING:
    from trtllm_export.commands.convert import Conversion


@click.command()
@click.argument("source")
@click.option("-o", "--out", required=True, metavar="OUT", help="The folder or URL, or with --format nemo the file.")
@common.format_option
@common.target_options
@common.source_options
@common.device_option
@click.option(
    "--ranks", metavar="0-3,8", callback=common.parse_ranks, help="Write only these; other jobs write the rest."
)
@click.option("--ray", metavar="ADDRESS", help="Spread the work over this Ray cluster.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export, once the new one is complete.")
@click.option("--dry-run", is_flag=True, help="Show the plan and the disk that it needs, and write nothing.")
@common.json_option
def command(source: str, out: str, dry_run: bool, as_json: bool, **options: Any) -> None:
    """Convert a NeMo, Megatron, Hugging Face or TensorRT-LLM checkpoint."""
    started = time.monotonic()
    from trtllm_export.commands.convert import convert

    with common.progress_display("calibrating") as calibrating, common.progress_display("writing") as writing:
        conversion = convert(
            source, out, dry_run=dry_run, progress=writing, calibration_progress=calibrating, **options
        )
    common.echo_notes(conversion.notes)
    if as_json:
        click.echo(json.dumps(as_document(conversion, dry_run), indent=2))
        return
    if dry_run:
        show_plan(conversion)
        return
    if conversion.was_up_to_date:
        click.echo(f"{out} is up to date: {_summary(conversion)}.")
        return
    kept = ""
    if conversion.kept:
        kept = f", {conversion.kept} of {len(conversion.files)} weight files kept from an earlier run"
    click.echo(f"Wrote {out}: {_summary(conversion)}, in {time.monotonic() - started:.1f} s{kept}.")
    if missing := conversion.missing_ranks:
        ranks = "ranks" if len(missing) > 1 else "rank"
        click.echo(f"It is complete once other jobs have written {ranks} {listing(missing, 'and')}.")


def as_document(conversion: "Conversion", dry_run: bool) -> dict[str, Any]:
    checkpoint, plan = conversion.checkpoint, conversion.plan
    return {
        "source": checkpoint.source,
        "source_commit": checkpoint.commit,
        "out": str(conversion.out),
        "model_type": checkpoint.model_type,
        "format": plan.format,
        "dtype": plan.dtype,
        "ranks": 1 + max(file.rank for file in plan.files),
        "files": [{"path": file.path, "rank": file.rank, "bytes": file.size} for file in conversion.files],
        "bytes": conversion.size,
        "free_bytes": conversion.free_bytes,
        "dry_run": dry_run,
        "complete": not dry_run and not conversion.missing_ranks,
        "missing_ranks": conversion.missing_ranks,
        "up_to_date": conversion.was_up_to_date,
        "kept": conversion.kept,
        "notes": conversion.notes,
    }


def _summary(conversion: "Conversion") -> str:
    plan = conversion.plan
    return f"{conversion.checkpoint.model_type} as {plan.format}, {plan.dtype}, {format_bytes(conversion.size)}"


def show_plan(conversion: "Conversion") -> None:
    click.echo(f"Would write {conversion.out}: {_summary(conversion)}")
    rows = [(file.path, f"{format_bytes(file.size):>9}  {len(file.tensors):,} tensors") for file in conversion.files]
    rows += [(path, "") for path in conversion.plan.documents]
    if (tokenizer := conversion.checkpoint.tokenizer) and not conversion.checkpoint.adapter:
        rows.append(("tokenizer", f"{tokenizer.kind}, {tokenizer.size:,} tokens"))
    width = max(len(name) for name, _ in rows)
    for name, detail in rows:
        click.echo(f"  {name:{width}}  {detail}".rstrip())
    if conversion.free_bytes is None:
        return
    verdict = ", which is too little" if conversion.size > conversion.free_bytes else ""
    click.echo(f"Disk needed: {format_bytes(conversion.size)}. Free: {format_bytes(conversion.free_bytes)}{verdict}.")
