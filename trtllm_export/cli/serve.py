from typing import Any

import click

from trtllm_export.cli.engine_options import PassingCommand, deployment_options, echo_status


@click.command("serve", cls=PassingCommand)
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True, help="The server has no authentication.")
@click.option("--port", type=click.IntRange(1, 65535), default=8000, metavar="N", show_default=True)
@deployment_options
def command(model: str, **options: Any) -> None:
    """Serve an engine or a Hugging Face folder over OpenAI's API.

    FLAGS go to trtllm-serve.
    """
    from trtllm_export.commands.serve import serve

    serve(model, status=echo_status, **options)
