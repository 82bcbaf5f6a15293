"""`generate`: text from a model in any form."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from trtllm_export.base import limits
from trtllm_export.base.arguments import normalised
from trtllm_export.base.errors import ExportError, listing, needs_extra
from trtllm_export.base.options import DtypeName, PathArg, SourceOptions, check_options
from trtllm_export.deploy.serving.deployment import deployable_in
from trtllm_export.generation.results import Completion, Generation
from trtllm_export.generation.sampling import Sampling, check_settings, not_applied
from trtllm_export.runtime.text.prompts import PromptLike, given_prompts
from trtllm_export.sources.export_folder import checkpoint_in

if TYPE_CHECKING:
    from typing_extensions import Unpack


def generate(
    model: PathArg,
    prompts: PromptLike | Sequence[PromptLike],
    *,
    max_new_tokens: int | None = None,
    greedy: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    chat: bool = False,
    system: str | None = None,
    batch_size: int = 8,
    dtype: DtypeName | None = None,
    device: str = "cpu",
    on_text: Callable[[int, str], None] | None = None,
    on_completion: Callable[[Completion], None] | None = None,
    **options: Unpack[SourceOptions],
) -> Generation:
    """Continue each prompt. Settings that are left unset come from the model's generation config.

    A prompt is a text, a list of chat messages, a Prompt, or a dictionary such as a line of `--input`.
    `on_text` gets a prompt's index and each piece of its text as it appears. `on_completion` is called in the
    prompts' order. The nth prompt is sampled with `seed + n`.
    """
    given = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
    }
    check_options(options, SourceOptions)
    # One by one, since `prompts` is text here, and a file everywhere else.
    model, dtype, device = normalised("model", model), normalised("dtype", dtype), normalised("device", device)
    batch_size = normalised("batch_size", batch_size)
    check_settings(given | {"seed": seed})
    stops = [stop] if isinstance(stop, str) else list(stop)
    if "" in stops:
        raise ExportError("a stop word cannot be empty")
    limits.check_limit("a stop word", max(map(len, stops), default=0), limits.STOP_CHARACTERS, "characters")
    requests = given_prompts(prompts)
    model = deployable_in(model) if find_spec("tensorrt_llm") else checkpoint_in(model)
    with needs_extra("runtime", "generate"):
        import transformers  # noqa: F401

        from trtllm_export.generation.decoding import open_decoder

    decoder = open_decoder(model, options, dtype, device)
    sampling = Sampling.resolve(given, greedy, decoder.defaults, str(model))
    first_seed = random.getrandbits(32) if seed is None else seed
    sequences = []
    for index, prompt in enumerate(requests):
        sequences.append(decoder.sequence(prompt, chat, system, sampling, (first_seed + index) % (1 << 63), stops))
        sequences[-1].on_text = on_text and partial(on_text, index)

    completions = []
    with decoder.loaded() as complete:
        started = time.perf_counter()
        for at in range(0, len(sequences), batch_size):
            batch = sequences[at : at + batch_size]
            complete(batch)
            for sequence in batch:
                completions.append(sequence.completion())
                if on_completion:
                    on_completion(completions[-1])
        seconds = time.perf_counter() - started
    cut = [completion.prompt.origin for completion in completions if completion.finish_reason == "context"]
    notes = [f"The model's context of {decoder.context:,} tokens ran out for {listing(cut, 'and', 3)}."] if cut else []
    if ignored := not_applied(decoder.defaults):
        notes.append(f"The generation config also sets {listing(ignored, 'and')}, which generate does not apply.")
    return Generation(completions, seconds, notes)
