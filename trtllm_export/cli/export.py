import json
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trtllm_export.base.errors import listing
from trtllm_export.cli.common import (
    Spelled,
    device_option,
    echo_notes,
    gate_options,
    json_option,
    let_idle_threads_sleep,
    progress_display,
    source_options,
    target_options,
)
from trtllm_export.cli.convert import as_document, show_plan
from trtllm_export.cli.engine_options import PassingCommand, build_options, echo_status
from trtllm_export.cli.job_file import read_job
from trtllm_export.cli.old_flags import from_old_flags, split_old_flags

OLD_FLAGS = "trtllm_export.old_flags"  # where the context keeps them


class _ExportCommand(PassingCommand):
    def own_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[OLD_FLAGS], args = split_old_flags(args)
        return args


@click.command("export", cls=_ExportCommand)
@click.argument("source", required=False)
@click.option("-o", "--out", metavar="OUT", help="The folder or URL for checkpoint/ and engine/.")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
    help="A YAML job file of these same options.",
)
@click.option(
    "--format", type=Spelled("format", without=("nemo",)), help="hf is for TensorRT-LLM 1.3, and needs no engine."
)
@target_options
@source_options
@build_options
@click.option("--against", metavar="ORIGINAL", help="What to verify against. By default, SOURCE.")
@gate_options
@device_option
@click.option("--no-verify", is_flag=True, help="Skip the verification.")
@click.option("--no-engine", is_flag=True, help="Stop after the verification.")
@click.option("--overwrite", is_flag=True, help="Replace the results of steps whose inputs or options have changed.")
@click.option("--dry-run", is_flag=True, help="Check the options and show the plan, and write nothing.")
@json_option
@click.pass_context
def command(ctx: click.Context, /, config: str | None, flags: list[str], **options: Any) -> None:
    """Convert, verify and build, skipping the steps that are already done.

    FLAGS go to trtllm-build. The flags of NVIDIA's export_to_trt_llm.py are accepted too.
    """
    typed = {name: options[name] for name in options if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    job = read_job(Path(config), ctx) if config else {}
    for layer in (from_old_flags(ctx.meta[OLD_FLAGS], typed), {**typed, "flags": flags}):
        overrides = {**(job.get("overrides") or {}), **(layer.get("overrides") or {})}
        job |= {**layer, "overrides": overrides, "flags": [*job.get("flags", ()), *layer.get("flags", ())]}
    if "source" not in job or "out" not in job:
        raise click.UsageError("Give SOURCE and --out, here or in the file of --config.")

    from trtllm_export.commands.export import export

    as_json, dry_run = job.pop("as_json", False), job.get("dry_run", False)
    let_idle_threads_sleep()
    with progress_display("calibrating") as calibrating, progress_display("converting") as converting:
        result = export(progress=converting, calibration_progress=calibrating, status=echo_status, **job)
    echo_notes(result.notes)
    if as_json:
        places = {"checkpoint": str(result.checkpoint), "engine": result.engine and str(result.engine)}
        plan = result.conversion and as_document(result.conversion, dry_run)
        document = places | {"steps": result.steps, "dry_run": dry_run, "plan": plan, "notes": result.notes}
        document["loss"] = result.loss
        click.echo(json.dumps(document, indent=2))
    elif dry_run:
        if result.conversion:
            show_plan(result.conversion)
        click.echo(f"Would {listing(result.steps, 'and')}, to give {result.engine or result.checkpoint}")
    else:
        click.echo(f"Exported {result.engine or result.checkpoint}" + (f"; {result.loss}" if result.loss else ""))
