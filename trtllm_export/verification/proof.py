"""The verdict on all of a model's weights, and what it means for running its layers."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from trtllm_export.model.spec import ModelSpec
from trtllm_export.runtime.interface import Sizes
from trtllm_export.runtime.text.codec import Codec
from trtllm_export.runtime.weights import WeightsByKey
from trtllm_export.verification.blocks import find_exceptions
from trtllm_export.verification.lossy import LossyComparison, allow_for_loss, as_lossy
from trtllm_export.verification.pieces import Loan
from trtllm_export.verification.results import PartError, Verification
from trtllm_export.verification.weights import SCALE_TOLERANCE, WeightComparison, pair_weights, run_comparisons

_MOVED_SHARE = 0.002  # of a matrix's values


@dataclass(frozen=True)
class History:
    """What options and export.json say of how the two models are related."""

    merged: bool  # with a LoRA adapter
    model_is_export: bool  # of this very original
    original_is_export: bool  # of anything
    method: str | None = None  # of quantising, if the model has an export.json
    calibration: Callable[[Codec, Sizes], list[list[int]]] | None = None  # gives the tokens that its input scales saw


class WeightProof:
    def __init__(self, history: History, result: Verification) -> None:
        self.history, self.result = history, result
        self._by_layer: dict[str, list[WeightComparison]] = defaultdict(list)
        self._scale_errors: dict[str, list[PartError]] = defaultdict(list)

    def add(
        self, model: WeightsByKey, original: WeightsByKey, prefix: str, has_head: bool, spec: ModelSpec | None = None
    ) -> None:
        """With `spec`, the keys are its roles."""
        for comparison in allow_for_loss(pair_weights(model, original, self.history.merged), spec):
            if comparison.key.layer is not None:
                name = f"layer {comparison.key.layer}"
            else:
                name = "embedding" if comparison.model.before_layers else "head" if has_head else "output"
            self._by_layer[prefix + name].append(comparison)

    @property
    def _every(self) -> list[WeightComparison]:
        return [comparison for layer in self._by_layer.values() for comparison in layer]

    @property
    def lossy(self) -> list[LossyComparison]:
        return [comparison for comparison in self._every if isinstance(comparison, LossyComparison)]

    def compare(self, on_layer: Callable[[], None]) -> None:
        last_of_layer = {id(layer[-1]) for layer in self._by_layer.values() if layer[-1].key.layer is not None}
        for done in run_comparisons(self._every):
            if id(done) in last_of_layer:
                on_layer()
        self._allow_for_compensation()
        find_exceptions(self.lossy, self.history.method, self.history.model_is_export)

    def judge(self) -> dict[str, Loan]:
        """Returns, by layer, the original's values for the weights that are right but not the very same."""
        every = self._every
        # The model may be the finer of the two, but one digit too many in a few places is a fault.
        is_finer = self.history.original_is_export or any(comparison.looks_finer for comparison in every)
        accept_finer = is_finer and not self.history.model_is_export
        loans = {
            name: Loan((it.model, it.original) for it in self._judge_layer(name, layer, accept_finer))
            for name, layer in self._by_layer.items()
        }
        self._summarise(every, accept_finer)
        return loans

    def _allow_for_compensation(self) -> None:
        """If most FP8 matrices have many values that are not the nearest, a method such as GPTQ has chosen them."""
        fp8 = [comparison for comparison in self._every if comparison.is_fp8]
        judged = [comparison for comparison in fp8 if comparison.key.expert is None] or fp8  # a text may miss experts
        looks_moved = sum(comparison.wrong_share > _MOVED_SHARE for comparison in judged) > len(judged) / 2
        if not (self.history.method == "gptq" if self.history.method else looks_moved):
            return
        for layer in self._by_layer.values():
            layer[:] = [as_lossy(it) if it.is_fp8 and it.wrong_share else it for it in layer]
        list(run_comparisons([comparison for comparison in self.lossy if comparison.is_fp8]))

    def _judge_layer(
        self, layer: str, comparisons: list[WeightComparison], accept_finer: bool
    ) -> list[WeightComparison]:
        """Returns those that need the original's values to compute just what it does."""
        rounded = []
        for comparison in comparisons:
            faults = comparison.faults(layer, accept_finer)
            self.result.wrong_weights += faults
            pieces = [*comparison.model.pieces, *comparison.original.pieces]
            if not faults and (not comparison.identical or any(piece.tensor.decode for piece in pieces)):
                rounded.append(comparison)
            if faults and comparison.scale_error > SCALE_TOLERANCE:
                expert = "" if comparison.key.expert is None else f"expert {comparison.key.expert} "
                part = f"{expert}{comparison.model.site or comparison.model.part} weight scale"
                self._scale_errors[layer].append(PartError(part, comparison.scale_error, SCALE_TOLERANCE))
        return rounded

    def _summarise(self, every: list[WeightComparison], accept_finer: bool) -> None:
        result = self.result
        result.parameters = _count_parameters(every)
        if wrong := {(fault.layer, fault.tensor) for fault in result.wrong_weights}:
            verdict = f"{len(wrong):,} tensors are wrong" if len(wrong) > 1 else "1 tensor is wrong"
        elif all(comparison.identical for comparison in every):
            verdict = "all identical"
        elif self.lossy:
            verdict = "all within what quantising loses"
        elif accept_finer and any(comparison.finer for comparison in every):
            verdict = "all round to the original's"
            result.notes.append("The model's weights are finer than the original's, which are their rounding.")
        else:
            verdict = "all the original's, rightly rounded"
        result.checks["weights"] = f"{result.parameters:,} parameters compared: {verdict}"

    def mark_layers(self) -> None:
        """Once the layers have run. A wrong weight fails its layer even if the text never reached it."""
        by_name = {layer.name: layer for layer in self.result.layers}
        for name, errors in self._scale_errors.items():
            by_name[name].parts[:0] = errors
        for fault in self.result.wrong_weights:
            parts = by_name[fault.layer].parts
            if not any(part.part == fault.part and part.fails for part in parts):
                parts.append(PartError(fault.part, fault.error or float("inf"), 0.0))


def _count_parameters(comparisons: list[WeightComparison]) -> int:
    """A tied head counts once, and a bias that one model lacks not at all."""
    tables: set[object] = set()
    total = 0
    for comparison in comparisons:
        tensors = {comparison.model.pieces[0].tensor, comparison.original.pieces[0].tensor}
        is_repeat = comparison.model.is_table and not tables.isdisjoint(tensors)
        if not comparison.problem and not is_repeat and all(tensor.name for tensor in tensors):
            total += comparison.height * comparison.model.width
        if comparison.model.is_table:
            tables |= tensors
    return total
