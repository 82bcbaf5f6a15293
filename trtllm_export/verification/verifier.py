"""The course of a verification: compare what can be compared, and put the findings into words."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

import torch

from trtllm_export.base.errors import listing
from trtllm_export.base.limits import TEXT_TOKENS
from trtllm_export.base.options import Progress
from trtllm_export.model.spec import ModelSpec
from trtllm_export.runtime.hf.stack import HfStack
from trtllm_export.runtime.opening import OpenModel, ReferenceBackend
from trtllm_export.runtime.reference.stack import ReferenceStack
from trtllm_export.runtime.text.codec import Codec
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.verification.calibrated_scales import check_input_scales
from trtllm_export.verification.dtypes import wrong_dtypes
from trtllm_export.verification.hf_settings import misnamed_class
from trtllm_export.verification.layers import StackComparison, Streams
from trtllm_export.verification.pairing import (
    AnyStack,
    Pairing,
    compare_described,
    describe,
    pair_stacks,
    pair_unloaded,
)
from trtllm_export.verification.proof import History, WeightProof
from trtllm_export.verification.results import Difference, Verification
from trtllm_export.verification.settings import comparable
from trtllm_export.verification.token_checks import Sample, compare_tokenizers, sample_tokens

TOKENS = 128
QUANTISED_TOKENS = 2048  # the loss needs more of them than a search for faults does
NOTABLE_LOSS = 0.05  # of perplexity
_LISTED_WEIGHTS = 5


@dataclass
class Verifier:
    """One original, and the ways to hold a model against it."""

    original: OpenModel
    result: Verification
    device: torch.device
    texts: list[str]
    tokens: int | None
    own_text: bool  # `texts` are the user's, and all of them are wanted
    max_kl: float
    stacks: dict[str, AnyStack] = field(init=False)

    def __post_init__(self) -> None:
        self.stacks = dict(self.original.backend.stacks(self.device, deferred=True))
        self.last = list(self.stacks.values())[-1]
        self.codec = Codec(self.original.tokenizer, self.original.label) if self.original.tokenizer else None
        if self.original.is_nemo:
            tool = "TensorRT-LLM" if self.original.source and self.original.source.format == "trtllm" else "NeMo"
            self.result.notes.append(
                f"The original is a {tool} checkpoint, so both sides rest on this package's reader. "
                "If the model has a Hugging Face original, verify against that too."
            )

    def _note_weaker_proof(self, model: OpenModel) -> None:
        if isinstance(model.backend, ReferenceBackend) and isinstance(self.original.backend, ReferenceBackend):
            self.result.notes += [
                f"No causal transformers class fits {side.label}, so it runs through the reference runtime. That is "
                "a weaker proof: a mistake in the runtime or in the mapping table would be on both sides."
                for side in (self.original, model)
                if side.source
            ]

    def _has_same_stacks(self, names: list[str]) -> bool:
        if set(names) != self.stacks.keys():
            self._add_settings([Difference("the number of stacks", len(names), len(self.stacks), fails=True)])
        return set(names) == self.stacks.keys()

    def _add_settings(self, differences: list[Difference]) -> None:
        self.result.checks["settings"] = "agree"
        self.result.settings += differences
        self.result.failures += [str(difference) for difference in differences if difference.fails]

    def check_engine_settings(self, described: dict[str, ModelSpec]) -> bool:
        """Whether the two can be run side by side."""
        if not self._has_same_stacks(list(described)):
            return False
        for name, stack in self.stacks.items():
            self._add_settings(compare_described(described[name], True, stack, _prefix(name)))
        return all(comparable(described[name], describe(stack)) for name, stack in self.stacks.items())

    def check_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        codec = Codec(tokenizer, self.result.model) if tokenizer else None
        compare_tokenizers(codec, self.codec, self.result)
        self.codec = self.codec or codec

    def check_vocabulary(self, vocab: int, tokenizer: Tokenizer | None, extra_tokens_win: bool = False) -> None:
        """Rows that no token names are padding, which may be dropped, or kept as long as it is never chosen."""
        expected = self.last.sizes.vocab
        if vocab < expected:
            may_have_padding = self.original.is_nemo or self.original.tokenizer  # else every row counts as a token
            fails = not may_have_padding or bool(self.codec and vocab < self.codec.tokenizer.size)
        else:
            fails = extra_tokens_win and tokenizer is not None and vocab > tokenizer.size
        difference = Difference("vocabulary size", vocab, expected, fails)
        if vocab != expected:
            self.result.settings.append(difference)
        if fails:
            consequence = ", and the extra rows get chosen" if extra_tokens_win else ""
            self.result.failures.append(f"{difference}{consequence}")

    def sample(self, vocab: int, context: int) -> Sample:
        usual = QUANTISED_TOKENS if self.result.quantization else TOKENS
        wanted = self.tokens or (TOKENS if not self.codec else TEXT_TOKENS if self.own_text else usual)
        shortest = min(context, *(stack.sizes.context for stack in self.stacks.values()))
        sample = sample_tokens(self.codec, self.texts, wanted, min(vocab, self.last.sizes.vocab), shortest)
        if self.own_text and not self.tokens and sample.is_cut:
            self.result.notes.append(f"Only the text's first {wanted:,} tokens were run. --tokens raises that limit.")
        return sample

    def inputs(self, sample: Sample) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each stack's ids, and the tokens that it should predict. A decoder is fed its encoder's text."""
        ids = torch.tensor(sample.rows)
        if len(self.stacks) == 1:
            return [(ids, torch.tensor(sample.targets()))]
        assert isinstance(self.last, ReferenceStack)
        start = torch.full_like(ids[:, :1], self.last.graph.start_token or 0)
        return [(ids, None), (torch.cat([start, ids[:, :-1]], 1), torch.full_like(ids, -1))]

    def check_model(self, model: OpenModel, history: History, progress: Progress | None) -> None:
        stacks: dict[str, AnyStack] = dict(model.backend.stacks(self.device, deferred=True))
        last, result = list(stacks.values())[-1], self.result
        self._note_weaker_proof(model)
        result.quantization = str(last.quantization) or None
        names = list(stacks) if self._has_same_stacks(list(stacks)) else []
        pairings = {name: pair_stacks(stacks[name], self.stacks[name], _prefix(name)) for name in names}
        for pairing in pairings.values():
            self._add_settings(pairing.settings)
        may_be_source = history.original_is_export and not history.model_is_export  # and then it is not at fault
        if isinstance(last, HfStack) and not may_be_source:
            theirs = self.last.model.module if isinstance(self.last, HfStack) else None
            self._add_settings(misnamed_class(last.model.module, theirs))
        self.check_tokenizer(model.tokenizer)
        if not pairings or not all(pairing.comparable for pairing in pairings.values()):
            return

        # Each layer is counted twice: when its weights have been compared, and when it has run.
        on_layer = _counter(progress, 2 * sum(stack.sizes.layers for stack in stacks.values()))
        proof = self._compare_weights(model, stacks, pairings, history, on_layer)
        loans = proof.judge()

        sample = self.sample(last.sizes.vocab, min(stack.sizes.context for stack in stacks.values()))
        memory: Streams | None = None
        for name, (ids, targets) in zip(stacks, self.inputs(sample), strict=True):
            tolerances = pairings[name].tolerances
            comparison = StackComparison(stacks[name], self.stacks[name], result, _prefix(name), loans, tolerances)
            memory = comparison.finish(comparison.run(ids, memory, on_layer), targets)
        proof.mark_layers()
        self.check_vocabulary(last.sizes.vocab, model.tokenizer, comparison.extra_tokens_win)

    def _compare_weights(
        self,
        model: OpenModel,
        stacks: dict[str, AnyStack],
        pairings: dict[str, Pairing],
        history: History,
        on_layer: Callable[[], None],
    ) -> WeightProof:
        proof, last = WeightProof(history, self.result), list(stacks)[-1]
        for name, pairing in pairings.items():
            stack, (weights, expected) = stacks[name], pairing.weights()
            if isinstance(stack, ReferenceStack) and not model.source:
                self.result.failures += wrong_dtypes(weights, stack.graph.dtype, _prefix(name))
            proof.add(weights, expected, _prefix(name), has_head=name == last, spec=pairing.spec)
        proof.add(*pair_unloaded(stacks[last], self.last, self.result), _prefix(last), has_head=True)
        proof.compare(on_layer)
        if rows := self._calibration_rows(history):
            check_input_scales(proof.lossy, self.last, rows)
        return proof

    def _calibration_rows(self, history: History) -> list[list[int]]:
        """The tokens from which the model's input scales came, if the original can be made to give the same again."""
        tokenizer, original = self.original.tokenizer, self.last
        if not history.calibration or not tokenizer or not self.codec:
            return []
        is_split = isinstance(original, ReferenceStack) and original.graph.tp > 1  # no rank sees a whole input
        tells_date = "strftime_now" in tokenizer.chat_templates.get("default", "")
        # `round` may have run in bfloat16, in which a token can go to another expert.
        may_reroute = history.method == "round" and describe(original).facts["experts"]
        return [] if is_split or tells_date or may_reroute else history.calibration(self.codec, original.sizes)

    def conclude(self) -> None:
        result = self.result
        tolerated = [str(difference) for difference in result.settings if not difference.fails]
        if failing := [difference.setting for difference in result.settings if difference.fails]:
            result.checks["settings"] = f"differ in {listing(failing, 'and')}"
        result.notes += [f"{difference[0].upper()}{difference[1:]}." for difference in tolerated]
        result.failures += _divergences(result)
        if result.float16_overflows:
            result.notes.append(
                f"Activations would overflow float16, first in {result.float16_overflows[0]}. "
                "Export with --dtype bfloat16 or float32."
            )
        if result.quantization and result.logits and not result.logits.kl <= self.max_kl:
            advice = "" if result.failures else ". Use more bits, --method gptq or --keep, or raise the limit"
            result.failures.append(f"KL is {result.logits.kl:.3g}, which exceeds --max-kl {self.max_kl:g}{advice}")
        loss = result.logits and result.logits.perplexity_change
        if result.quantization and result.passed and loss and loss > NOTABLE_LOSS:
            result.notes.append(
                f"The quantisation is done right, but it raises perplexity by {loss:.0%}. "
                "Try the model on your own task before you deploy it, or use a finer mode."
            )


def _divergences(result: Verification) -> list[str]:
    """The first, and then a few of the wrong weights."""
    faults, failures = list(result.wrong_weights), []
    if layer := result.first_divergence:
        part = layer.worst
        own = [fault for fault in faults if fault.layer == layer.name]
        if cause := next((fault for fault in own if fault.part == part.part), own[0] if own else None):
            faults.remove(cause)
            failures.append(f"the first divergence is in {layer.name}, {cause.part}: {cause}")
        else:
            failures.append(
                f"the first divergence is in {layer.name}, {part.part}: "
                f"its relative error is {part.error:.2g}, against a tolerance of {part.tolerance:.2g}"
            )
    failures += [f"in {fault.layer}, {fault}" for fault in faults[:_LISTED_WEIGHTS]]
    if unlisted := faults[_LISTED_WEIGHTS:]:
        failures.append(f"--json lists these and {len(unlisted):,} more under wrong_weights")
    return failures


def _prefix(stack: str) -> str:
    return f"{stack} " if stack else ""


def _counter(progress: Progress | None, total: int) -> Callable[[], None]:
    done = count(1)
    return lambda: progress(next(done), total) if progress else None
