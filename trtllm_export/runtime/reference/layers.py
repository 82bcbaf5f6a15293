"""One layer of a TensorRT-LLM graph. Each rank computes with its own share, and a sum stands for the all-reduce."""

from collections.abc import Callable, Iterable
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from trtllm_export.model.spec import Attention, Experts
from trtllm_export.runtime.interface import Probe, soft_cap
from trtllm_export.runtime.reference.graph import QK_NORM_EPS
from trtllm_export.runtime.reference.ranks import Linear, Norm, Stage, scaled_alike, welded
from trtllm_export.runtime.reference.step import Cache, Step

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda values: functional.relu(values).square(),
}


def _all_reduce(shares: Iterable[Tensor], bias: Tensor | None) -> Tensor:
    total = reduce(torch.add, shares)
    return total if bias is None else total + bias


def _apply(linear: Linear, site: str, values: Tensor, probe: Probe) -> Tensor:
    return linear(probe.site(site, values, linear.rounding))


class ShardedAttention:
    def __init__(self, stage: Stage, name: str, layer: int, tables: list[Tensor] | None = None) -> None:
        graph, spec = stage.graph, stage.graph.spec
        mixer = spec.layer_specs[layer].mixer
        assert isinstance(mixer, Attention)
        self.spec, self.tables = mixer, tables
        self.heads, self.kv_heads = mixer.heads // graph.tp, -(-mixer.kv_heads // graph.tp)
        self.head_size, self.distinct_kv_heads = mixer.head_size, mixer.kv_heads
        self.scale = (mixer.score_scalar or mixer.head_size) ** -0.5
        rows = (self.heads + 2 * self.kv_heads) * mixer.head_size
        self.qkv = stage.linears(f"{name}.qkv", rows, spec.hidden, bias=mixer.qkv_bias)
        self.dense = stage.linears(f"{name}.dense", spec.hidden, self.heads * mixer.head_size)
        self.bias = stage.whole_bias(f"{name}.dense", spec.hidden, mixer.out_bias)
        self.cache_roundings = stage.cache_roundings(name)
        self.norms = [stage.norm(f"{name}.{x}_layernorm", mixer.head_size, QK_NORM_EPS) for x in "qk" if mixer.qk_norm]
        self.by_head = bool(self.norms) and self.heads == self.kv_heads  # upstream then reads the rows head by head

    def __call__(self, hidden: Tensor, step: Step, probe: Probe) -> Tensor:
        return _all_reduce((self._share(rank, hidden, step, probe) for rank in range(len(self.qkv))), self.bias)

    def _share(self, rank: int, hidden: Tensor, step: Step, probe: Probe) -> Tensor:
        queries, keys, values, mask = self._inputs(rank, hidden, step, probe)
        if self.tables:
            bias = step.relative_bias(self.tables[rank])
            mask = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
        mixed = self._attend(queries, keys, values, mask)
        return _apply(self.dense[rank], "dense", mixed.transpose(1, 2).flatten(2), probe)

    def _heads(self, rank: int, hidden: Tensor, probe: Probe) -> Tensor:
        rows = _apply(self.qkv[rank], "qkv", hidden, probe)
        return rows.view(*rows.shape[:2], -1, self.spec.head_size).transpose(1, 2)

    def _inputs(
        self, rank: int, hidden: Tensor, step: Step, probe: Probe
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        heads, counts = self._heads(rank, hidden, probe), [self.heads, self.kv_heads]
        turning, values = heads.split_with_sizes([sum(counts), self.kv_heads], 1)
        if self.norms:
            queries, keys = turning.split_with_sizes(counts, 1)
            if self.by_head:
                queries, keys, values = heads.unflatten(1, (-1, 3)).unbind(2)
            turning = torch.cat([self.norms[0](queries), self.norms[1](keys)], 1)
        if self.spec.rope:
            turning = step.rotations[self.spec.rope](turning)
        queries, keys = turning.split_with_sizes(counts, 1)
        rounding = self.cache_roundings[rank]
        keys, values = probe.site("kv", keys, rounding), probe.site("kv", values, rounding)
        if step.caches is not None:
            if cache := step.caches.get((self, rank)):
                keys, values = cache.extend(keys, values)
            else:
                step.caches[self, rank] = Cache(keys, values)
        return queries, keys, values, step.mask(self.spec.window)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        if queries.shape[2] == 1 and not self.spec.score_cap and not self.tables:
            # A group's heads pose as several tokens of one head, so that its cache is read once.
            grouped = queries.reshape(len(queries), self.kv_heads, -1, self.spec.head_size)
            mixed = functional.scaled_dot_product_attention(grouped, keys, values, mask, scale=self.scale)
            return mixed.reshape(queries.shape)
        if not self.spec.score_cap:
            return functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=self.scale, enable_gqa=True
            )
        grouped = queries.unflatten(1, (self.kv_heads, -1))
        scores = soft_cap((grouped @ keys[:, :, None].mT).float() * self.scale, self.spec.score_cap)
        if mask is not None:
            scores = scores.masked_fill(~mask[:, :, None], -torch.inf)
        return (scores.softmax(-1).to(values.dtype) @ values[:, :, None]).flatten(1, 2)

    def weld(self) -> None:
        if not scaled_alike(self.qkv, self.dense) or len(set(self.cache_roundings)) > 1:
            return
        ranks, size = len(self.qkv), self.spec.head_size
        cuts = () if self.by_head else (self.heads * size, (self.heads + self.kv_heads) * size)
        self.qkv = welded(self.qkv, 0, cuts)
        self.dense, self.tables = welded(self.dense, 1), self.tables and [torch.cat(self.tables)]
        self.heads, self.kv_heads = self.heads * ranks, self.kv_heads * ranks

    def linears(self) -> list[Linear]:
        return self.qkv + self.dense


class CrossAttention(ShardedAttention):
    """The one fused matrix gives queries from the decoder's stream, and keys and values from the encoder's output."""

    def _inputs(
        self, rank: int, hidden: Tensor, step: Step, probe: Probe
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        assert step.memory is not None
        caches = {} if step.caches is None else step.caches
        if (self, rank) not in caches:
            caches[self, rank] = Cache(*self._heads(rank, step.memory, probe).chunk(3, 1)[1:])
        cache = caches[self, rank]
        return self._heads(rank, hidden, probe)[:, : self.heads], cache.keys, cache.values, step.memory_mask


class ShardedMlp:
    router: Tensor | None = None

    def __init__(self, stage: Stage) -> None:
        graph, spec = stage.graph, stage.graph.spec
        width, self.fused = spec.ffn // graph.tp, graph.fused_mlp
        self.activation = _ACTIVATIONS[spec.activation]
        gate = "mlp.gate" if spec.gated and not self.fused else None
        self.fc = stage.linears(
            "mlp.fc", 2 * width if self.fused else width, spec.hidden, bias=spec.mlp_bias, fused_with=gate
        )
        self.gate = stage.linears(gate, width, spec.hidden, bias=spec.mlp_bias, fused_with="mlp.fc") if gate else []
        self.proj = stage.linears("mlp.proj", spec.hidden, width)
        self.bias = stage.whole_bias("mlp.proj", spec.hidden, spec.mlp_bias)

    def __call__(self, hidden: Tensor, step: Step, probe: Probe) -> Tensor:
        return _all_reduce((self._share(rank, hidden, probe) for rank in range(len(self.fc))), self.bias)

    def _share(self, rank: int, hidden: Tensor, probe: Probe) -> Tensor:
        hidden = probe.site("fc", hidden, self.fc[rank].rounding)
        inner = self.fc[rank](hidden)
        inner = _swiglu(inner) if self.fused else self.activation(inner)
        return _apply(self.proj[rank], "proj", inner * self.gate[rank](hidden) if self.gate else inner, probe)

    def weld(self) -> None:
        if self.router is None and scaled_alike(self.fc, self.proj):
            self.fc = welded(self.fc, 0, (len(self.fc[0].weight) // 2,) if self.fused else ())
            self.gate, self.proj = self.gate and welded(self.gate, 0), welded(self.proj, 1)

    def linears(self) -> list[Linear]:
        return self.fc + self.gate + self.proj


def _swiglu(fused: Tensor) -> Tensor:
    linear, activated = fused.chunk(2, -1)
    return linear * functional.silu(activated)


class ShardedExperts(ShardedMlp):
    """Rank t holds the block of experts t % ep, and the slice t // ep of each of them."""

    def __init__(self, stage: Stage) -> None:
        graph, experts = stage.graph, stage.graph.spec.layer_specs[0].feed_forward
        assert isinstance(experts, Experts)
        self.spec = experts
        self.ep, self.held = graph.ep, self.spec.experts // graph.ep
        width, hidden = self.spec.ffn // (graph.tp // graph.ep), graph.spec.hidden
        self.router = stage.copied("mlp.router.weight", self.spec.experts, hidden, dtype=torch.float32)
        self.fc, self.gate = stage.linears("mlp.fc", self.held, 2 * width, hidden), []
        self.proj = stage.linears("mlp.proj", self.held, hidden, width)

    def __call__(self, hidden: Tensor, step: Step, probe: Probe) -> Tensor:
        assert self.router is not None
        tokens = hidden.flatten(0, 1)
        weights, chosen = functional.linear(tokens.float(), self.router).softmax(-1).topk(self.spec.top_k)
        if self.spec.renormalised:
            weights = weights / weights.sum(-1, keepdim=True)
        weights, total = weights.to(hidden.dtype), torch.zeros_like(tokens)
        for expert in chosen.unique().tolist():
            rows, choices = (chosen == expert).nonzero(as_tuple=True)
            local = expert % self.held
            for rank in self.ranks_of(expert):
                inputs = probe.site("fc", tokens[rows], self.fc[rank].rounding, expert)
                inner = _swiglu(functional.linear(inputs, self.fc[rank].weight[local]))
                inner = probe.site("proj", inner, self.proj[rank].rounding, expert)
                output = functional.linear(inner, self.proj[rank].weight[local])
                total.index_add_(0, rows, output * weights[rows, choices, None])
        return total.view_as(hidden)

    def ranks_of(self, expert: int) -> range:
        return range(expert // self.held, len(self.fc), self.ep)


class ReferenceLayer:
    def __init__(self, stage: Stage, index: int, tables: list[Tensor] | None) -> None:
        spec = stage.graph.spec
        name = attention_name(stage)
        self.attention = ShardedAttention(stage, name, index, tables)
        self.mlp = ShardedExperts(stage) if spec.experts else ShardedMlp(stage)
        blocks: list[tuple[str, ShardedAttention | ShardedMlp, str, str | None]]
        if spec.stack != "causal":
            blocks = [("attention", self.attention, name, None), ("MLP", self.mlp, "mlp", None)]
            if spec.stack == "decoder":
                cross = CrossAttention(stage, "cross_attention", index)
                blocks.insert(1, ("cross-attention", cross, "cross_attention", None))
        elif spec.post_norms:
            blocks = [("attention", self.attention, "input", "post")]
            blocks.append(("MLP", self.mlp, "pre_feedforward", "post_feedforward"))
        else:
            blocks = [("attention", self.attention, "input", None), ("MLP", self.mlp, "post", None)]

        def norm(name: str) -> Norm:
            return stage.norm(f"{name}_layernorm", spec.hidden)

        self.blocks = [
            (part, block, norm(before), norm(after) if after else None) for part, block, before, after in blocks
        ]

    def __call__(self, hidden: Tensor, step: Step, probe: Probe) -> Tensor:
        for part, block, before, after in self.blocks:
            output = probe.part(part, block(probe.part(f"{part} input norm", before(hidden)), step, probe))
            hidden = hidden + (probe.part(f"{part} output norm", after(output)) if after else output)
        return hidden

    def weld(self) -> None:
        """Join the ranks' shares, once loaded and rounded: the same sums, in fewer and larger products."""
        for _, block, _, _ in self.blocks:
            block.weld()

    def tensors(self) -> list[Tensor]:
        linears = (linear for _, block, _, _ in self.blocks for linear in block.linears())
        return [tensor for linear in linears for tensor in (linear.weight, linear.bias) if tensor is not None]


def attention_name(stage: Stage) -> str:
    return "self_attention" if stage.graph.spec.stack == "decoder" else "attention"
