"""Run the 16-bit model a layer at a time, and gather what each linear is given."""

from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from trtllm_export.base.errors import ExportError
from trtllm_export.calibration.gptq import add_moments_
from trtllm_export.model.sites import Site
from trtllm_export.quant.declared import Quantization
from trtllm_export.runtime.interface import LayerStack, Peaks, Probe
from trtllm_export.runtime.opening import TransformersBackend, backend_of
from trtllm_export.runtime.rounding import Rounding
from trtllm_export.runtime.tensors import find_device
from trtllm_export.sources.checkpoint import Checkpoint

_BATCH_TOKENS = 2048


class Inputs:
    """Of one site. Tokens wait until they outnumber the channels, so that a rarely chosen expert costs little."""

    def __init__(self, heaviest: float | None) -> None:
        """No token counts for more than `heaviest` times the median norm. With None, only the peaks are kept."""
        self.heaviest, self.tokens = heaviest, 0
        self.peaks = torch.zeros(())  # the largest magnitude in each channel
        self._waiting: list[Tensor] = []
        self._moments: Tensor | None = None

    def add(self, values: Tensor) -> None:
        values = values.reshape(-1, values.shape[-1])
        self.peaks = torch.maximum(self.peaks, torch.maximum(values.amax(0), -values.amin(0)))
        if self.heaviest is None:
            return
        norms = torch.linalg.vector_norm(values, dim=1, keepdim=True)
        reached = norms[:, 0] > 0  # some classes give every expert all tokens, with zeros for those of the others
        values, norms = values[reached], norms[reached]
        self.tokens += len(values)
        self._waiting.append(values.mul_((self.heaviest * norms.median() / norms).clamp_(max=1)))
        if sum(map(len, self._waiting)) >= values.shape[1]:
            self._moments = self.take_moments()

    def take_moments(self) -> Tensor:
        """The sum of x xᵀ over the tokens, which the caller may overwrite."""
        moments, self._moments = self._moments, None
        if self._waiting:
            channels, self._waiting = torch.cat(self._waiting).T.contiguous(), []
            moments = channels.new_zeros(len(channels), len(channels)) if moments is None else moments
            add_moments_(moments, channels)
        assert moments is not None
        return moments


class Observer(Probe):
    """What one layer's sites were given, by name and expert."""

    def __init__(self, heaviest: float | None, device: torch.device) -> None:
        self.device = device
        self.sites: dict[tuple[str, int | None], Inputs] = defaultdict(lambda: Inputs(heaviest))
        self.cache_peak = 0.0
        self._last: tuple[object, Tensor | None] = None, None

    def site(self, name: str, values: Tensor, rounding: Rounding | None, expert: int | None = None) -> Tensor:
        is_repeat = self._last[0] == (name, expert) and self._last[1] is values  # as for K and V after Q
        self._last = (name, expert), values
        if name == "kv":
            self.cache_peak = max(self.cache_peak, values.abs().max().item())
        elif values.numel() and not is_repeat:
            self.sites[name, expert].add(values)
        return values

    def peak(self, site: Site) -> float:
        return self.sites[site.name, site.expert].peaks.max().item()


def _is_quick_in_bfloat16(device: torch.device) -> bool:
    """torch has no public way to ask this of a CPU, so its private one may be missing."""
    return device.type != "cpu" or bool(getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)())


class Pass:
    """The text on its way through the model."""

    def __init__(
        self, source: Checkpoint, rows: list[list[int]], device: str, with_cache: bool, quick: bool = False
    ) -> None:
        """With `quick`, a bfloat16 model runs in that type where the device is fast at it. That is enough for peaks."""
        self.label, self.device, self.next_layer = str(source), find_device(device), 0
        backend = backend_of(source, self.label, "float32", preferred="trtllm")  # which starts sooner
        if with_cache and isinstance(backend, TransformersBackend):  # or it would show no keys and values
            backend.quantization = Quantization(kv_cache_quant_algo="FP8")
        in_bfloat16 = quick and source.dtype == "bfloat16" and _is_quick_in_bfloat16(self.device)
        dtype = torch.bfloat16 if in_bfloat16 else torch.float32
        self.stack: LayerStack = backend.stacks(self.device, deferred=True, dtype=dtype)[""]
        batches = torch.tensor(rows).split(max(1, _BATCH_TOKENS // len(rows[0])))
        self.hidden, self.steps = map(list, zip(*map(self.stack.begin, batches), strict=True))

    def run_to(self, layer: int, heaviest: float | None) -> Observer:
        """Through that layer, and any before it that have nothing to quantise."""
        observer = Observer(heaviest, self.device)
        for index in range(self.next_layer, layer + 1):
            run = self.stack.layer(index)
            for at, step in enumerate(self.steps):
                self.hidden[at] = run(self.hidden[at], step, observer if index == layer else Peaks())
                if not self.hidden[at].sum().isfinite():
                    raise ExportError(
                        f"layer {index} of {self.label} gives values that are not finite", "It cannot be calibrated."
                    )
        self.next_layer = layer + 1
        return observer

    def save(self, path: Path) -> None:
        torch.save(self.hidden, path)

    def resume(self, path: Path, layers: int) -> None:
        """After that many layers. One token goes through them, from which the stack learns what each returns."""
        hidden, step = self.stack.begin(torch.zeros(1, 1, dtype=torch.long))
        for index in range(layers):
            hidden = self.stack.layer(index)(hidden, step, Peaks())
        saved = torch.load(path, map_location=self.device, weights_only=True)
        self.hidden, self.next_layer = [it.to(hidden.dtype) for it in saved], layers  # another device may have saved it
