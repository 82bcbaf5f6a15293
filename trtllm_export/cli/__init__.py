"""The command line. Each command is a thin layer over the Python function of the same name."""

import gc
import os
import signal
import sys
from importlib import import_module
from typing import Any

import click

from trtllm_export import __version__
from trtllm_export.errors import ExportError

# Each lives in the module of its name, and is imported only when it runs.
COMMANDS = ["inspect", "convert", "verify", "generate", "build", "export", "serve", "triton", "bench"]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except (ExportError, OSError) as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def cli() -> None:
    """Turn NeMo checkpoints into TensorRT-LLM checkpoints, engines and Hugging Face folders."""


def main() -> None:
    # A scheduler's SIGTERM unwinds like Ctrl-C, so that scratch files go.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Importing makes many objects and no garbage, and exiting frees everything anyway.
    gc.set_threshold(100_000)
    try:
        cli(prog_name="trtllm-export")
    finally:
        gc.freeze()
