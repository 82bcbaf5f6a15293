from pathlib import Path
from typing import Any

import click

from trtllm_export.base.arguments import normalises_arguments
from trtllm_export.cli.common import POSITIVE, device_option
from trtllm_export.cli.engine_options import PassingCommand, deployment_options, echo_status
from trtllm_export.output.places import write_whole


def _numbers(text: str) -> list[int]:
    return sorted({click.IntRange(1, 1 << 24)(word) for word in text.split(",")})


@click.command("bench", cls=PassingCommand)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--batch-sizes", type=_numbers, metavar="N,N...", help="Requests at a time.  [default: 1,8]")
@click.option(
    "--input-lengths", type=_numbers, metavar="N,N...", help="Tokens of each prompt.  [default: 128, or the file's own]"
)
@click.option("--output-lengths", type=_numbers, metavar="N,N...", help="Tokens to generate.  [default: 128]")
@click.option("--prompts", metavar="FILE", help="JSON Lines, in place of random tokens.")
@click.option("--requests", type=POSITIVE, metavar="N", help="For each point.  [default: four batches]")
@click.option("--reference", is_flag=True, help="Measure the reference runtime, even if trtllm-bench is installed.")
@device_option
@deployment_options
@click.option("--label", help="The run's name in tables and plots. By default, its path.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("-o", "--out", metavar="FILE", help="Also save the JSON, for a later comparison.")
@click.option("--plot", metavar="FILE", help="Draw latency against throughput, as .png, .svg or .pdf.")
@click.option("--overwrite", is_flag=True, help="Replace earlier results, or an earlier plot.")
@normalises_arguments
def command(
    models: list[str], as_json: bool, out: str | None, plot: str | None, overwrite: bool, **options: Any
) -> None:
    """Measure latency, throughput and memory.

    Give several models, or .json files of earlier results, to compare them. FLAGS go to trtllm-bench.
    """
    from trtllm_export.commands.bench import bench
    from trtllm_export.deploy.bench import results as bench_results

    saved = {model: bench_results.read_results(model) for model in models if Path(model).suffix == ".json"}
    if options["label"] and len(models) - len(saved) > 1:
        raise click.UsageError("--label names one run, but several models would be measured")
    # A file that is also an input loses nothing: its runs are written again.
    replaceable = [path for path in (out, plot) if path] if overwrite else list(saved)
    bench_results.check_outputs(out, plot, replaceable)
    runs = []
    for number, model in enumerate(models, 1):
        runs += saved[model] if model in saved else [bench(model, status=echo_status, **options)]
        if out:
            still_to_come = [run for later in models[number:] for run in saved.get(later, ())]
            write_whole(Path(out), bench_results.results_json(runs + still_to_come))  # in case the next model fails
    click.echo(bench_results.results_json(runs).rstrip() if as_json else bench_results.results_table(runs))
    if plot:
        bench_results.plot_results(runs, plot)
