"""The reference runtime: a TensorRT-LLM checkpoint, executed from its own config and rank files."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from trtllm_export.errors import ExportError
from trtllm_export.runtime.interface import Advance, Probe, lay_out_for_decoding, padded_left, soft_cap
from trtllm_export.runtime.layers import ReferenceLayer, attention_name
from trtllm_export.runtime.ranks import Linear, Norm, Stage
from trtllm_export.runtime.step import Cache, Rotation, Step, rope_frequencies
from trtllm_export.runtime.stored import Stored, Tensors, Unloadable, joined, look_up
from trtllm_export.runtime.trtllm_config import Graph

_EMBEDDING = "transformer.vocab_embedding.weight"
_PIECE = 256  # tokens of a prompt at once, so that a long one needs no mask of its length squared


class ReferenceStack:
    """Holds no weights: each method reads what it needs."""

    def __init__(
        self, graph: Graph, files: list[Tensors], device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self.graph, self.files, self.device, self.dtype = graph, files, device, dtype
        self.spec, self.windows, self.quantization = graph.spec, graph.windows, graph.quantization
        self.stages = [Stage(graph, files[at : at + graph.tp], device, dtype) for at in range(0, len(files), graph.tp)]

    def _table(self, name: str, rows: int) -> Stored:
        stage, axis, shape = self.stages[0], self.graph.embedding_axis, [rows, self.spec.hidden]
        if axis is None:
            return stage.copied(name, *shape)
        shape[axis] = -(-shape[axis] // self.graph.tp)
        return joined(stage.pieces(name, *shape), axis)

    def token_table(self) -> Stored:
        return self._table(_EMBEDDING, self.spec.vocab)

    def position_table(self) -> Stored | None:
        learned = self.spec.positions == "learned"
        return self._table("transformer.position_embedding.weight", self.spec.context) if learned else None

    @cached_property
    def _frequencies(self) -> dict[bool, Tensor]:
        if self.spec.positions != "rope":
            return {}
        tables = {}
        for local in (False, True) if self.spec.local_rope_base else (False,):
            table = rope_frequencies(self.spec, local)
            name = "rotary_inv_freq" + "_local" * local
            if name in self.files[0]:  # a stored table overrides the computed one
                table = self.files[0].require(name, len(table)).read(None).float()
            tables[local] = table.to(self.device)
        return tables

    def step(self, positions: Tensor, seen: Tensor, memory: Tensor | None = None) -> Step:
        rotations = {
            local: Rotation(self.spec, table, positions, self.dtype) for local, table in self._frequencies.items()
        }
        return Step(self.spec, positions, seen, rotations, memory)

    def embed(self, rows: Tensor, position_rows: Callable[[Tensor], Tensor] | None, positions: Tensor) -> Tensor:
        hidden = rows.to(self.device, self.dtype)
        if self.spec.scaled_embedding:
            hidden = hidden * self.spec.hidden**0.5
        if position_rows is None:
            return hidden
        # Padding, and sequences of a batch that have already ended, lie outside the table.
        return hidden + position_rows(positions.clamp(0, self.spec.context - 1)).to(hidden)

    def begin(self, ids: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Step]:
        positions = torch.arange(ids.shape[1], device=self.device)[None]
        table = self.position_table()
        hidden = self.embed(look_up(self.token_table(), ids), partial(look_up, table) if table else None, positions)
        return hidden, self.step(positions, positions, memory)

    def layer(self, index: int, rounded: bool = True) -> ReferenceLayer:
        number, local = self.graph.place(index)
        whole = self.stages[number]
        prefix, module_prefix = (f"transformer.layers.{layer}." for layer in (local, index))
        stage = replace(whole, prefix=prefix, module_prefix=module_prefix, rounded=rounded)
        tables = None
        if self.spec.positions == "relative":
            name = f"{prefix}{attention_name(stage)}." * self.graph.table_per_layer + "rel_attn_table"
            shape = self.spec.heads // self.graph.tp, self.spec.relative_buckets
            tables = [whole.load(piece) for piece in whole.pieces(name, *shape)]
        return ReferenceLayer(stage, index, tables)

    @cached_property
    def _final_norm(self) -> Norm:
        return self.stages[-1].norm("transformer.ln_f", self.spec.hidden)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self._final_norm(hidden)

    def head(self, tokens: slice) -> Linear:
        stage, rows = self.stages[-1], -(-self.spec.vocab // self.graph.tp)
        name = "lm_head.weight"
        if name not in stage.ranks[0] and _EMBEDDING in stage.ranks[0]:
            name = _EMBEDDING
            if stage.ranks[0].require(name).shape != (rows, self.spec.hidden):
                raise Unloadable(
                    f"{stage.ranks[0].label} lacks lm_head.weight",
                    "The embedding has another shape and cannot stand in, so the build would make up a random head.",
                )
        weight = stage.load(joined(stage.pieces(name, rows, self.spec.hidden)), tokens)
        return Linear(
            weight, stage.load(joined(stage.pieces("lm_head.bias", rows)), tokens) if self.spec.head_bias else None
        )

    def logits(self, normed: Tensor, tokens: slice) -> Tensor:
        return soft_cap(self.head(tokens)(normed), self.spec.logit_cap)


class _LoadedStack:
    def __init__(self, stack: ReferenceStack) -> None:
        self.stack, self.probe = stack, Probe()
        load, positions = stack.stages[0].load, stack.position_table()
        self.tokens = load(stack.token_table())
        self.position_rows = partial(functional.embedding, weight=load(positions)) if positions else None
        self.layers = [self._prepared(stack.layer(index)) for index in range(stack.spec.layers)]

    def _prepared(self, layer: ReferenceLayer) -> ReferenceLayer:
        if self.stack.graph.tp > 1:
            layer.weld()
        lay_out_for_decoding(layer.tensors())
        return layer

    def __call__(self, ids: Tensor, step: Step) -> Tensor:
        hidden = self.stack.embed(self.tokens[ids], self.position_rows, step.positions)
        for layer in self.layers:
            hidden = layer(hidden, step, self.probe)
        return self.stack.final_norm(hidden)


class ReferenceRunner:
    """Every weight in memory, and a KV cache."""

    def __init__(self, decoder: ReferenceStack, encoder: ReferenceStack | None = None) -> None:
        self.stack, vocab = decoder, decoder.spec.vocab
        self.start_token = start_token(decoder) if encoder else 0
        self.decoder, self.encoder = _LoadedStack(decoder), encoder and _LoadedStack(encoder)
        self.head = decoder.head(slice(0, vocab))
        if torch.equal(self.head.weight, self.decoder.tokens[:vocab]):
            self.decoder.tokens = self.head.weight  # tied: one copy will do

    def start(self, prompts: list[list[int]]) -> tuple[Tensor, Advance]:
        ids, positions = padded_left(prompts, self.stack.device)
        memory = memory_mask = None
        if self.encoder:
            step = self.encoder.stack.step(positions, positions)
            memory, memory_mask = self.encoder(ids, step), step.mask(None)
            ids, positions = padded_left([[self.start_token]] * len(prompts), self.stack.device)
        caches: dict[object, Cache] = {}
        seen = positions[:, :0]

        def run(ids: Tensor, positions: Tensor) -> Tensor:
            nonlocal seen
            for piece, places in zip(ids.split(_PIECE, 1), positions.split(_PIECE, 1), strict=True):
                seen = torch.cat([seen, places], 1)
                step = self.stack.step(places, seen, memory)
                step.memory_mask, step.caches = memory_mask, caches
                hidden = self.decoder(piece, step)
            return soft_cap(self.head(hidden[:, -1]).float(), self.stack.spec.logit_cap)

        return run(ids, positions), lambda tokens: run(tokens[:, None], seen[:, -1:] + 1)


def start_token(decoder: ReferenceStack) -> int:
    token = decoder.graph.start_token
    if token is None or token >= decoder.spec.vocab:
        raise ExportError(
            f"the config beside {decoder.files[0].label} has no usable decoder_start_token_id",
            "Convert the model again, with its tokenizer.",
        )
    return token
