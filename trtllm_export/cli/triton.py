from typing import Any

import click

from trtllm_export.cli.common import echo_notes
from trtllm_export.cli.engine_options import deployment_options


@click.command("triton")
@click.argument("model")
@click.option("-o", "--out", required=True, metavar="REPOSITORY", help="The folder to write.")
@click.option("--templates", metavar="DIR", help="TensorRT-LLM's triton_backend/all_models. By default, the image's.")
@click.option("--streaming", is_flag=True, help="Send tokens as they come (Triton's decoupled mode).")
@deployment_options
@click.option("--release", metavar="VERSION", help="The TensorRT-LLM that will serve. By default, the installed one.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier repository.")
def command(model: str, out: str, **options: Any) -> None:
    """Write a Triton model repository for an engine or a Hugging Face folder."""
    from trtllm_export.commands.triton import triton

    repository = triton(model, out, **options)
    echo_notes(repository.notes)
    click.echo(f"Wrote {out}. Start Triton with a world size of {repository.ranks}, and ask for {repository.model}.")
