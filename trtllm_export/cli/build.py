import shlex
from typing import Any

import click

from trtllm_export.cli.common import POSITIVE, echo_notes
from trtllm_export.cli.engine_options import PassingCommand, build_options, echo_status


@click.command("build", cls=PassingCommand)
@click.argument("checkpoint")
@click.option("-o", "--out", required=True, metavar="ENGINE", help="The folder to write.")
@build_options
@click.option("--tp", type=POSITIVE, metavar="N", help="Refuse a checkpoint that is split otherwise.")
@click.option("--pp", type=POSITIVE, metavar="N", help="Likewise, for pipeline stages.")
@click.option("--tokenizer", metavar="PATH", help="A tokenizer file, folder or hub name, in place of the checkpoint's.")
@click.option("--no-tokenizer", is_flag=True, help="Go without a tokenizer.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier engine, once the new one is complete.")
@click.option("--dry-run", is_flag=True, help="Print the command. Needs neither TensorRT-LLM nor a GPU.")
def command(checkpoint: str, out: str, **options: Any) -> None:
    """Build an engine from a TensorRT-LLM or .qnemo checkpoint.

    FLAGS go to trtllm-build, and win over the ones derived from the model.
    """
    from trtllm_export.commands.build import build

    result = build(checkpoint, out, status=echo_status, **options)
    echo_notes(result.notes)
    click.echo("\n".join(map(shlex.join, result.commands)) if options["dry_run"] else f"Built {out}")
