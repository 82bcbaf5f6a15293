"""A verification in words, with a chart of each layer's error."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import click

from trtllm_export.base.options import Progress
from trtllm_export.verification.results import LayerErrors, PartError, Verification

_SMALLEST = -8  # the power of ten at which bars begin; they end at 1
_WIDTH = 24


@contextmanager
def layer_progress() -> Iterator[Progress]:
    from tqdm import tqdm

    with tqdm(desc="verify", unit="step", leave=False, delay=1, disable=None) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update()

        yield advance


def _column(error: float) -> int:
    share = 1 - math.log10(min(max(error, 10.0**_SMALLEST), 1)) / _SMALLEST if math.isfinite(error) else 1
    return round(share * _WIDTH)


def _bar(part: PartError) -> str:
    length = _column(part.error)
    cells = ["#" if column < length else " " for column in range(_WIDTH + 1)]
    cells[_column(part.tolerance)] = "|"
    return "".join(cells)


def _chart_line(layer: LayerErrors, name_width: int) -> str:
    part = layer.worst
    lost = "" if layer.quantization_loss is None else f"{layer.quantization_loss:.1%}"
    line = f"{layer.name:<{name_width}}  {_bar(part)} {part.error:7.1e}  {layer.accumulated:7.1e} {lost:>7}"
    if part.fails:
        return click.style(f"{line}  {part.part}  FAILS", fg="red")
    return f"{line}  {part.part}" if part.error else line


def _chart(result: Verification) -> Iterator[str]:
    width = max(len(layer.name) for layer in result.layers)
    axis = f"1e{_SMALLEST}".ljust(_WIDTH) + "1"
    yield "Relative error of each layer's worst part, on a log scale; | marks its tolerance."
    lost = "lost" if result.quantization else ""
    yield f"{'':<{width}}  {axis} {'own':>7}  {'so far':>7} {lost:>7}".rstrip()
    yield from (_chart_line(layer, width).rstrip() for layer in result.layers)


def _summary(result: Verification) -> dict[str, str]:
    rows: dict[str, str] = {
        name: result.checks[name] for name in ("settings", "tokenizer", "checksums", "weights") if name in result.checks
    }
    if result.quantization:
        worst = ", ".join(f"{layer.name} ({layer.quantization_loss:.1%})" for layer in result.lossiest_layers)
        rows["quantisation"] = f"{result.quantization}; most is lost in {worst}" if worst else result.quantization
    if logits := result.logits:
        rows["logits"] = (
            f"largest error {logits.largest_error:.2g}, KL {logits.kl:.2g}, "
            f"top-1 agreement {logits.top1_agreement:.1%} over {logits.positions:,} tokens"
        )
        if (change := logits.perplexity_change) is not None:
            rows["perplexity"] = (
                f"{logits.original_perplexity:,.2f} before, {logits.model_perplexity:,.2f} after ({change:+.1%})"
            )
    if greedy := result.greedy:
        rows["greedy tokens"] = f"top-1 agreement {greedy.top1_agreement:.1%} over {greedy.tokens:,} tokens"
    if result.peak_activation is not None:
        fit = (
            f"overflows float16 in {len(result.float16_overflows)} layers"
            if result.float16_overflows
            else "fits float16"
        )
        rows["activations"] = f"up to {result.peak_activation:,.0f}, which {fit}"
    return rows


def report_lines(result: Verification, verbose: bool = False) -> Iterator[str]:
    if result.layers and (verbose or result.quantization or not result.passed):
        yield from _chart(result)
        yield ""
    yield from (f"{name:<14}{value}" for name, value in _summary(result).items())
    yield from (f"note: {note}" for note in result.notes)
    yield ""
    if result.passed:
        loss = f"; {result.loss}" if result.loss else ""
        yield click.style("PASSED", fg="green", bold=True) + f": {result.model} matches {result.original}{loss}"
    else:
        yield click.style("FAILED", fg="red", bold=True) + f": {result.model} does not match {result.original}"
        yield from (f"  {failure}." for failure in result.failures)
        if result.loss:
            yield f"  {result.loss}."
