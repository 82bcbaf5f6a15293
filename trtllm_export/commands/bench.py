"""`bench`: latency, throughput and memory, over a sweep of batch sizes and lengths."""

import math
import random
import tempfile
from collections.abc import Iterable, Sequence
from itertools import cycle, islice, product
from pathlib import Path
from statistics import mean

from trtllm_export.base import limits
from trtllm_export.base.arguments import normalises_arguments
from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.deploy.bench.meters import Meter, ReferenceMeter, Request, UpstreamMeter
from trtllm_export.deploy.bench.results import BenchRun, Point
from trtllm_export.deploy.serving.deployment import deployable_in, is_hub_folder, open_deployment
from trtllm_export.deploy.upstream.process import Status, quiet
from trtllm_export.deploy.upstream.toolchain import locate
from trtllm_export.runtime.engines.folder import is_engine
from trtllm_export.runtime.text.codec import Codec
from trtllm_export.runtime.text.prompts import Prompt, read_prompts
from trtllm_export.sources.checkpoint import open_checkpoint
from trtllm_export.sources.export_folder import checkpoint_in
from trtllm_export.sources.given_tokenizer import given_tokenizer
from trtllm_export.sources.tokenizers import NoTokenizer, Tokenizer
from trtllm_export.sources.trtllm.checkpoint import open_trtllm_checkpoint

BATCH_SIZES = (1, 8)
LENGTH = 128
BATCHES = 4  # of each size, unless the number of requests is given
RANDOM_TOKENS = 100_000_000  # at one point, at 8 bytes each
CHARACTERS_PER_TOKEN = 16  # several times what any real text has


@normalises_arguments
def bench(
    model: PathArg,
    *,
    batch_sizes: Sequence[int] | None = None,
    input_lengths: Sequence[int] | None = None,
    output_lengths: Sequence[int] | None = None,
    prompts: PathArg | None = None,
    requests: int | None = None,
    reference: bool = False,
    device: str = "cpu",
    tp: int | None = None,
    pp: int | None = None,
    tokenizer: PathArg | None = None,
    label: str | None = None,
    flags: Sequence[str] = (),
    status: Status = quiet,
) -> BenchRun:
    """Engines, and Hugging Face folders where it is installed, go through trtllm-bench, which also gets `flags`.

    Anything else is timed on the reference runtime, on `device`.
    """
    if min([*(batch_sizes or ()), *(input_lengths or ()), 1 if requests is None else requests]) < 1:
        raise ExportError("batch sizes, input lengths and the number of requests must be 1 or more")
    if (most := max(BATCHES * max(batch_sizes or [1]), requests or 1)) > limits.TEXT_FILE_ENTRIES:
        raise ExportError(
            f"{most:,} requests are too many to measure at one point",
            f"The most is {limits.TEXT_FILE_ENTRIES:,}. Lower --batch-sizes or --requests.",
        )
    if min(output_lengths or [2]) < 2:
        raise ExportError("--output-lengths must be 2 or more", "The time per token starts at the second one.")
    label = label or str(model)
    model = checkpoint_in(model) if reference else deployable_in(model)
    if reference and is_engine(model):
        raise ExportError(f"{model} is an engine, which the reference runtime cannot run", "Pass its checkpoint.")
    lines = read_prompts(prompts) if prompts else None
    with tempfile.TemporaryDirectory(prefix="trtllm-export-") as scratch:
        meter: Meter
        if is_engine(model) or (not reference and is_hub_folder(Path(model)) and locate("trtllm-bench")):
            meter = UpstreamMeter(open_deployment(model, tp, pp, tokenizer), flags, Path(scratch))
        elif flags or {tp, pp} - {None, 1}:
            raise ExportError(
                f"{model} would be timed on the reference runtime",
                "--tp, --pp and further flags are for trtllm-bench, which takes engines and Hugging Face folders.",
            )
        else:
            meter = ReferenceMeter(model, device)
        stored = _encode(lines, model, tokenizer, meter.context, bool(input_lengths)) if lines else None
        sweep = []
        sizes = _batch_sizes(meter, batch_sizes)
        for prompt, output, batch in product(input_lengths or [0], output_lengths or [0], sizes):
            count = batch * math.ceil((requests or max(BATCHES * batch, len(stored or ()))) / batch)  # whole batches
            sweep.append((batch, _workload(meter, stored, prompt, output, count)))
        points = []
        for number, (batch, pending) in enumerate(sweep, 1):
            workload = list(pending)
            lengths = (round(mean(len(ids) for ids, _ in workload)), workload[0].new_tokens)
            status(f"{model}: {number} of {len(sweep)}: batch {batch}, {lengths[0]} tokens in, {lengths[1]} out")
            timing = meter.measure(workload, batch)
            points.append(Point(batch, *lengths, len(workload), **timing._asdict()))
    return BenchRun(label, meter.runtime, meter.hardware, points)


def _batch_sizes(meter: Meter, given: Sequence[int] | None) -> Sequence[int]:
    most = meter.largest_batch
    if given and most and max(given) > most:
        if isinstance(meter, ReferenceMeter):
            raise ExportError(
                f"a batch of {max(given):,} is more than the reference runtime's limit of {most:,}",
                "Lower --batch-sizes.",
            )
        raise ExportError(
            f"a batch of {max(given)} is more than the engine's limit of {most}",
            "Lower --batch-sizes, or build with a larger --max-batch-size.",
        )
    return given or sorted({min(size, most or size) for size in BATCH_SIZES})


def _encode(
    prompts: list[Prompt], model: PathArg, tokenizer: PathArg | None, context: int, will_be_cut: bool
) -> list[tuple[list[int], Prompt]]:
    if all(prompt.ids for prompt in prompts):
        return [(prompt.ids or [], prompt) for prompt in prompts]
    found: Tokenizer | None
    if tokenizer is not None or is_engine(model) or open_trtllm_checkpoint(model):
        found = given_tokenizer(tokenizer or model)
    elif (found := open_checkpoint(model).tokenizer) is None:
        raise NoTokenizer.because(model)
    codec = Codec(found, str(model))

    def encode(line: Prompt) -> list[int]:
        if line.text and will_be_cut:
            return codec.encode(line.text[: context * CHARACTERS_PER_TOKEN])
        line.check_length(codec.encode, context)
        return codec.encode_chat(line.messages) if line.messages else codec.encode(line.text or "")

    return [(line.ids or encode(line), line) for line in prompts]


def _workload(
    meter: Meter, stored: list[tuple[list[int], Prompt]] | None, prompt: int, output: int, count: int
) -> Iterable[Request]:
    """A length of 0 is the default. Requests are checked now, so that a sweep does not fail halfway, and made later."""
    usual = max(2, min(LENGTH, meter.context // 2))
    if stored is None:
        length = prompt or usual
        meter.check(Request(range(length), output or usual))
        if count * length > RANDOM_TOKENS:
            raise ExportError(
                f"{count:,} prompts of {length:,} tokens are too many to measure at one point",
                f"The most is {RANDOM_TOKENS:,} tokens in all. Lower --batch-sizes, --requests or --input-lengths.",
            )
        vocabulary = list(range(meter.vocab))  # so that all prompts share one object for each token
        draw = random.Random(0)  # all different, so that no cache of prefixes can help
        return (Request(draw.choices(vocabulary, k=length), output or usual) for _ in range(count))
    requests = []
    for ids, line in stored:
        if not ids or max(ids) >= meter.vocab:
            problem = f"has token {max(ids)}, and the model only {meter.vocab:,}" if ids else "has no tokens"
            raise ExportError(f"{line.origin} {problem}", "Correct or remove that line.")
        if len(ids) >= prompt:
            requests.append(Request(ids[: prompt or None], output or usual))
            meter.check(requests[-1])
    if not requests:
        longest = max(len(ids) for ids, _ in stored)
        raise ExportError(f"no prompt has {prompt:,} tokens", f"The longest has {longest:,}. Lower --input-lengths.")
    return islice(cycle(requests), count)
