"""The command line. Each command is a thin layer over the Python function of the same name."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from copy import copy
from importlib import import_module
from typing import Any

import click

from trtllm_export.base.arguments import PATHS, normalises_arguments
from trtllm_export.base.errors import ExportError, listing
from trtllm_export.base.version import __version__

# Each lives in the module of its name, and is imported only when it runs.
COMMANDS = ["inspect", "convert", "verify", "generate", "build", "export", "serve", "triton", "bench"]
COMMANDS += ["doctor", "completion"]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = copy(import_module(f"{__name__}.{cmd_name}").command)
        if ctx.resilient_parsing:  # the shell is asking
            from trtllm_export.cli.completion import completing_paths

            command.params = list(map(completing_paths, command.params))
        assert command.callback
        command.callback = _explaining_system_errors(normalises_arguments(command.callback))
        return command

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # as stderr has it, for file names that are not UTF-8
        try:
            return super().invoke(ctx)
        except ExportError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(1)


def _explaining_system_errors(callback: Callable[..., Any]) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        try:
            return callback(**arguments)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except OSError as error:
            cause = error.strerror or str(error)
            if isinstance(error.filename, str | os.PathLike):
                files = listing(filter(None, (error.filename, error.filename2)), "and")
                raise ExportError(f"{files}: {cause}") from error
            raise ExportError(cause, f"It concerns {listing([*_paths(arguments), 'standard output'])}.") from error
        except MemoryError as error:
            raise ExportError(f"memory ran out while working on {listing(_paths(arguments), 'and')}") from error

    return call


def _paths(arguments: dict[str, Any]) -> list[str]:
    given = [value for name, value in arguments.items() if name in PATHS and value]
    return [path for value in given for path in ([value] if isinstance(value, str) else value)]


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def cli() -> None:
    """Turn NeMo, Megatron and Hugging Face checkpoints into engines or folders that TensorRT-LLM serves.

    Start with `doctor` and `inspect MODEL`. `export MODEL -o out` and `serve out` are the whole way to a server.
    """


def main() -> None:
    # A scheduler's SIGTERM unwinds like Ctrl-C, so that scratch files go.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Importing and planning make many objects and no garbage, and exiting frees everything anyway.
    gc.set_threshold(1_000_000)
    try:
        cli(prog_name="trtllm-export")
    finally:
        gc.freeze()
