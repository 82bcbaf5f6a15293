"""An FP8 folder's scales, and the rounding that TensorRT-LLM's PyTorch backend does with them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from trtllm_export.runtime.errors import Unloadable
from trtllm_export.runtime.hf.keys import LoadingRule
from trtllm_export.runtime.interface import Probe
from trtllm_export.runtime.rounding import with_fp8_scale
from trtllm_export.runtime.tensors import FP8, LazyTensor, Tensors
from trtllm_export.sources.trtllm.config import Quantization


class Fp8Scales:
    """The backend fuses the matrices of a site, and takes the largest of their scales. Parameters go by name."""

    def __init__(self, tensors: Tensors, quantization: Quantization, rules: list[LoadingRule], sites: dict[str, str]):
        self.tensors, self.quantization, self.sites = tensors, quantization, sites
        self._fused: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._inputs: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._cache: dict[str, list[str]] = defaultdict(list)
        self.names: set[str] = set()
        for rule in rules if str(quantization) else ():
            for key in rule.keys:
                self._fused[self._site_within(rule.target, key)] += self._beside(key, "weight_scale")
                self._inputs[self._shared_input(rule.target)] += self._beside(key, "input_scale")
                self._cache[rule.target.rsplit(".", 2)[0]] += self._beside(key, "k_scale", "v_scale")

    def _beside(self, key: str, *kinds: str) -> list[str]:
        names = [name for kind in kinds if (name := key.removesuffix("weight") + kind) in self.tensors]
        self.names.update(names)
        return names

    def _site_within(self, parameter: str, key: str) -> tuple[str, str]:
        """Without a table, each matrix is a site of its own."""
        return key.rsplit(".", 2)[0], self.sites.get(parameter, key)

    def _shared_input(self, parameter: str) -> tuple[str, str]:
        """All of a layer's experts share their input scales."""
        block, _, inside = parameter.partition(".experts.")
        return (block, self.sites.get(parameter, inside)) if inside else self._site_within(parameter, parameter)

    def decoded(self, parameter: str, tensor: LazyTensor) -> LazyTensor:
        if tensor.dtype != FP8:
            return tensor
        if self.quantization.quant_algo != "FP8":
            raise Unloadable(
                f"{self.tensors.label}: {tensor.name} is quantised, and no hf_quant_config.json says FP8",
                "The runtime knows no other quantisation of Hugging Face folders.",
            )
        scale = self.tensors.largest_scale([tensor.name.removesuffix("weight") + "weight_scale"])
        shared_scale = self.tensors.largest_scale(self._fused[self._site_within(parameter, tensor.name)])
        return with_fp8_scale(tensor, scale, shared_scale)

    def of_input(self, parameter: str) -> float | None:
        names = self._inputs.get(self._shared_input(parameter))
        return self.tensors.largest_scale(names) if names and self.quantization.quant_algo else None

    def of_cache(self, attention: str) -> float:
        names = self._cache.get(attention)
        return self.tensors.largest_scale(names) if names else 1.0


class SiteWatcher(TorchFunctionMode):
    """Hands the input of each watched matrix to a probe. Module hooks would miss the stacked experts."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.probe = probe
        self.sites: dict[int, tuple[str, float | None]] = {}

    def watch(self, weight: Tensor, site: str, scale: float | None) -> None:
        self.sites[weight.untyped_storage().data_ptr()] = site, scale

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear or func is torch.addmm:
            at = int(func is torch.addmm)  # GPT-2's way, with the bias first
            if watched := self.sites.get(args[at + 1].untyped_storage().data_ptr()):
                args = (*args[:at], self.probe.site(watched[0], args[at], watched[1]), *args[at + 1 :])
        return func(*args, **(kwargs or {}))


@dataclass
class _WatchedCache:
    """Stands in for transformers' cache, to round what goes into it. With no cache behind it, nothing is kept."""

    cache: Any
    rounded: Callable[[Tensor], Tensor]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        pair = self.rounded(keys), self.rounded(values)
        return pair if self.cache is None else self.cache.update(*pair, *args, **kwargs)


def round_cache(block: nn.Module, probe: Probe, scale: float, keep: bool) -> RemovableHandle:
    """Has the probe see the keys and values that a block of a layer caches, if it caches any."""

    def swap(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        rounded = partial(probe.site, "kv", scale=scale)
        caches = {name: value for name, value in kwargs.items() if isinstance(value, transformers.Cache)}
        return args, kwargs | {name: _WatchedCache(cache if keep else None, rounded) for name, cache in caches.items()}

    return block.register_forward_pre_hook(swap, with_kwargs=True)
