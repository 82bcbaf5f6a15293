"""Which weight each row of a reference model is, read off the very parameters that its layers compute with.

The mapping tables play no part here, so that a wrong table cannot hide itself.
"""

from torch import Tensor

from trtllm_export.runtime.deferred import Deferred
from trtllm_export.runtime.reference.layers import ReferenceLayer, ShardedAttention, ShardedExperts, ShardedMlp
from trtllm_export.runtime.reference.ranks import Linear, Norm
from trtllm_export.runtime.reference.stack import ReferenceStack
from trtllm_export.runtime.tensors import as_matrix
from trtllm_export.runtime.weights import Weight, WeightKey, WeightsByKey, consecutive, part_of

_BLOCK_ROLES = {"attention": "attn", "cross-attention": "cross", "MLP": "mlp"}


def reference_weights(stack: ReferenceStack) -> WeightsByKey:
    """Of a stack whose parameters are deferred."""
    spec, outer = stack.spec, _Collector(None)
    outer.table("embedding", stack.token_table, spec.vocab, spec.hidden)
    if stack.position_table:
        outer.table("positions", stack.position_table, spec.context, spec.hidden)
    for weight in outer.weights.values():
        weight.before_layers = True
    for index in range(spec.layers):
        outer.weights |= _Collector(index).layer(stack.layer(index))
    outer.norm("final_norm", stack.last_norm)
    if spec.stack != "encoder":
        outer.table("head", [stack.head.weight], spec.vocab, spec.hidden)
        if stack.head.bias is not None:
            outer.table("head", [stack.head.bias], spec.vocab, 1, "bias")
    return outer.weights


class _Collector:
    def __init__(self, layer: int | None) -> None:
        self.index = layer
        self.weights: WeightsByKey = {}

    def weight(self, role: str, parameter: str, height: int, width: int, expert: int | None = None) -> Weight:
        key = WeightKey(role, parameter, self.index, expert)
        return self.weights.setdefault(key, Weight(height, width, part_of(role)))

    def whole(self, role: str, parameter: str, values: Tensor | None, is_norm: bool = False) -> None:
        if values is not None:
            weight = self.weight(role, parameter, *as_matrix(values.shape))
            weight.is_norm = is_norm
            weight.place(values)

    def table(self, role: str, columns: list[Tensor], height: int, width: int, parameter: str = "weight") -> None:
        weight = self.weight(role, parameter, height, width)
        weight.is_table = True
        for index, share in enumerate(columns):
            weight.place(share, left=index * as_matrix(share.shape)[1])

    def norm(self, role: str, norm: Norm) -> None:
        self.whole(role, "weight", norm.weight, is_norm=True)
        self.whole(role, "bias", norm.bias)

    def rows(
        self, role: str, site: str, share: Linear, rows: range, top: int, height: int, expert: int | None = None
    ) -> None:
        """Some rows of one rank's share of a linear that is split by its outputs."""
        weight = self.weight(role, "weight", height, share.weight.shape[-1], expert)
        weight.site = site
        weight.place(share.weight, rows, top)
        if share.bias is not None:
            self.weight(role, "bias", height, 1, expert).place(share.bias, rows, top)

    def columns(self, role: str, site: str, shares: list[Tensor], expert: int | None = None) -> None:
        """A linear that is split by its inputs."""
        height, width = shares[0].shape
        weight = self.weight(role, "weight", height, width * len(shares), expert)
        weight.site = site
        for index, share in enumerate(shares):
            weight.place(share, left=index * width)

    def layer(self, layer: ReferenceLayer) -> WeightsByKey:
        for part, block, before, after in layer.blocks:
            role = _BLOCK_ROLES[part]
            self.norm(f"{role}.norm", before)
            if isinstance(block, ShardedAttention):
                self.attention(role, block)
            elif isinstance(block, ShardedExperts):
                self.experts(block)
            else:
                self.mlp(block)
            if after:
                self.norm(f"{role}.post_norm", after)
        return self.weights

    def attention(self, role: str, attention: ShardedAttention) -> None:
        size, ranks = attention.head_size, len(attention.qkv)
        totals = {"q": attention.heads * ranks, "k": attention.distinct_kv_heads, "v": attention.distinct_kv_heads}
        held = [1, 1, 1] if attention.by_head else [attention.heads, attention.kv_heads, attention.kv_heads]
        for rank, share in enumerate(attention.qkv):
            for group in range(attention.heads if attention.by_head else 1):
                runs = consecutive([heads * size for heads in held], 3 * group * size)
                for (letter, total), rows in zip(totals.items(), runs, strict=True):
                    first_head = rank * total // ranks + group  # ranks that outnumber the heads repeat them
                    self.rows(f"{role}.{letter}", "qkv", share, rows, first_head * size, total * size)
        for letter, norm in zip("qk", attention.norms, strict=False):
            self.norm(f"{role}.{letter}_norm", norm)
        for rank, table in enumerate(attention.tables or ()):
            relative = self.weight(f"{role}.relative", "weight", totals["q"], table.shape[1])
            relative.place(table, top=rank * attention.heads)
        self.columns(f"{role}.out", "dense", [share.weight for share in attention.dense])
        self.whole(f"{role}.out", "bias", attention.bias)

    def branches(self, roles: list[str], shares: list[Linear], expert: int | None = None) -> None:
        height = len(shares[0].weight) // len(roles)
        for index, share in enumerate(shares):
            for role, rows in zip(roles, consecutive([height] * len(roles)), strict=True):
                self.rows(role, "fc", share, rows, index * height, height * len(shares), expert)

    def mlp(self, mlp: ShardedMlp) -> None:
        """The role "gate" is the branch that passes through the activation; TensorRT-LLM's `gate` is the other."""
        self.branches(["mlp.up", "mlp.gate"] if mlp.fused else ["mlp.gate"], mlp.fc)
        if mlp.gate:
            self.branches(["mlp.up"], mlp.gate)
        self.columns("mlp.down", "proj", [share.weight for share in mlp.proj])
        self.whole("mlp.down", "bias", mlp.bias)

    def experts(self, experts: ShardedExperts) -> None:
        self.whole("moe.router", "weight", experts.router)
        for expert in range(experts.held * experts.ep):
            fc, proj = (self._slices(shares, experts, expert) for shares in (experts.fc, experts.proj))
            self.branches(["moe.up", "moe.gate"], [Linear(matrix) for matrix in fc], expert)
            self.columns("moe.down", "proj", proj, expert)

    def _slices(self, shares: list[Linear], experts: ShardedExperts, expert: int) -> list[Tensor]:
        stacks = [shares[rank].weight for rank in experts.ranks_of(expert)]
        return [stack.expert(expert % experts.held) for stack in stacks if isinstance(stack, Deferred)]
