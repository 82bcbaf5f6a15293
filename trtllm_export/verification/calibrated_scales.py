"""Input scales beside what the calibration text gives. Where that text is known, they follow from the original."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from trtllm_export.runtime.interface import LayerStack, Probe
from trtllm_export.runtime.rounding import Rounding
from trtllm_export.sources.quantized import read_scales
from trtllm_export.verification.lossy import LossyComparison

# Calibration may run in bfloat16, rounds a scale up by 3%, and has factors that can only be fitted here.
TOLERANCE = 1.2
_BATCH_TOKENS = 2048


class _ChannelPeaks(Probe):
    def __init__(self) -> None:
        self.peaks: dict[tuple[str, int | None], Tensor] = defaultdict(lambda: torch.zeros(()))

    def site(self, name: str, values: Tensor, rounding: Rounding | None, expert: int | None = None) -> Tensor:
        if values.numel() and name != "kv":
            peaks = values.reshape(-1, values.shape[-1]).abs().amax(0).cpu()
            self.peaks[name, expert] = torch.maximum(self.peaks[name, expert], peaks)
        return values


def check_input_scales(comparisons: list[LossyComparison], original: LayerStack, rows: list[list[int]]) -> None:
    """Adds to their `exceptions`. `rows` are the tokens on which the model was calibrated."""
    by_layer: dict[int | None, list[LossyComparison]] = defaultdict(list)
    for comparison in comparisons:
        if comparison.errors and comparison.model.site:
            by_layer[comparison.key.layer].append(comparison)
    for layer, peaks in enumerate(_peaks_by_layer(original, rows)):
        largest: dict[str | None, float] = defaultdict(float)  # a layer's experts share their scales
        for it in by_layer[layer]:
            if (channels := peaks.get((it.model.site or "", it.key.expert))) is not None:
                peak = float((channels / it.column_factors).nan_to_num(0.0).max())
                largest[it.model.site] = max(largest[it.model.site], peak)
        for comparison in by_layer[layer]:
            if peak := largest[comparison.model.site]:
                _check(comparison, peak)


def _peaks_by_layer(stack: LayerStack, rows: list[list[int]]) -> Iterator[dict[tuple[str, int | None], Tensor]]:
    batches = [stack.begin(ids) for ids in torch.tensor(rows).split(max(1, _BATCH_TOKENS // len(rows[0])))]
    for index in range(stack.sizes.layers):
        layer, probe = stack.layer(index), _ChannelPeaks()
        for at, (hidden, step) in enumerate(batches):
            batches[at] = layer(hidden, step, probe), step
        yield probe.peaks


def _check(comparison: LossyComparison, peak: float) -> None:
    for piece in comparison.model.pieces:
        if (weight := piece.tensor.quantized) and weight.input_scale:
            ratio = float(read_scales(weight.input_scale).max()) / weight.scheme.tensor_scale(peak)
            if not 1 / TOLERANCE <= ratio <= TOLERANCE:
                comparison.exceptions[piece] = f"has an input scale of {ratio:.3g} times what its calibration gives"
