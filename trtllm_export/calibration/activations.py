"""The range of a model's activations on sample text, from which FP8 scales are made."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError, needs_extra
from trtllm_export.base.options import PathArg
from trtllm_export.runtime.text.codec import Codec
from trtllm_export.runtime.text.prompts import label_of, pieces, read_texts, shipped_texts

if TYPE_CHECKING:
    from trtllm_export.sources.checkpoint import Checkpoint
    from trtllm_export.sources.tokenizers import Tokenizer

_SEQUENCE = 512  # tokens
_HELD_VALUES = 1 << 26  # of hidden states at once; more text takes more passes over the layers
_CONVERSATIONS = 2


def calibration_texts(path: PathArg | None) -> list[str]:
    """The paragraphs of a text file, the texts of a JSON Lines file, or by default the built-in ones."""
    texts = shipped_texts("calibration") if path is None else read_texts(path)
    sizes = list(map(len, texts))
    for found, limit, unit in (
        (sum(sizes), limits.CALIBRATION_CHARACTERS, "characters"),
        (max(sizes), limits.PROMPT_CHARACTERS, "characters in one paragraph"),
        (len(sizes), limits.TEXT_FILE_ENTRIES, "texts"),
    ):
        if path is not None and found > limit:
            raise ExportError(
                f"{label_of(path)} is over the limit of {limit:,} {unit}",
                "A few hundred typical samples are enough. Keep the first of them.",
            )
    return texts


def require_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.tokenizer is None:
        raise ExportError(f"{checkpoint} cannot be calibrated without a tokenizer", "Pass one with --tokenizer.")
    return checkpoint.tokenizer


def measure_activations(
    checkpoint: Checkpoint, texts: Sequence[str], device: str = "cpu"
) -> dict[tuple[int, str], float]:
    """The largest magnitude at each layer's sites.

    "qkv", "dense", "fc" and "proj" are the inputs of those linears; "kv" is the keys, after RoPE, and the values.
    """
    with needs_extra("runtime", "calibration"):
        import torch

        from trtllm_export.runtime.interface import Peaks
        from trtllm_export.runtime.opening import ReferenceBackend
        from trtllm_export.runtime.tensors import find_device
    from trtllm_export.targets.planning import plan_export

    label, spec = str(checkpoint), checkpoint.spec
    tokenizer = require_tokenizer(checkpoint)
    if spec.stack != "causal":
        raise ExportError(f"{label} cannot be calibrated", "Only decoder-only models can.")
    stack = ReferenceBackend.of_plan(plan_export(checkpoint, format="trtllm"), label).stacks(find_device(device))[""]
    sequences = _sequences(Codec(tokenizer, label), texts, min(spec.context, _SEQUENCE), spec.vocab)

    peaks = [Peaks() for _ in range(spec.layers)]
    # Besides its hidden state, each token has a row of the attention mask, and its rotations.
    with torch.inference_mode():
        for group in _groups(sequences, _HELD_VALUES // (spec.hidden + _SEQUENCE + 2 * spec.head_size)):
            if not group:
                raise ExportError("the calibration text has no tokens", "Give --calibration a file of ordinary text.")
            streams = [stack.begin(torch.tensor([ids])) for ids in group]
            for index, probe in enumerate(peaks):
                layer = stack.layer(index)
                for at, (hidden, step) in enumerate(streams):
                    streams[at] = layer(hidden, step, probe), step
                del layer
                if not all(map(math.isfinite, probe.peaks.values())):
                    raise ExportError(
                        f"layer {index} of {label} gives values that are not finite", "It cannot be calibrated."
                    )
    return {(index, site): peak for index, probe in enumerate(peaks) for site, peak in probe.peaks.items()}


def _sequences(codec: Codec, texts: Sequence[str], length: int, vocab: int) -> Iterator[list[int]]:
    for ids in _encoded(codec, [piece for text in texts for piece in pieces(text)]):
        known = [token for token in ids if token < vocab]
        yield from (known[start : start + length] for start in range(0, len(known), length))


def _encoded(codec: Codec, texts: Sequence[str]) -> Iterator[list[int]]:
    yield from map(codec.encode, texts)
    if "default" in codec.tokenizer.chat_templates:  # a template's marker tokens often have the largest activations
        for question, answer in zip(texts[:_CONVERSATIONS], reversed(texts), strict=False):
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            try:
                yield codec.encode_chat(turns, awaiting_reply=False)
            except ExportError:
                break  # the template wants other roles; the plain texts remain


def _groups(sequences: Iterable[list[int]], most_tokens: int) -> Iterator[list[list[int]]]:
    group: list[list[int]] = []
    tokens = 0
    for ids in sequences:
        if group and tokens + len(ids) > most_tokens:
            yield group
            group, tokens = [], 0
        group.append(ids)
        tokens += len(ids)
    yield group
