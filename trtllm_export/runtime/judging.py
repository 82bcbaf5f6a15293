"""The course of a verification: compare what can be compared, and put the findings into words."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import torch

from trtllm_export.errors import listing
from trtllm_export.options import Progress
from trtllm_export.runtime.codec import Codec
from trtllm_export.runtime.comparison import StackComparison, Streams
from trtllm_export.runtime.forms import Model, TrtllmForm
from trtllm_export.runtime.interface import Stack
from trtllm_export.runtime.reference import ReferenceStack
from trtllm_export.runtime.results import Difference, Verification
from trtllm_export.runtime.settings import Windows, comparable, compare_settings
from trtllm_export.runtime.token_checks import Sample, compare_tokenizers, sample_tokens
from trtllm_export.runtime.tolerances import derive_tolerances
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.spec import ModelSpec

TOKENS = 128
QUANTISED_TOKENS = 256  # perplexity needs more of them than a search for faults does
NOTABLE_LOSS = 0.05  # of perplexity


@dataclass
class Trial:
    """One original, and the ways to hold a model against it."""

    original: Model
    result: Verification
    device: torch.device
    texts: list[str]
    tokens: int | None

    def __post_init__(self) -> None:
        self.stacks = self.original.form.stacks(self.device)
        self.last = list(self.stacks.values())[-1]
        self.codec = Codec(self.original.tokenizer, self.original.label) if self.original.tokenizer else None
        if self.original.is_nemo:
            self.result.notes.append(
                "The original is a NeMo checkpoint, so both sides rest on this package's reader. "
                "If the model has a Hugging Face original, verify against that too."
            )
        self.note_weaker_proof(self.original)

    def note_weaker_proof(self, side: Model) -> None:
        if side.source and isinstance(side.form, TrtllmForm):
            self.result.notes.append(
                f"No transformers class expresses {side.label}, so it runs through the reference runtime. That is "
                "a weaker proof: a mistake in the runtime or in the mapping table would be on both sides."
            )

    def check_settings(self, described: dict[str, tuple[ModelSpec, Windows]], is_trtllm: bool) -> bool:
        """Whether the two can be run side by side."""
        result = self.result
        result.checks["settings"] = "agree"
        if described.keys() != self.stacks.keys():
            result.settings.append(Difference("the number of stacks", len(described), len(self.stacks), fails=True))
        for name in (name for name in self.stacks if name in described):
            ours, theirs = described[name], (self.stacks[name].spec, self.stacks[name].windows)
            forced_tanh = is_trtllm if ours[0].activation == "gelu_tanh" else isinstance(self.original.form, TrtllmForm)
            result.settings += compare_settings(ours, theirs, forced_tanh, f"{name} ".lstrip())
        result.failures += [str(difference) for difference in result.settings if difference.fails]
        return described.keys() == self.stacks.keys() and comparable(result.settings)

    def check_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        codec = Codec(tokenizer, self.result.model) if tokenizer else None
        compare_tokenizers(codec, self.codec, self.result)
        self.codec = self.codec or codec

    def check_vocabulary(self, vocab: int, tokenizer: Tokenizer | None, extra_tokens_win: bool = False) -> None:
        """Rows that no token names are padding, which may be dropped, or kept as long as it is never chosen."""
        expected = self.last.spec.vocab
        if vocab < expected:
            only_padding_is_unknown = self.original.is_nemo or self.original.tokenizer
            fails = not only_padding_is_unknown or bool(self.codec and vocab < self.codec.tokenizer.size)
        else:
            fails = extra_tokens_win and tokenizer is not None and vocab > tokenizer.size
        if vocab != expected:
            difference = Difference("vocabulary size", vocab, expected, fails)
            self.result.settings.append(difference)
            self.result.failures += [f"{difference}{', and the extra rows get chosen' * extra_tokens_win}"] * fails

    def sample(self, vocab: int, context: int) -> Sample:
        wanted = self.tokens or (QUANTISED_TOKENS if self.result.quantization and self.codec else TOKENS)
        shortest = min(context, *(stack.spec.context for stack in self.stacks.values()))
        return sample_tokens(self.codec, self.texts, wanted, min(vocab, self.last.spec.vocab), shortest)

    def inputs(self, sample: Sample) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each stack's ids, and the tokens that it should predict. A decoder is fed its encoder's text."""
        ids = torch.tensor(sample.rows)
        if len(self.stacks) == 1:
            return [(ids, torch.tensor(sample.targets()))]
        assert isinstance(self.last, ReferenceStack)
        start = torch.full_like(ids[:, :1], self.last.graph.start_token or 0)
        return [(ids, None), (torch.cat([start, ids[:, :-1]], 1), torch.full_like(ids, -1))]

    def check_model(self, model: Model, recomputed: bool, progress: Progress | None) -> None:
        stacks, result = model.form.stacks(self.device), self.result
        self.note_weaker_proof(model)
        last, is_trtllm = list(stacks.values())[-1], isinstance(model.form, TrtllmForm)
        result.quantization = str(last.quantization) or None
        runnable = self.check_settings({name: (s.spec, s.windows) for name, s in stacks.items()}, is_trtllm)
        self.check_tokenizer(model.tokenizer)
        if not runnable:
            return
        sample = self.sample(last.spec.vocab, min(stack.spec.context for stack in stacks.values()))
        memory: Streams | None = None
        on_layer = _counter(progress, list(stacks.values()))
        one_is_trtllm = is_trtllm != isinstance(self.original.form, TrtllmForm)
        for name, (ids, targets) in zip(stacks, self.inputs(sample), strict=True):
            tolerances = derive_tolerances(stacks[name], self.stacks[name], recomputed, one_is_trtllm)
            comparison = StackComparison(stacks[name], self.stacks[name], tolerances, result, f"{name} ".lstrip())
            memory = comparison.finish(comparison.run(ids, memory, on_layer), targets)
        self.check_vocabulary(last.spec.vocab, model.tokenizer, comparison.extra_tokens_win)

    def conclude(self) -> None:
        result = self.result
        tolerated = [str(difference) for difference in result.settings if not difference.fails]
        if failing := [difference.setting for difference in result.settings if difference.fails]:
            result.checks["settings"] = f"differ in {listing(failing, 'and')}"
        result.notes += [f"{difference[0].upper()}{difference[1:]}." for difference in tolerated]
        if layer := result.first_divergence:
            part = layer.worst
            result.failures.append(
                f"the first divergence is in {layer.name}, {part.part}: "
                f"its relative error is {part.error:.2g}, against a tolerance of {part.tolerance:.2g}"
            )
        if result.float16_overflows:
            result.notes.append(
                f"Activations would overflow float16, first in {result.float16_overflows[0]}. "
                "Export with --dtype bfloat16 or float32."
            )
        loss = result.logits and result.logits.perplexity_change
        if result.quantization and result.passed and loss and loss > NOTABLE_LOSS:
            result.notes.append(
                f"The quantisation is done right, but it raises perplexity by {loss:.0%}. "
                "Try the model on your own task before you deploy it, or use a finer mode."
            )


def _counter(progress: Progress | None, stacks: list[Stack]) -> Callable[[], None]:
    total, done = sum(stack.spec.layers for stack in stacks), count(1)
    return lambda: progress(next(done), total) if progress else None
