"""Weights as TensorRT-LLM's loader takes them from rank files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from trtllm_export.base.errors import ExportError
from trtllm_export.quant.names import INPUT_SCALE, PRE_SCALE, beside
from trtllm_export.quant.schemes import Fp8
from trtllm_export.runtime.deferred import Deferred
from trtllm_export.runtime.errors import Unloadable
from trtllm_export.runtime.reference.graph import STORED_AS_CODES, Graph
from trtllm_export.runtime.rounding import Rounding, as_fused, input_rounding, require_shared_scales, round_to_integers
from trtllm_export.runtime.tensors import LazyTensor, Tensors, row_blocks
from trtllm_export.sources.trtllm.config import WEIGHT_BITS


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None
    rounding: Rounding | None = None  # of its input

    def __call__(self, values: Tensor) -> Tensor:
        return functional.linear(values, self.weight, self.bias)


def welded(shares: list[Linear], axis: int, cuts: Sequence[int] = ()) -> list[Linear]:
    """The ranks' shares as one matrix. Each is cut at `cuts`, and like pieces go together."""

    def join(tensors: list[Tensor]) -> Tensor:
        pieces = zip(*(tensor.tensor_split(list(cuts)) for tensor in tensors), strict=True)
        return torch.cat([piece for alike in pieces for piece in alike], axis)

    biases = [share.bias for share in shares if share.bias is not None]
    return [Linear(join([share.weight for share in shares]), join(biases) if biases else None, shares[0].rounding)]


def scaled_alike(*linears: list[Linear]) -> bool:
    return all(len({share.rounding for share in shares}) == 1 for shares in linears)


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
    prefix: str = ""  # of every name in the files, and in exclude_modules
    deferred: bool = False  # parameters stay on disk, and are read each time that they are used

    def pieces(self, name: str, *shape: int) -> list[LazyTensor]:
        return [rank.require(self.prefix + name, *shape) for rank in self.ranks]

    def load(self, *pieces: LazyTensor, shape: Sequence[int] = (), dtype: torch.dtype | None = None) -> Tensor:
        """A parameter that is made of the pieces, one below the other."""
        shape = shape or (len(pieces) * pieces[0].shape[0], *pieces[0].shape[1:])
        parameter = Deferred.of(pieces, shape, self.device, dtype or self.dtype)
        return parameter if self.deferred else parameter.load()

    def copied(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A parameter of which every rank needs the same copy: otherwise their residual streams drift apart."""
        first, *others = self.pieces(name, *shape)
        parameter = self.load(first, dtype=dtype)
        if isinstance(parameter, Deferred):
            parameter.copies = others
            return parameter
        for rank, other in zip(self.ranks[1:], others, strict=True):
            for rows in row_blocks(first.rows, shape[-1]):
                if not torch.equal(first.read(rows).view(torch.uint8), other.read(rows).view(torch.uint8)):
                    raise Unloadable(
                        f"{self.prefix}{name} differs between {self.ranks[0].label} and {rank.label}",
                        "Each tensor-parallel rank must hold the same, whole tensor. Convert the model again.",
                    )
        return parameter

    def norm(self, name: str, size: int, eps: float | None = None) -> Norm:
        spec = self.graph.spec
        weight = self.copied(f"{name}.weight", size)
        return Norm(weight, self.whole_bias(name, size, spec.norm_bias), eps or spec.norm_eps)

    def whole_bias(self, name: str, size: int, wanted: bool) -> Tensor | None:
        return self.copied(f"{name}.bias", size) if wanted else None

    def linears(self, name: str, *shape: int, bias: bool = False, fused_with: str | None = None) -> list[Linear]:
        """Each rank's share. The build gives `name` and `fused_with` the larger of their FP8 scales."""
        algorithm = self.graph.quantization.of(self.prefix + name).quant_algo
        names = [f"{self.prefix}{module}.weight" for module in (name, fused_with) if module]
        shares = []
        for rank in self.ranks:
            fused = [rank.require(it) for it in names]
            weight = self._weight(rank, fused, shape, algorithm)
            own_bias = self.load(rank.require(f"{self.prefix}{name}.bias", shape[0])) if bias else None
            shares.append(Linear(weight, own_bias, input_rounding(fused)))
        return shares

    def _weight(self, rank: Tensors, fused: list[LazyTensor], shape: tuple[int, ...], algorithm: str | None) -> Tensor:
        name = fused[0].name
        if algorithm in WEIGHT_BITS and rank.require(name).dtype == torch.int8:
            raise ExportError(
                f"{rank.label}: {name} is packed for one generation of GPU",
                "Only an engine can run it. `convert --quantize` writes weight-only checkpoints that run anywhere.",
            )
        stored = rank.require(name, *shape)
        if bool(stored.quantized or stored.dtype.itemsize == 1) != (algorithm in STORED_AS_CODES):
            form = "quantised" if stored.quantized else stored.dtype
            raise Unloadable(
                f"{rank.label}: {name} is {form}, but its quant_algo is {algorithm or 'null'}",
                "Convert the model again.",
            )
        if quantized := stored.quantized:
            if quantized.scheme.has_input_scale and not quantized.input_scale:
                rank.require(beside(name, INPUT_SCALE, "trtllm"))
            if quantized.scheme.has_pre_scale and not quantized.pre_scale:
                rank.require(beside(name, PRE_SCALE, "trtllm"))
            require_shared_scales(fused, rank.label)
            return self.load(*(stored.unstacked() if len(shape) == 3 else [as_fused(stored, fused)]), shape=shape)
        if algorithm:
            bits, scale_dtype = WEIGHT_BITS[algorithm], getattr(torch, self.graph.dtype)
            return self.load(replace(stored, decode=partial(round_to_integers, bits=bits, scale_dtype=scale_dtype)))
        return self.load(stored)

    def cache_roundings(self, attention: str) -> list[Rounding | None]:
        if not self.graph.quantization.kv_cache_quant_algo:
            return [None] * len(self.ranks)
        shared, *separate = (f"{self.prefix}{attention}.{kind}_cache_scaling_factor" for kind in ("kv", "k", "v"))
        return [
            Rounding(Fp8(), rank.largest_scale(separate if separate[0] in rank else [shared])) for rank in self.ranks
        ]
