"""Options and output that commands share."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any, TypeVar

import click

from trtllm_export.base import limits
from trtllm_export.base.arguments import CHOICES, normalised
from trtllm_export.base.errors import ExportError, format_bytes
from trtllm_export.base.options import Progress
from trtllm_export.storage.documents import parse_yaml

Command = TypeVar("Command", bound=Callable[..., Any])
POSITIVE = click.IntRange(min=1)


def option_group(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


class Spelled(click.Choice):  # type: ignore[type-arg]  # generic only since click 8.2
    """One of the choices of the argument `name`, in any of its usual spellings."""

    def __init__(self, name: str, without: tuple[str, ...] = ()) -> None:
        super().__init__([choice for choice in CHOICES[name] if choice and choice not in without])
        self.argument = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with suppress(ExportError):  # click has its own words for that
            value = normalised(self.argument, value)
        return None if value is None else super().convert(value, param, ctx)


def _parse_overrides(ctx: click.Context, param: click.Parameter, settings: tuple[str, ...]) -> dict[str, Any] | None:
    overrides: dict[str, Any] = {}
    for setting in settings:
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or not name:
            raise click.BadParameter(f"{setting!r} is not FIELD=VALUE")
        try:
            value = parse_yaml(text, repr(text), blanks_as_text=True)
            normalised("overrides", {name: value})
        except ExportError as error:
            raise click.BadParameter(str(error)) from error
        if name in overrides and overrides[name] != value:
            raise click.BadParameter(f"{name} is set twice, to {overrides[name]!r} and to {value!r}. Remove one.")
        overrides[name] = value
    return overrides or None


def parse_ranks(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    spans = []
    for part in text.split(","):
        bounds = re.fullmatch(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", part)
        if not bounds or int(bounds[1]) > int(bounds[2] or bounds[1]):
            raise click.BadParameter(f"{text!r} is not a list such as 0-3,8")
        spans.append((int(bounds[1]), int(bounds[2] or bounds[1])))
    ranks: list[int] = []
    for first, last in sorted(spans):
        ranks += range(max(first, ranks[-1] + 1) if ranks else first, last + 1)
    return ranks


# These arrive as the keyword arguments of options.SourceOptions.
source_options = option_group(
    click.option("--tokenizer", metavar="PATH", help="Use the tokenizer of this file, folder, model or hub name."),
    click.option("--no-tokenizer", is_flag=True, help="Go without a tokenizer, keeping every embedding row."),
    click.option("--lora", metavar="ADAPTER", help="A PEFT, NeMo or Bridge adapter to merge into the weights."),
    click.option(
        "--set",
        "overrides",
        metavar="FIELD=VALUE",
        multiple=True,
        callback=_parse_overrides,
        help="Replace a field of the source's config. The value is YAML.",
    ),
    click.option("--sliding-window", type=POSITIVE, metavar="N", help="Tokens that a windowed layer sees."),
    click.option("--context-length", type=POSITIVE, metavar="N", help="The longest sequence that the model takes."),
    click.option(
        "--model-map",
        metavar="FILE",
        help="Your own mapping tables. Only a Hugging Face source falls back to the built-in ones.",
    ),
)

format_option = click.option(
    "--format",
    type=Spelled("format"),
    help="trtllm for an engine of TensorRT-LLM 1.2, hf for 1.3.  [default: trtllm, or nemo if OUT ends in .nemo]",
)

# These, with format_option, arrive as the keyword arguments of options.TargetOptions.
target_options = option_group(
    click.option("--dtype", type=Spelled("dtype"), help="By default, the source's."),
    click.option("--tp", type=POSITIVE, metavar="N", default=1, help="Tensor-parallel ranks."),
    click.option("--pp", type=POSITIVE, metavar="N", default=1, help="Pipeline stages."),
    click.option("--ep", type=POSITIVE, metavar="N", default=1, help="Expert-parallel groups among the --tp ranks."),
    click.option("--parallel-embedding", is_flag=True, help="Split the embedding across ranks instead of copying it."),
    click.option("--quantize", type=Spelled("quantize"), help="Store the layers' matrices in fewer bits."),
    click.option(
        "--method", type=Spelled("method"), help="By default gptq for 4 bits, and round, which is quick, for 8."
    ),
    click.option("--keep", metavar="PATTERN", multiple=True, help="Leave the modules of this name unquantised."),
    click.option("--kv-cache", type=Spelled("kv_cache"), help="Quantise the KV cache."),
    click.option("--calibration", metavar="FILE", help="Text or JSON Lines like your prompts, to quantise for."),
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
gate_options = option_group(
    click.option(
        "--text", metavar="FILE", help=f"Text or JSON Lines to verify on, up to {limits.TEXT_TOKENS:,} tokens of it."
    ),
    click.option(
        "--max-kl",
        type=click.FloatRange(min=0),
        default=limits.MAX_KL,
        show_default=True,
        metavar="X",
        help="The most that a quantised model may lose.",
    ),
)

device_option = click.option("--device", default="cpu", show_default=True, help="The torch device that runs the model.")


def let_idle_threads_sleep() -> None:
    """Before torch is imported. Spinning gains nothing on verify's coarse work, and costs much on a busy machine."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def echo_notes(notes: Iterable[str]) -> None:
    for note in notes:
        click.echo(f"note: {note}", err=True)


@contextmanager
def progress_display(action: str) -> Iterator[Progress]:
    """A bar in bytes on a terminal; elsewhere a plain line every few seconds."""
    if not sys.stderr.isatty():
        yield _plain_progress(action)
        return
    from tqdm import tqdm

    bars: list[Any] = []  # one, from the first report to the last, since other steps come before and after

    def advance(done: int, total: int) -> None:
        if not bars:
            bars.append(tqdm(desc=action, total=total, unit="B", unit_scale=True, leave=False, delay=0.2))
        bars[0].update(done - bars[0].n)
        if done == total:
            bars.pop().close()

    try:
        yield advance
    finally:
        for bar in bars:
            bar.close()


def _plain_progress(action: str, interval: float = 5.0) -> Progress:
    started = shown = 0.0

    def report(done: int, total: int) -> None:
        nonlocal started, shown
        now = time.monotonic()
        if not done or not started:
            started = shown = now
            click.echo(f"{action}: {format_bytes(total)}", err=True)
        elif now - shown >= interval:
            shown, left = now, (now - started) * (total - done) / done
            click.echo(f"{action}: {format_bytes(done)} of {format_bytes(total)}, {left:.0f} s left", err=True)

    return report
