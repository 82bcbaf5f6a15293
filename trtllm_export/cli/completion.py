"""Shell completion. click completes commands, options and choices by itself, but not a path that is plain text."""

from copy import copy

import click
from click.shell_completion import CompletionItem, get_completion_class

from trtllm_export.base.arguments import PATHS


class _PathText(click.ParamType):  # type: ignore[type-arg,unused-ignore]  # generic only in later releases
    """Unchecked, unlike click.Path, since it may be a URL or a hub name."""

    name = "text"

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


def completing_paths(param: click.Parameter) -> click.Parameter:
    if param.name in PATHS and param.type is click.STRING:
        param = copy(param)
        param.type = _PathText()
    return param


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete commands, options and paths.

    \b
    In ~/.bashrc:                  eval "$(trtllm-export completion bash)"
    In ~/.zshrc, after compinit:   eval "$(trtllm-export completion zsh)"
    In ~/.config/fish/config.fish: trtllm-export completion fish | source
    """
    completion = get_completion_class(shell)
    assert completion
    click.echo(completion(ctx.find_root().command, {}, "trtllm-export", "_TRTLLM_EXPORT_COMPLETE").source())
