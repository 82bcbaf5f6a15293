"""What TensorRT-LLM's PyTorch backend makes of a quantised folder: which scales it joins, and what it rounds."""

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

from trtllm_export.model.sites import FUSED_SITES
from trtllm_export.quant.declared import Quantization
from trtllm_export.quant.names import INPUT_SCALE, PRE_SCALE, beside
from trtllm_export.quant.schemes import Fp8
from trtllm_export.runtime.deferred import Deferred
from trtllm_export.runtime.errors import Unloadable
from trtllm_export.runtime.hf.keys import LoadingRule
from trtllm_export.runtime.interface import Probe
from trtllm_export.runtime.rounding import Rounding, as_fused, input_rounding, require_shared_scales
from trtllm_export.runtime.tensors import LazyTensor, Tensors

# The ways to multiply by a weight, which follows the input. GPT-2's has the bias first.
_INPUT_ARGUMENT = {torch.nn.functional.linear: 0, Tensor.matmul: 0, Tensor.__matmul__: 0, torch.bmm: 0, torch.addmm: 1}


class KernelScales:
    """The backend fuses the matrices of a site, and takes the largest of their scales. Parameters go by name."""

    def __init__(self, tensors: Tensors, quantization: Quantization, rules: list[LoadingRule], sites: dict[str, str]):
        self.tensors, self.quantization, self.sites = tensors, quantization, sites
        self._fused: dict[tuple[str, str], list[LazyTensor]] = defaultdict(list)
        self._inputs: dict[tuple[str, str], list[LazyTensor]] = defaultdict(list)
        self._cache: dict[str, list[str]] = defaultdict(list)
        self.names: set[str] = set()
        for rule in rules if str(quantization) else ():
            for key in rule.keys:
                if (weight := tensors.require(key)).quantized:
                    self._fused[self._site_within(rule.target, key)].append(weight)
                    self._inputs[self._shared_input(rule.target)].append(weight)
                self._cache[rule.target.rsplit(".", 2)[0]] += self._beside(key, "k_scale", "v_scale")
        for (_, site), fused in self._fused.items():
            self._check(site, fused)
        self._roundings = {site: input_rounding(weights) for site, weights in self._inputs.items()}

    def _check(self, site: str, weights: list[LazyTensor]) -> None:
        # Latent attention's loader rounds its two matrices again, if their scales differ.
        is_fused = site in FUSED_SITES and len(weights) > 1 and not any(".kv_a_proj" in it.name for it in weights)
        if is_fused:
            require_shared_scales(weights, self.tensors.label)
        for name in (it.quantized.name for it in weights if it.quantized and not it.quantized.input_scale):
            if self.quantization.of(name.removesuffix(".weight")).quant_algo in ("NVFP4", "NVFP4_AWQ"):
                self.tensors.require(beside(name, INPUT_SCALE))  # FP8's kernels can do without, but not these
        for weight in (it.quantized for it in weights if it.quantized and it.quantized.scheme.has_pre_scale):
            if is_fused and weight.pre_scale and not weight.input_scale:
                raise Unloadable(
                    f"{self.tensors.label}: {weight.name} has a {PRE_SCALE}, which TensorRT-LLM would ignore",
                    "It belongs in the norm before it. Quantise the model again.",
                )
            if site in ("dense", "proj") and not weight.pre_scale and ".experts." not in weight.name:
                self.tensors.require(beside(weight.name, PRE_SCALE))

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

    def as_loaded(self, parameter: str, tensor: LazyTensor) -> LazyTensor:
        return as_fused(tensor, self._fused[self._site_within(parameter, tensor.name)]) if tensor.quantized else tensor

    def of_input(self, parameter: str) -> Rounding | None:
        return self._roundings.get(self._shared_input(parameter))

    def of_cache(self, attention: str) -> Rounding:
        names = self._cache.get(attention)
        return Rounding(Fp8(), self.tensors.largest_scale(names) if names else 1.0)


class SiteWatcher(TorchFunctionMode):
    """Hands the input of each watched matrix to a probe. Module hooks would miss the stacked experts."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.probe = probe
        self.sites: dict[int, tuple[str, Rounding | None, int | None]] = {}

    def watch(self, weight: Tensor, site: str, rounding: Rounding | None, expert: int | None = None) -> None:
        self.sites[weight.untyped_storage().data_ptr()] = site, rounding, expert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        at = _INPUT_ARGUMENT.get(func)
        if at is not None and (watched := self.sites.get(args[at + 1].untyped_storage().data_ptr())):
            (site, rounding, expert), (values, weight) = watched, args[at : at + 2]
            if func is torch.bmm:  # a batch for each expert
                values = torch.stack([self.probe.site(site, it, rounding, index) for index, it in enumerate(values)])
            else:
                is_of_stack = isinstance(weight, Deferred) and weight.expert_index is not None
                values = self.probe.site(site, values, rounding, weight.expert_index if is_of_stack else expert)
            args = (*args[:at], values, *args[at + 1 :])
        return func(*args, **(kwargs or {}))


@dataclass
class _WatchedCache:
    """Stands in for transformers' cache, to round what goes into it. With no cache behind it, nothing is kept."""

    cache: Any
    rounded: Callable[[Tensor], Tensor]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        pair = self.rounded(keys), self.rounded(values)
        return pair if self.cache is None else self.cache.update(*pair, *args, **kwargs)

    def get_seq_length(self, *args: Any) -> Any:
        return 0 if self.cache is None else self.cache.get_seq_length(*args)


def round_cache(block: nn.Module, probe: Probe, rounding: Rounding, keep: bool) -> RemovableHandle:
    """Has the probe see the keys and values that a block of a layer caches, if it caches any."""

    def swap(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        rounded = partial(probe.site, "kv", rounding=rounding)
        caches = {name: value for name, value in kwargs.items() if isinstance(value, transformers.Cache)}
        return args, kwargs | {name: _WatchedCache(cache if keep else None, rounded) for name, cache in caches.items()}

    return block.register_forward_pre_hook(swap, with_kwargs=True)
