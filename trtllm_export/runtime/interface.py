"""What `verify` and `generate` ask of a model, whether the reference runtime or transformers runs it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trtllm_export.quant.declared import Quantization
from trtllm_export.runtime.rounding import Rounding

# Takes each sequence's next token, and gives the logits of the one after it.
Advance = Callable[[Tensor], Tensor]


class Probe:
    """Sees the values inside a layer, and may replace them. This one leaves the model as it is."""

    def part(self, name: str, output: Tensor) -> Tensor:
        """The output of a norm, of attention or of the MLP."""
        return output

    def site(self, name: str, values: Tensor, rounding: Rounding | None, expert: int | None = None) -> Tensor:
        """The input of a site's linears or of the cache ("kv"), with the rounding that a kernel gives it."""
        return rounding(values) if rounding else values


class Peaks(Probe):
    """Records the largest magnitude at each site."""

    def __init__(self) -> None:
        self.peaks: dict[str, float] = {}

    def site(self, name: str, values: Tensor, rounding: Rounding | None, expert: int | None = None) -> Tensor:
        self.record(name, values)
        return values

    def record(self, name: str, values: Tensor) -> None:
        if values.numel():
            peak = values.abs().max().nan_to_num(torch.inf, torch.inf).item()
            self.peaks[name] = max(self.peaks.get(name, 0.0), peak)


class Sizes(NamedTuple):
    layers: int
    hidden: int
    vocab: int
    context: int


class RunnableLayer(Protocol):
    def __call__(self, hidden: Tensor, step: Any, probe: Probe) -> Tensor: ...


class LayerStack(Protocol):
    """A model, or one half of an encoder-decoder, that is run a layer at a time, in float32."""

    @property
    def sizes(self) -> Sizes: ...

    @property
    def quantization(self) -> Quantization: ...

    def begin(self, ids: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Any]:
        """The embedded tokens, and the `step` that layers take with them. `memory` is an encoder's output."""

    def layer(self, index: int) -> RunnableLayer: ...

    def final_norm(self, hidden: Tensor) -> Tensor: ...

    def logits(self, normed: Tensor, tokens: range) -> Tensor:
        """Of a range of the vocabulary. `normed` is [positions, hidden]."""


class Runner(Protocol):
    """A whole model in memory."""

    def start(self, prompts: list[list[int]]) -> tuple[Tensor, Advance]:
        """The logits of each prompt's next token, and the way on from there."""


def padded_left(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and positions. Padding has the position -1."""
    width = max(map(len, prompts))
    ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    positions = [[-1] * (width - len(prompt)) + list(range(len(prompt))) for prompt in prompts]
    return torch.tensor(ids, device=device), torch.tensor(positions, device=device)


def lay_out_for_decoding(weights: Iterable[Tensor], transposed: bool = False) -> None:
    """On a CPU, a product with one token is quickest with float32 stored as [in, out], and 16 bits as [out, in]."""
    for weight in weights:
        if weight.ndim == 2 and weight.is_cpu and (weight.dtype == torch.float32) != transposed:
            weight.set_(weight.T.contiguous().T)  # type: ignore[call-overload]


def soft_cap(values: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(values / cap) * cap if cap else values
