"""Weights as TensorRT-LLM's loader takes them from rank files."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trtllm_export.engine.config import WEIGHT_BITS
from trtllm_export.errors import ExportError
from trtllm_export.runtime.rounding import from_fp8, round_to_integers
from trtllm_export.runtime.stored import FP8, Stored, Tensors, Unloadable
from trtllm_export.runtime.trtllm_config import Graph


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None
    input_scale: float | None = None

    def __call__(self, values: Tensor) -> Tensor:
        return functional.linear(values, self.weight, self.bias)


def welded(shares: list[Linear], axis: int, cuts: Sequence[int] = ()) -> list[Linear]:
    """The ranks' shares as one matrix. Each is cut at `cuts`, and like pieces go together."""

    def join(tensors: list[Tensor]) -> Tensor:
        pieces = zip(*(tensor.tensor_split(list(cuts)) for tensor in tensors), strict=True)
        return torch.cat([piece for alike in pieces for piece in alike], axis)

    biases = [share.bias for share in shares if share.bias is not None]
    return [Linear(join([share.weight for share in shares]), join(biases) if biases else None, shares[0].input_scale)]


def scaled_alike(*linears: list[Linear]) -> bool:
    return all(len({share.input_scale for share in shares}) == 1 for shares in linears)


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    bias: Tensor | None  # only LayerNorm has one
    eps: float

    def __call__(self, values: Tensor) -> Tensor:
        if self.bias is None:
            return functional.rms_norm(values, self.weight.shape, self.weight, self.eps)
        return functional.layer_norm(values, self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class Stage:
    """The tensor-parallel ranks of one pipeline stage. Tensors that the config does not ask for are never read."""

    graph: Graph
    ranks: list[Tensors]
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""  # of every name in the files
    module_prefix: str = ""  # the same, counting layers across stages, as exclude_modules does
    rounded: bool = True

    def pieces(self, name: str, *shape: int) -> list[Stored]:
        return [rank.require(self.prefix + name, *shape) for rank in self.ranks]

    def copied(self, name: str, *shape: int) -> Stored:
        """A tensor of which every rank needs the same copy: otherwise their residual streams drift apart."""
        first, *others = self.pieces(name, *shape)

        def read(rows: slice | None) -> Tensor:
            values = first.read(rows)
            for rank, other in zip(self.ranks[1:], others, strict=True):
                if not torch.equal(values.view(torch.uint8), other.read(rows).view(torch.uint8)):
                    raise Unloadable(
                        f"{self.prefix}{name} differs between {self.ranks[0].label} and {rank.label}",
                        "Each tensor-parallel rank must hold the same, whole tensor. Convert the model again.",
                    )
            return values

        return Stored(first.shape, first.dtype, read)

    def load(self, stored: Stored, rows: slice | None = None) -> Tensor:
        return stored.read(rows).to(self.device, self.dtype)

    def norm(self, name: str, size: int, eps: float | None = None) -> Norm:
        spec = self.graph.spec
        weight = self.load(self.copied(f"{name}.weight", size))
        return Norm(weight, self.whole_bias(name, size, spec.norm_bias), eps or spec.norm_eps)

    def whole_bias(self, name: str, size: int, wanted: bool) -> Tensor | None:
        return self.load(self.copied(f"{name}.bias", size)) if wanted else None

    def linears(self, name: str, *shape: int, bias: bool = False, fused_with: str | None = None) -> list[Linear]:
        """Each rank's share. The build gives `name` and `fused_with` the larger of their FP8 scales."""
        algorithm = self.graph.quantization.algorithm_of(self.module_prefix + name)
        names = [self.prefix + module for module in (name, fused_with) if module]
        shares = []
        for rank in self.ranks:
            weight = self._weight(rank, names, shape, algorithm)
            scales = [f"{module}.activation_scaling_factor" for module in names]
            shares.append(
                Linear(
                    weight,
                    self.load(rank.require(f"{names[0]}.bias", shape[0])) if bias else None,
                    largest_scale(rank, scales) if algorithm == "FP8" else None,
                )
            )
        return shares

    def _weight(self, rank: Tensors, names: list[str], shape: tuple[int, ...], algorithm: str | None) -> Tensor:
        name = f"{names[0]}.weight"
        if algorithm in WEIGHT_BITS and rank.require(name).dtype == torch.int8:
            raise ExportError(
                f"{rank.label}: {name} is packed for one generation of GPU",
                "Only an engine can run it. `convert --quantize` writes weight-only checkpoints that run anywhere.",
            )
        stored = rank.require(name, *shape)
        if (stored.dtype in (FP8, torch.int8)) != (algorithm == "FP8"):
            raise Unloadable(
                f"{rank.label}: {name} is {stored.dtype}, but its quant_algo is {algorithm or 'null'}",
                "Convert the model again.",
            )
        if algorithm == "FP8":
            codes = stored.read(None).to(self.device).view(FP8)
            scales = [f"{module}.weights_scaling_factor" for module in names]
            if len(shape) == 3:
                per_expert = read_scales(rank, scales[0], shape[0], 1).to(self.device)
                return from_fp8(codes, per_expert[..., None]).to(self.dtype)
            return from_fp8(codes, largest_scale(rank, scales[:1]), largest_scale(rank, scales)).to(self.dtype)
        if algorithm and self.rounded:
            weight = stored.read(None).to(self.device)
            return round_to_integers(weight, WEIGHT_BITS[algorithm], getattr(torch, self.graph.dtype)).to(self.dtype)
        return self.load(stored)

    def cache_scales(self, attention: str) -> list[float | None]:
        if not self.graph.quantization.kv_cache_quant_algo:
            return [None] * len(self.ranks)
        shared, *separate = (f"{self.prefix}{attention}.{kind}_cache_scaling_factor" for kind in ("kv", "k", "v"))
        return [largest_scale(rank, separate if separate[0] in rank else [shared]) for rank in self.ranks]


def read_scales(tensors: Tensors, name: str, *shape: int) -> Tensor:
    scales = tensors.require(name, *shape).read(None).float()
    if not (scales.isfinite() & (scales > 0)).all():
        raise Unloadable(f"{tensors.label}: {name} is not a positive, finite scale", "Quantise the model again.")
    return scales


def largest_scale(tensors: Tensors, names: list[str]) -> float:
    return max(read_scales(tensors, name).max().item() for name in names)
