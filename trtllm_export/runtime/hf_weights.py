"""The tensors of a Hugging Face folder as transformers' parameters, with the FP8 rounding of TensorRT-LLM's backend."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trtllm_export.runtime.interface import Probe
from trtllm_export.runtime.ranks import largest_scale
from trtllm_export.runtime.rounding import from_fp8
from trtllm_export.runtime.stored import FP8, Stored, Tensors, Unloadable
from trtllm_export.runtime.trtllm_schema import Quantization

_SITES = {
    "qkv": r"[qkv]_proj|qkv_proj|c_attn",
    "dense": r"o_proj|attn\.c_proj",
    "fc": r"gate_proj|up_proj|gate_up_proj|c_fc|w1|w3",
    "proj": r"down_proj|mlp\.c_proj|w2",
}
_SITE = re.compile(rf"\.(?:{'|'.join(f'(?P<{site}>{names})' for site, names in _SITES.items())})(?:\.weight)?$")
_LAYER = re.compile(r"\.(\d+)\.")
# transformers 5 stacks the experts' matrices, which files hold one by one, under Qwen's names or Mixtral's.
_STACKED = {"gate_up_proj": (["gate_proj", "up_proj"], ["w1", "w3"]), "down_proj": (["down_proj"], ["w2"])}


def site_of(name: str) -> str | None:
    match = _SITE.search(name)
    return match.lastgroup if match else None


class HfWeights:
    def __init__(self, tensors: Tensors, quantization: Quantization) -> None:
        self.tensors, self.quantization = tensors, quantization
        self._fused: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._activation_scales: dict[tuple[int, str], list[str]] = defaultdict(list)
        for name in tensors.by_name:
            module, _, leaf = name.rpartition(".")
            site, layer = site_of(module), _LAYER.search(name)
            if site and leaf == "weight_scale":
                self._fused[module.rpartition(".")[0], site].append(name)
            elif site and layer and leaf in ("input_scale", "k_scale", "v_scale"):
                self._activation_scales[int(layer[1]), site if leaf == "input_scale" else "kv"].append(name)

    def _stored_name(self, name: str) -> str:
        spellings = name, name.removeprefix("transformer."), name.replace(".mlp.", ".block_sparse_moe.")
        return next((spelling for spelling in spellings if spelling in self.tensors), name)

    def stored(self, name: str, *shape: int) -> Stored:
        return self.tensors.require(self._stored_name(name), *shape)

    def parameter(self, name: str, shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Tensor:
        parent, _, leaf = name.rpartition(".")
        if leaf not in _STACKED or name in self.tensors:
            return self._real(name, shape).to(device, dtype)
        values = torch.empty(shape, device=device, dtype=dtype)
        spellings = _STACKED[leaf]
        leaves = spellings[f"{parent}.0.{spellings[0][0]}.weight" not in self.tensors]
        for expert, stacked in enumerate(values):
            for part, target in zip(leaves, stacked.chunk(len(leaves)), strict=True):
                target.copy_(self._real(f"{parent}.{expert}.{part}.weight", target.shape))
        return values

    def _real(self, name: str, shape: torch.Size) -> Tensor:
        name = self._stored_name(name)
        stored, module = self.tensors.require(name, *shape), name.removesuffix(".weight")
        if stored.dtype in (torch.bfloat16, torch.float16, torch.float32):
            return stored.read(None)
        if stored.dtype != FP8 or self.quantization.quant_algo != "FP8":
            raise Unloadable(
                f"{self.tensors.label}: {name} is quantised, and no hf_quant_config.json says FP8",
                "The runtime knows no other quantisation of Hugging Face folders.",
            )
        scale = largest_scale(self.tensors, [f"{module}.weight_scale"])
        fused = self._fused.get((module.rpartition(".")[0], site_of(module) or ""))
        return from_fp8(stored.read(None), scale, largest_scale(self.tensors, fused) if fused else None)

    def scale(self, layer: int, site: str) -> float | None:
        """The backend fuses the matrices of a site, and takes the largest of their scales."""
        names = self._activation_scales.get((layer, site))
        if site == "kv":
            return (
                (largest_scale(self.tensors, names) if names else 1.0)
                if self.quantization.kv_cache_quant_algo
                else None
            )
        return largest_scale(self.tensors, names) if names and self.quantization.quant_algo else None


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
class WatchedCache:
    """Stands in for transformers' cache, to round what goes into it. With no cache behind it, nothing is kept."""

    cache: Any
    rounded: Callable[[Tensor], Tensor]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        pair = self.rounded(keys), self.rounded(values)
        return pair if self.cache is None else self.cache.update(*pair, *args, **kwargs)
