"""Two stacks side by side, a layer at a time.

Each part of the model is given the original's input, so its error is its own: it neither grows with depth nor
spreads to the parts after it. The model also runs by itself, for the logits.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from trtllm_export.engine.config import WEIGHT_BITS
from trtllm_export.runtime.interface import Layer, Peaks, Probe, Stack
from trtllm_export.runtime.metrics import LogitComparison, relative_error, row_errors
from trtllm_export.runtime.results import LayerErrors, PartError, Verification
from trtllm_export.runtime.scales import WEIGHT_SIZE_TOLERANCE, activation_scale_errors, weight_size_errors
from trtllm_export.runtime.stored import row_blocks
from trtllm_export.runtime.tolerances import FLOAT32_NOISE, Tolerances, shake, widened

FLOAT16_MAX = torch.finfo(torch.float16).max
_SITE_NAMES = {"kv": "keys and values", "dense": "attention heads", "proj": "inside of the MLP"}


class _Recorder(Peaks):
    """Keeps each part's output, and passes on another model's if it has any. Rounds nothing."""

    def __init__(self, forced: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        self.forced = forced or {}
        self.outputs: dict[str, Tensor] = {}
        self.scaled: dict[tuple[str, float], list[Tensor]] = defaultdict(list)

    def part(self, name: str, output: Tensor) -> Tensor:
        self.outputs[name] = output
        self.record(name, output)
        return self.forced.get(name, output)

    def site(self, name: str, values: Tensor, scale: float | None) -> Tensor:
        if scale is not None and values.numel():
            self.scaled[name, scale].append(values)
        if name in _SITE_NAMES:
            self.record(_SITE_NAMES[name], values)
        return values


@dataclass(frozen=True)
class Streams:
    """The hidden states of the two models, each running by itself."""

    model: Tensor
    original: Tensor


class StackComparison:
    def __init__(
        self, model: Stack, original: Stack, tolerances: Tolerances, result: Verification, prefix: str
    ) -> None:
        self.model, self.original, self.tolerances, self.result, self.prefix = (
            model,
            original,
            tolerances,
            result,
            prefix,
        )
        self.vocab = min(model.spec.vocab, original.spec.vocab)
        self.quantised = bool(str(model.quantization) or str(original.quantization))

    def run(self, ids: Tensor, memory: Streams | None, on_layer: Callable[[], None]) -> Streams:
        """Records the embedding and each layer, and returns the streams before the final norm."""
        own, theirs = (memory.model, memory.original) if memory else (None, None)
        expected, self.original_step = self.original.begin(ids, theirs)
        found, self.own_step = self.model.begin(ids, own)
        self.forced_step = self.model.begin(ids, theirs)[1] if memory else self.own_step
        self.bias_steps = self._bias_steps(ids, theirs)
        parts = [self._token_table(), PartError("output", relative_error(found, expected), self.tolerances.weights)]
        self.result.layers.append(LayerErrors(f"{self.prefix}embedding", parts, parts[1].error))
        streams = Streams(found, expected)
        for index in range(self.model.spec.layers):
            streams = self._layer(index, streams)
            on_layer()
        return streams

    def _bias_steps(self, ids: Tensor, memory: Tensor | None) -> list[Any]:
        stacks = self.model, self.original
        if not any(stack.spec.qkv_bias or stack.spec.out_bias or stack.spec.mlp_bias for stack in stacks):
            return []
        nothing = None if memory is None else torch.zeros_like(memory[:1, :1])
        return [stack.begin(ids[:1, :1], nothing)[1] for stack in stacks]

    def _token_table(self) -> PartError:
        """Every row, since a short text reaches few of them."""
        ours, theirs = self.model.token_table(), self.original.token_table()
        differences, sizes = torch.empty(2, self.vocab)
        for rows in row_blocks(self.vocab, self.model.spec.hidden):
            expected = theirs.read(rows).float()
            differences[rows], sizes[rows] = (
                vector_norm(ours.read(rows) - expected, dim=-1),
                vector_norm(expected, dim=-1),
            )
        return self._worst_token(differences, sizes)

    def _worst_token(self, differences: Tensor, sizes: Tensor) -> PartError:
        errors = row_errors(differences, sizes)
        wrong = (errors > self.tolerances.weights).nonzero()
        where = f" ({len(wrong):,} of {len(errors):,}, from token {int(wrong[0])})" if len(wrong) else ""
        return PartError(f"rows{where}", errors.max().item(), self.tolerances.weights)

    def _layer(self, index: int, streams: Streams) -> Streams:
        name, truth = f"{self.prefix}layer {index}", _Recorder()
        original = self.original.layer(index, rounded=False)
        expected = original(streams.original, self.original_step, truth)
        truth.record("output", expected)
        self._note_peaks(name, truth.peaks)
        model = self.model.layer(index, rounded=False)

        errors: dict[str, float] = {}
        if not self.quantised:
            alone = _Recorder()
            found = model(streams.model, self.own_step, alone)
            errors = {part: relative_error(alone.outputs[part], output) for part, output in truth.outputs.items()}
        forced = _Recorder(truth.outputs)
        if not errors or max(errors.values()) > FLOAT32_NOISE:  # otherwise the inputs were as good as the original's
            model(streams.original, self.forced_step, forced)
            counted = {"MLP": self._clearly_routed(model, original, truth.outputs["MLP input norm"])}
            errors = {p: relative_error(forced.outputs[p], out, counted.get(p)) for p, out in truth.outputs.items()}
        fp8 = self.model.quantization.quant_algo == "FP8"
        parts = weight_size_errors(model, original, "weight scale", WEIGHT_SIZE_TOLERANCE) if fp8 else []
        later = self._bias_errors(model, original, truth.outputs) + activation_scale_errors(forced.scaled)
        if model.router is not None and not fp8:  # a short text leaves some experts unused
            sizes = weight_size_errors(model, original, "weights", min(self.tolerances.mlp, WEIGHT_SIZE_TOLERANCE))
            later += [part for part in sizes if part.part.startswith("expert")]
        parts += self._judged(errors, original, streams.original, truth.outputs) + later

        loss = None
        if self.quantised:
            if self.model.quantization.quant_algo in WEIGHT_BITS:
                del model, original
                model = self.model.layer(index)
            rounded = model(streams.original, self.forced_step, Probe())
            loss = relative_error(rounded - streams.original, expected - streams.original)
            found = model(streams.model, self.own_step, Probe())
        self.result.layers.append(LayerErrors(name, parts, relative_error(found, expected), loss))
        return Streams(found, expected)

    def _judged(
        self, errors: dict[str, float], original: Layer, hidden: Tensor, outputs: dict[str, Tensor]
    ) -> list[PartError]:
        """Sharp attention can magnify rounding many times, so a part fails only once that has been measured."""
        parts = [PartError(part, error, self.tolerances.of(part)) for part, error in errors.items()]
        if not self.tolerances.matrix_roundoff or not any(part.fails for part in parts):
            return parts
        shake(original, self.tolerances.matrix_roundoff)
        shaken = _Recorder(outputs)
        original(hidden, self.original_step, shaken)
        spreads = {part: relative_error(shaken.outputs[part], output) for part, output in outputs.items()}
        return [replace(part, tolerance=widened(part.tolerance, spreads[part.part])) for part in parts]

    def _clearly_routed(self, model: Layer, original: Layer, inputs: Tensor) -> Tensor | None:
        """Tokens whose choice of experts is no near tie, which a router's rounding could tip either way."""
        top_k = self.original.spec.top_k
        if model.router is None or original.router is None or top_k == len(original.router):
            return None
        scores = inputs @ original.router.T
        ranked = scores.topk(top_k + 1).values
        doubt = self.tolerances.weights * scores.square().mean(-1).sqrt()
        return ranked[..., -2] - ranked[..., -1] > doubt

    def _bias_errors(self, model: Layer, original: Layer, outputs: dict[str, Tensor]) -> list[PartError]:
        """Given zeros, a part shows nothing but its biases, however small they are beside its usual output."""
        if not self.bias_steps:
            return []
        zero = torch.zeros_like(outputs["MLP"][:1, :1])
        found, expected = (_Recorder(dict.fromkeys(outputs, zero)) for _ in range(2))
        for layer, step, recorder in zip((model, original), self.bias_steps, (found, expected), strict=True):
            layer(zero, step, recorder)
        errors = {part: relative_error(found.outputs[part], output) for part, output in expected.outputs.items()}
        parts = [PartError(f"{part} bias", error, self.tolerances.of(part)) for part, error in errors.items()]
        return [part for part in parts if part.fails]

    def _note_peaks(self, layer: str, peaks: dict[str, float]) -> None:
        part, peak = max(peaks.items(), key=lambda item: item[1])
        self.result.peak_activation = max(self.result.peak_activation or 0.0, peak)
        if peak > FLOAT16_MAX:
            self.result.float16_overflows.append(f"{layer}, {part}: {peak:.3g}")

    def finish(self, streams: Streams, targets: Tensor | None) -> Streams:
        """Records the final norm and, given the tokens to predict, the head. Returns the normed streams."""
        normed = Streams(self.model.final_norm(streams.model), self.original.final_norm(streams.original))
        error = relative_error(self.model.final_norm(streams.original), normed.original)
        parts = [PartError("final norm", error, self.tolerances.norms)]
        if targets is not None:
            parts.append(self._head(normed, targets.flatten()))
        name = self.prefix + ("output" if targets is None else "head")
        self.result.layers.append(LayerErrors(name, parts, relative_error(normed.model, normed.original)))
        return normed

    def _head(self, normed: Streams, targets: Tensor) -> PartError:
        comparison, inputs = LogitComparison(targets), normed.original.flatten(0, 1)
        # Directions of every kind test a row better than a text's hidden states do, and a few of them are enough.
        trials = torch.randn(32, inputs.shape[1], generator=torch.Generator().manual_seed(0)).to(inputs)
        trials *= inputs.abs().median()
        ours, theirs = torch.cat([trials, normed.model.flatten(0, 1)]), torch.cat([trials, inputs])
        differences, sizes = torch.empty(2, self.vocab)
        for tokens in row_blocks(self.vocab, max(*theirs.shape)):
            found, expected = self.model.logits(ours, tokens), self.original.logits(theirs, tokens)
            differences[tokens] = vector_norm(found[: len(trials)] - expected[: len(trials)], dim=0)
            sizes[tokens] = vector_norm(expected[: len(trials)], dim=0)
            comparison.add(found[len(trials) :], expected[len(trials) :])
        self.result.logits = comparison.result()
        self.extra_tokens_win = any(
            bool((self.model.logits(ours[len(trials) :], tokens).amax(-1).cpu() > comparison.model.best).any())
            for block in row_blocks(self.model.spec.vocab - self.vocab, max(*theirs.shape))
            for tokens in [slice(self.vocab + block.start, self.vocab + block.stop)]
        )
        return self._worst_token(differences, sizes)
