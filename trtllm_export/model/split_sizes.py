"""The TP sizes into which TensorRT-LLM can divide a model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trtllm_export.model.facts import facts_at
from trtllm_export.model.spec import ModelSpec

LARGEST_TP = 1024
_WEIGHT_ONLY_MULTIPLE = 64


class SplitSizes(NamedTuple):
    """The sizes of one layer that ranks share out."""

    heads: int
    kv_heads: int
    ffn: int
    kv_heads_key: str = "num_query_groups"  # what the model's config calls them
    ffn_key: str = "ffn_hidden_size"

    def problem(self, tp: int, ep: int = 1) -> str | None:
        return self.attention_problem(tp) or self.mlp_problem(tp, ep)

    def attention_problem(self, tp: int) -> str | None:
        if self.heads % tp:
            return f"num_attention_heads is {self.heads}, which {tp} does not divide."
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"{self.kv_heads_key} is {self.kv_heads}, which is neither a multiple nor a divisor of {tp}."
        return None

    def mlp_problem(self, tp: int, ep: int) -> str | None:
        if tp % ep:
            return f"--ep {ep} does not divide --tp {tp}, whose ranks it groups."
        if self.ffn % (tp // ep):
            return f"{self.ffn_key} is {self.ffn}, which {tp // ep} does not divide."
        return None


def weight_only_problem(sizes: Mapping[str, int], tp: int) -> str | None:
    """A weight-only layer pads itself to a multiple, but the loader does not pad the weights to match."""
    multiple = _WEIGHT_ONLY_MULTIPLE * tp
    for name, size in sizes.items():
        if size % multiple:
            return f"{name} is {size}, but weight-only kernels need a multiple of {multiple} (64 x TP)."
    return None


def split_sizes(*specs: ModelSpec) -> list[SplitSizes]:
    """Of each kind of layer."""
    layers = (
        facts_at(spec, spec.layer_specs.index(kind)) for spec in specs for kind in dict.fromkeys(spec.layer_specs)
    )
    return [SplitSizes(facts["heads"], facts["kv_heads"], facts["ffn"]) for facts in layers]


def tp_problem(sizes: Sequence[SplitSizes], tp: int, ep: int = 1) -> str | None:
    return next(filter(None, (layer.problem(tp, ep) for layer in sizes)), None)


def legal_tp_sizes(sizes: Sequence[SplitSizes], ep: int = 1) -> list[int]:
    most = min(max(layer.heads for layer in sizes), LARGEST_TP)
    return [tp for tp in range(1, most + 1) if not tp_problem(sizes, tp, ep)]
