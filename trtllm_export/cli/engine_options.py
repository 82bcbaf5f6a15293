"""Options and parsing that the commands around engines share."""

import click

from trtllm_export.cli.common import POSITIVE, option_group

# These arrive as the keyword arguments of BuildOptions.
build_options = option_group(
    click.option("--max-batch-size", type=POSITIVE, metavar="N", help="Requests at a time.  [default: 64]"),
    click.option(
        "--max-seq-len",
        type=POSITIVE,
        metavar="N",
        help="Tokens of prompt and output together.  [default: the model's context, up to 8192]",
    ),
    click.option("--max-input-len", type=POSITIVE, metavar="N", help="Tokens of prompt.  [default: --max-seq-len]"),
    click.option("--max-num-tokens", type=POSITIVE, metavar="N", help="Tokens in one step, over all requests."),
    click.option(
        "--adapter", "adapters", metavar="FOLDER", multiple=True, help="A PEFT adapter to attach. May be repeated."
    ),
    click.option("--docker", is_flag=True, help="Run trtllm-build in NVIDIA's image."),
    click.option("--image", metavar="NAME", help="Another image for --docker."),
)

deployment_options = option_group(
    click.option("--tp", type=POSITIVE, metavar="N", help="Tensor-parallel ranks, for a Hugging Face folder."),
    click.option("--pp", type=POSITIVE, metavar="N", help="Pipeline stages, for a Hugging Face folder."),
    click.option("--tokenizer", metavar="PATH", help="A tokenizer file, folder or hub name, in place of the engine's."),
)


class PassingCommand(click.Command):
    """Hands whatever follows `--` to the callback as `flags`, so that none of it is mistaken for an argument."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        remaining = super().parse_args(ctx, self.own_arguments(ctx, args[:end]))
        ctx.params["flags"] = args[end + 1 :]
        return remaining

    def own_arguments(self, ctx: click.Context, args: list[str]) -> list[str]:
        return args

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- FLAGS...]"]


def echo_status(line: str) -> None:
    click.echo(line, err=True)
