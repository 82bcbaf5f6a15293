import sys
from typing import Any

import click

from trtllm_export.cli.common import device_option, gate_options, let_idle_threads_sleep, source_options


@click.command("verify")
@click.argument("model")
@click.option("--against", metavar="ORIGINAL", required=True, help="A NeMo, Hugging Face or TensorRT-LLM checkpoint.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.option("--verbose", is_flag=True, help="Draw the chart of the layers even if all is well.")
@gate_options
@click.option(
    "--tokens",
    type=click.IntRange(min=2),
    metavar="N",
    help="How many to run. Of the built-in text, 128, or 2,048 if quantised.",
)
@device_option
@source_options
def command(model: str, against: str, as_json: bool, verbose: bool, **options: Any) -> None:
    """Check that MODEL computes what ORIGINAL does, and say where it does not.

    Compares settings, tokenizers, checksums, every weight, each layer and the logits. Exits with 1 on a mismatch.
    The source options describe ORIGINAL, and default to those in MODEL's export.json.
    """
    from trtllm_export.cli.report import layer_progress, report_lines
    from trtllm_export.commands.verify import verify

    let_idle_threads_sleep()
    with layer_progress() as progress:
        result = verify(model, against, progress=progress, **options)
    click.echo(result.to_json() if as_json else "\n".join(report_lines(result, verbose)))
    if not result.passed:
        sys.exit(1)
