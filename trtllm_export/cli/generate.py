import json
from typing import Any

import click

from trtllm_export.cli.common import POSITIVE, Spelled, device_option, echo_notes, source_options


@click.command("generate")
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--input", "input_file", metavar="FILE", help="JSON Lines of prompts, or - for stdin. Prints JSON Lines.")
@click.option("--max-new-tokens", type=POSITIVE, metavar="N", help="By default the model's own setting, or 128.")
@click.option("--chat", is_flag=True, help="Put each prompt through the chat template, as the user's message.")
@click.option("--system", metavar="TEXT", help="A system message. Implies --chat.")
@click.option("--greedy", is_flag=True, help="Always take the likeliest token.")
@click.option("--temperature", type=click.FloatRange(min=0), metavar="X", help="0 is greedy.")
@click.option("--top-k", type=click.IntRange(min=0), metavar="N", help="Sample among the N likeliest; 0 is no limit.")
@click.option(
    "--top-p", type=click.FloatRange(0, 1, min_open=True), metavar="X", help="Nucleus sampling; 1 is no limit."
)
@click.option("--repetition-penalty", type=click.FloatRange(0, min_open=True), metavar="X", help="1 is none.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. May be repeated.")
@click.option("--seed", type=int, metavar="N", help="Makes sampling repeatable.")
@click.option("--batch-size", type=POSITIVE, metavar="N", default=8, show_default=True, help="Prompts run at once.")
@click.option("--dtype", type=Spelled("dtype"), help="To compute in. By default, the model's.")
@device_option
@source_options
def command(model: str, prompt: str | None, input_file: str | None, **options: Any) -> None:
    """Generate text from a NeMo, Hugging Face or TensorRT-LLM checkpoint, or from an engine.

    Sampling options that are left unset come from the model's generation config.
    """
    from trtllm_export.commands.generate import generate
    from trtllm_export.generation.results import Completion
    from trtllm_export.runtime.text.prompts import read_prompts

    if (prompt is None) == (input_file is None):
        raise click.UsageError("Give either a PROMPT or --input FILE.")
    if options["greedy"] and options["temperature"]:
        raise click.UsageError("--greedy contradicts --temperature.")

    def print_line(completion: Completion) -> None:
        fields = completion.prompt.fields
        renamed = {} if "prompt" in fields else {"text": "prompt"}  # the answer takes the name "text"
        line = {
            **{renamed.get(key, key): value for key, value in fields.items()},
            "text": completion.text,
            "token_ids": completion.token_ids,
            "prompt_tokens": completion.prompt_tokens,
            "finish_reason": completion.finish_reason,
        }
        click.echo(json.dumps(line))

    def print_text(index: int, text: str) -> None:
        click.echo(text, nl=False, color=True)  # or click would drop escape codes from the text when it is piped

    if input_file is not None:
        generation = generate(model, read_prompts(input_file), on_completion=print_line, **options)
    else:
        generation = generate(model, prompt or "", on_text=print_text, **options)
        click.echo()
    echo_notes(generation.notes)
    speed = f"{generation.tokens_per_second:.1f} tokens/s"
    click.echo(f"{generation.new_tokens:,} new tokens in {generation.seconds:.2f} s: {speed}", err=True)
