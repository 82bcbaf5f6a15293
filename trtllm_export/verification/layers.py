"""Two stacks run side by side, a layer at a time, to prove that they use their weights alike.

Each part of the model is given the original's input and the original's values for its weights, so rounding needs no
allowance, and its error is its own. The model also runs by itself, for the logits.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trtllm_export.runtime.interface import LayerStack, Peaks, Probe
from trtllm_export.runtime.rounding import Rounding
from trtllm_export.runtime.tensors import row_blocks
from trtllm_export.verification.activation_scales import activation_scale_errors
from trtllm_export.verification.metrics import LOGITS_AT_ONCE, LogitComparison, relative_error
from trtllm_export.verification.pieces import Loan
from trtllm_export.verification.results import LayerErrors, PartError, Verification

TOLERANCE = 2e-4  # the same float32 sums in another order
FLOAT16_MAX = torch.finfo(torch.float16).max
_SITE_NAMES = {"kv": "keys and values", "dense": "attention heads", "proj": "inside of the MLP"}
_TRIED_TOKENS = 1024  # of the vocabulary, to see that the head is used alike


class _Recorder(Peaks):
    """Keeps each part's output, and passes on another model's if it has any. Rounds nothing."""

    def __init__(self, forced: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        self.forced = forced or {}
        self.outputs: dict[str, Tensor] = {}

    def part(self, name: str, output: Tensor) -> Tensor:
        self.outputs[name] = output
        self.record(name, output)
        forced = self.forced.get(name, output)
        return (forced if forced.shape == output.shape else output).clone()  # some classes add to it in place

    def site(self, name: str, values: Tensor, rounding: Rounding | None, expert: int | None = None) -> Tensor:
        self.record(_SITE_NAMES.get(name, f"input of {name}"), values)
        return values

    def errors(self, truth: "_Recorder") -> dict[str, float]:
        return {
            part: relative_error(self.outputs[part], it) for part, it in truth.outputs.items() if part in self.outputs
        }


class _Rounder(Probe):
    """Rounds as the kernels do, and keeps the values that each calibrated scale was given."""

    def __init__(self) -> None:
        self.scaled: dict[tuple[str, Rounding], list[Tensor]] = defaultdict(list)

    def site(self, name: str, values: Tensor, rounding: Rounding | None, expert: int | None = None) -> Tensor:
        if rounding and rounding.scheme.has_input_scale and values.numel():
            self.scaled[name, rounding].append(values)
        return super().site(name, values, rounding)


@dataclass(frozen=True)
class Streams:
    """The hidden states of the two models, each running by itself."""

    model: Tensor
    original: Tensor


@dataclass
class StackComparison:
    model: LayerStack
    original: LayerStack
    result: Verification
    prefix: str  # of the layers' names
    loans: dict[str, Loan]  # by the layer's name
    tolerances: dict[str, float]  # of the parts that TensorRT-LLM only approximates
    extra_tokens_win: bool = False

    def _add(self, name: str, errors: dict[str, float], accumulated: float) -> LayerErrors:
        parts = [PartError(part, error, self.tolerances.get(part, TOLERANCE)) for part, error in errors.items()]
        self.result.layers.append(LayerErrors(name, parts, accumulated))
        return self.result.layers[-1]

    def _loan(self, name: str) -> Loan:
        return self.loans.get(name) or Loan([])

    def run(self, ids: Tensor, memory: Streams | None, on_layer: Callable[[], None]) -> Streams:
        """Records the embedding and each layer, and returns the streams before the final norm."""
        own, theirs = (memory.model, memory.original) if memory else (None, None)
        name = f"{self.prefix}embedding"
        expected, self.original_step = self.original.begin(ids, theirs)
        found, self.own_step = self.model.begin(ids, own)
        with self._loan(name).lent():
            forced, self.forced_step = self.model.begin(ids, theirs)
        self._add(name, {"output": relative_error(forced, expected)}, relative_error(found, expected))
        streams = Streams(found, expected)
        for index in range(self.model.sizes.layers):
            streams = self._layer(index, streams)
            on_layer()
        return streams

    def _layer(self, index: int, streams: Streams) -> Streams:
        name, truth, quantised = f"{self.prefix}layer {index}", _Recorder(), bool(str(self.model.quantization))
        model, loan = self.model.layer(index), self._loan(name)
        expected = truth.part("output", self.original.layer(index)(streams.original, self.original_step, truth))
        self._note_peaks(name, truth.peaks)

        seen = _Recorder()
        found = seen.part("output", model(streams.model, self.own_step, Probe() if quantised else seen))
        # With the very same weights, and inputs as good as the original's, that one pass has shown all there is to see.
        if quantised or loan or not max(seen.errors(truth).values()) <= TOLERANCE:
            seen = _Recorder(truth.outputs)
            with loan.lent():
                seen.part("output", model(streams.original, self.forced_step, seen))
        layer = self._add(name, seen.errors(truth), relative_error(found, expected))
        if quantised:
            rounded = model(streams.original, self.forced_step, rounder := _Rounder())
            layer.parts.extend(activation_scale_errors(rounder.scaled))
            layer.quantization_loss = relative_error(rounded - streams.original, expected - streams.original)
        return Streams(found, expected)

    def _note_peaks(self, layer: str, peaks: dict[str, float]) -> None:
        part, peak = max(peaks.items(), key=lambda item: item[1])
        self.result.peak_activation = max(self.result.peak_activation or 0.0, peak)
        if peak > FLOAT16_MAX:
            self.result.float16_overflows.append(f"{layer}, {part}: {peak:.3g}")

    def finish(self, streams: Streams, targets: Tensor | None) -> Streams:
        """Records the final norm and, given the tokens to predict, the head. Returns the normed streams."""
        name = self.prefix + ("output" if targets is None else "head")
        normed = Streams(self.model.final_norm(streams.model), self.original.final_norm(streams.original))
        vocab, inputs = min(self.model.sizes.vocab, self.original.sizes.vocab), normed.original.flatten(0, -2)
        with self._loan(name).lent():
            errors = {"final norm": relative_error(self.model.final_norm(streams.original), normed.original)}
            if targets is not None:
                tried = range(min(vocab, _TRIED_TOKENS))
                errors["logits"] = relative_error(self.model.logits(inputs, tried), self.original.logits(inputs, tried))
        self._add(name, errors, relative_error(normed.model, normed.original))
        if targets is not None:
            self._compare_logits(normed.model.flatten(0, -2), inputs, targets.flatten(), vocab)
        return normed

    def _compare_logits(self, ours: Tensor, theirs: Tensor, targets: Tensor, vocab: int) -> None:
        comparison = LogitComparison(targets)
        for tokens in row_blocks(range(vocab), len(ours), LOGITS_AT_ONCE):
            comparison.add(self.model.logits(ours, tokens), self.original.logits(theirs, tokens))
        self.result.logits = comparison.result()
        extra = row_blocks(range(vocab, self.model.sizes.vocab), len(ours), LOGITS_AT_ONCE)
        best = comparison.model.best
        self.extra_tokens_win = any((self.model.logits(ours, tokens).amax(-1).cpu() > best).any() for tokens in extra)
