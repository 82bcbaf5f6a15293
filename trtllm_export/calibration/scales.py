"""Where FP8 scales come from: the training run, or a measurement. None is ever made up."""

import math
from collections import defaultdict

import numpy as np

from trtllm_export.base.dtypes import FP8_MAX
from trtllm_export.base.options import ConvertOptions
from trtllm_export.calibration.activations import calibration_texts, measure_activations, require_tokenizer
from trtllm_export.model.tables.slots import LinearKey
from trtllm_export.model.views import View, one_below_another
from trtllm_export.sources.checkpoint import Checkpoint
from trtllm_export.sources.megatron.fp8_state import StoredScales, read_stored_scales
from trtllm_export.stream.bands import FP8_SLACK
from trtllm_export.stream.memory import largest_in
from trtllm_export.stream.writer import in_order
from trtllm_export.targets.quantization import Scales, linear_of

_SMALLEST = 2.0**-40  # of a tensor of zeros, for which any scale is right


class ScaleFinder:
    """Constructing one refuses bad input before any work."""

    def __init__(self, checkpoint: Checkpoint, options: ConvertOptions) -> None:
        self.checkpoint, self.options = checkpoint, options
        self.fp8 = options.get("quantize") == "fp8"
        self.linears = _linears(checkpoint) if self.fp8 else {}
        # Stored scales know nothing of an adapter, and whoever passes a text wants it used.
        usable = self.fp8 and not checkpoint.merged and not options.get("calibration")
        stored = read_stored_scales(checkpoint.weights.extra_state) if usable else {}
        self.stored: dict[LinearKey, StoredScales] = stored if stored.keys() >= self.linears.keys() else {}
        calibrates = (self.fp8 and not self.stored) or options.get("kv_cache")
        self.texts = calibration_texts(options.get("calibration")) if calibrates else None
        if calibrates:
            require_tokenizer(checkpoint)
        self._activations: dict[tuple[int, str], float] = {}

    def find(self, trust_stored: bool) -> Scales:
        """Trusting stored weight scales saves a pass over the weights; the writer raises StaleScale if one fails."""
        scales = Scales()
        if self.texts is not None:
            self._calibrate(scales, self.texts)
        if self.stored:
            scales.notes.append(
                "The FP8 scales of weights and activations are those that training left in the checkpoint."
            )
            scales.inputs = {}
            for linear in self.linears:  # experts share one input scale
                scales.inputs[linear[:2]] = max(scales.inputs.get(linear[:2], 0), _float32(self.stored[linear].input))
            scales.weights = {linear: _float32(self.stored[linear].weight) for linear in self.linears}
        if not (self.stored and trust_stored):
            self._measure_weights(scales)
        return scales

    def _calibrate(self, scales: Scales, texts: list[str]) -> None:
        if not self._activations:
            self._activations = measure_activations(self.checkpoint, texts, self.options.get("device", "cpu"))
        for (layer, site), largest in self._activations.items():
            if site == "kv":
                scales.kv[layer] = _scale_for(_rounded_up(largest))
            else:
                scales.inputs[layer, site] = _scale_for(_rounded_up(largest))
        what = "the KV cache" if self.stored or not self.fp8 else "activations"
        text = self.options.get("calibration") or "the built-in text; pass text like your own with --calibration"
        scales.notes.append(f"The FP8 scales of {what} were calibrated on {text}.")

    def _measure_weights(self, scales: Scales) -> None:
        stale = 0
        for linear, largest in in_order(lambda linear: largest_in(self.linears[linear]), self.linears):
            if linear not in scales.weights or largest / scales.weights[linear] >= FP8_MAX * FP8_SLACK:
                stale += linear in scales.weights
                scales.weights[linear] = _scale_for(largest)
        if stale:
            scales.notes.append(
                f"{stale} stored weight scales would have clipped their weights, and were measured anew."
            )


def _linears(checkpoint: Checkpoint) -> dict[LinearKey, View]:
    """The weights that share each scale."""
    model = checkpoint.last_stack
    views: dict[LinearKey, list[View]] = defaultdict(list)
    for slot, view in model.views.items():
        if linear := linear_of(slot, model):
            views[linear].append(view)
    return {linear: one_below_another(shared) for linear, shared in views.items()}


def _float32(value: float) -> float:
    return float(np.float32(value))


def _scale_for(largest: float) -> float:
    return _float32(max(largest / FP8_MAX, _SMALLEST))


def _rounded_up(value: float) -> float:
    """To six bits, so that machines whose arithmetic differs in the last place agree on the scale."""
    fraction, exponent = math.frexp(value)
    return math.ldexp(math.ceil(fraction * 64) / 64, exponent)
