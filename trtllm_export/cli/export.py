import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from trtllm_export.cli.common import (
    device_option,
    echo_notes,
    let_idle_threads_sleep,
    progress_display,
    source_options,
    target_options,
)
from trtllm_export.cli.engine_options import PassingCommand, build_options, echo_status
from trtllm_export.cli.job_file import read_job

OLD_FLAGS = "trtllm_export.old_flags"  # where the context keeps them
TRUTH = {"true": True, "1": True, "false": False, "0": False, "auto": None}


class _OldFlags(argparse.ArgumentParser):
    """The long flags of NVIDIA's export_to_trt_llm.py, under the names of its `TensorRTLLM.export`."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        add = self.add_argument
        add("--nemo_checkpoint", dest="source")
        add("--model_repository", dest="out")
        add("--model_type")
        for name in ("tensor_parallelism_size", "pipeline_parallelism_size", "max_prompt_embedding_table_size"):
            add(f"--{name}", type=int)
        for name in ("input_len", "output_len", "batch_size", "num_tokens", "lora_rank"):
            add(f"--max_{name}", type=int)
        add("--opt_num_tokens", type=int)
        for name in ("use_parallel_embedding", "use_embedding_sharing", "use_mcore_path"):
            add(f"--{name}", action="store_true")
        for name in ("multi_block_mode", "debug_mode"):  # neither changed the engine
            add(f"--{name}", action="store_const", const=None)
        add("--no_paged_kv_cache", dest="paged_kv_cache", action="store_false")
        add("--disable_remove_input_padding", dest="remove_input_padding", action="store_false")
        add("--use_lora_plugin", nargs="?", const="auto", choices=["auto", "float16", "float32", "bfloat16"])
        add("--lora_target_modules", nargs="+")
        add("--export_fp8_quantized", dest="fp8_quantized", type=str.lower, choices=TRUTH)
        add("--use_fp8_kv_cache", dest="fp8_kvcache", type=str.lower, choices=TRUTH)

    def error(self, message: str) -> NoReturn:
        raise click.UsageError(message)


class _ExportCommand(PassingCommand):
    def own_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        old, args = _OldFlags().parse_known_args(args)
        ctx.meta[OLD_FLAGS] = {name: TRUTH[value] if "fp8" in name else value for name, value in vars(old).items()}
        return args


@click.command("export", cls=_ExportCommand)
@click.argument("source", required=False)
@click.option("-o", "--out", metavar="OUT", help="The folder for checkpoint/ and engine/.")
@click.option("--config", type=click.Path(exists=True, dir_okay=False), help="A YAML job file of these same options.")
@click.option("--format", type=click.Choice(["trtllm", "hf"]), help="hf is for TensorRT-LLM 1.3, and needs no engine.")
@target_options
@source_options
@build_options
@click.option("--against", metavar="ORIGINAL", help="What to verify against. By default, SOURCE.")
@device_option
@click.option("--no-verify", is_flag=True, help="Skip the verification.")
@click.option("--no-engine", is_flag=True, help="Stop after the verification.")
@click.option("--overwrite", is_flag=True, help="Replace the results of steps whose inputs or options have changed.")
@click.pass_context
def command(ctx: click.Context, /, config: str | None, flags: list[str], **options: Any) -> None:
    """Convert, verify and build, skipping the steps that are already done.

    FLAGS go to trtllm-build. The long flags of NVIDIA's export_to_trt_llm.py are accepted too.
    """
    typed = {name: options[name] for name in options if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    job = read_job(Path(config), ctx) if config else {}
    for layer in (_from_old_flags(ctx.meta[OLD_FLAGS], typed), {**typed, "flags": flags}):
        overrides = {**(job.get("overrides") or {}), **(layer.get("overrides") or {})}
        job |= {**layer, "overrides": overrides, "flags": [*job.get("flags", ()), *layer.get("flags", ())]}
    if "source" not in job or "out" not in job:
        raise click.UsageError("Give SOURCE and --out, here or in the file of --config.")

    from trtllm_export.pipeline import export

    let_idle_threads_sleep()
    with ExitStack() as display:
        advance = display.enter_context(progress_display("converting"))

        def progress(done: int, total: int) -> None:
            advance(done, total)
            if done == total:
                display.close()  # or the bar would stay through the later steps

        result = export(progress=progress, status=echo_status, **job)
    echo_notes(result.notes)
    click.echo(f"Exported {result.engine or result.checkpoint}")


def _from_old_flags(old: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    if not old:
        return {}
    from trtllm_export.nemo_exporter import ENGINE_FOLDER, translate

    options: dict[str, Any] = {name: old.pop(name) for name in ("source", "out") if name in old}
    if "out" in options:
        options["engine_folder"] = ENGINE_FOLDER
    options |= translate(old)
    if twice := [name for name in options if typed.get(name, options[name]) != options[name]]:
        raise click.UsageError(f"{twice[0]} is given twice, in its old spelling and its new one.")
    return options
