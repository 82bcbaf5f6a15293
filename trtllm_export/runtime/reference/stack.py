"""The reference runtime: a TensorRT-LLM checkpoint, executed from its own config and rank files."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from trtllm_export.base.errors import ExportError
from trtllm_export.model.spec import Attention, Rope
from trtllm_export.runtime.deferred import Deferred, loaded
from trtllm_export.runtime.errors import Unloadable
from trtllm_export.runtime.interface import Advance, Probe, Sizes, lay_out_for_decoding, padded_left, soft_cap
from trtllm_export.runtime.reference.graph import Graph
from trtllm_export.runtime.reference.layers import ReferenceLayer, attention_name
from trtllm_export.runtime.reference.ranks import Linear, Norm, Stage
from trtllm_export.runtime.reference.rotations import Rotation, rope_frequencies
from trtllm_export.runtime.reference.step import Cache, Step
from trtllm_export.runtime.tensors import Tensors

_EMBEDDING = "transformer.vocab_embedding.weight"
_PIECE = 256  # tokens of a prompt at once, so that a long one needs no mask of its length squared


class ReferenceStack:
    """Loads each layer when asked for it, or, if `deferred`, each parameter whenever it is used."""

    def __init__(
        self,
        graph: Graph,
        files: list[Tensors],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        deferred: bool = False,
    ) -> None:
        self.graph, self.files, self.device, self.dtype = graph, files, device, dtype
        self.spec, self.quantization = graph.spec, graph.quantization
        self.sizes = Sizes(self.spec.layers, self.spec.hidden, self.spec.vocab, self.spec.context)
        by_stage = (files[at : at + graph.tp] for at in range(0, len(files), graph.tp))
        self.stages = [Stage(graph, ranks, device, dtype, deferred=deferred) for ranks in by_stage]
        self._deferred_layers: dict[int, ReferenceLayer] = {}

    def _table(self, name: str, rows: int) -> list[Tensor]:
        """Its shares of the columns, of which there is usually one. Only the rows that are looked up get read."""
        stage, axis, shape = replace(self.stages[0], deferred=True), self.graph.embedding_axis, [rows, self.spec.hidden]
        if axis is None:
            return [stage.copied(name, *shape)]
        shape[axis] = -(-shape[axis] // self.graph.tp)
        pieces = stage.pieces(name, *shape)
        return [stage.load(piece) for piece in pieces] if axis else [stage.load(*pieces)]

    @cached_property
    def token_table(self) -> list[Tensor]:
        return self._table(_EMBEDDING, self.spec.vocab)

    @cached_property
    def position_table(self) -> list[Tensor]:
        learned = self.spec.positions == "learned"
        return self._table("transformer.position_embedding.weight", self.spec.context) if learned else []

    def frequencies(self, prompt_length: int) -> dict[Rope, Tensor]:
        tables = {}
        for index, layer in enumerate(self.spec.layer_specs):
            if isinstance(layer.mixer, Attention) and (rope := layer.mixer.rope) and rope not in tables:
                table = rope_frequencies(rope, layer.mixer.head_size, prompt_length)
                name = "rotary_inv_freq_local" if index in self.graph.local_layers else "rotary_inv_freq"
                if name in self.files[0]:  # a stored table overrides the computed one
                    table = self.files[0].require(name, len(table)).whole().float()
                tables[rope] = table.to(self.device)
        return tables

    def step(self, positions: Tensor, seen: Tensor, frequencies: dict[Rope, Tensor], memory: Tensor | None) -> Step:
        rotations = {rope: Rotation(rope, table, positions, self.dtype) for rope, table in frequencies.items()}
        return Step(self.spec, positions, seen, rotations, memory)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        hidden = _look_up(self.token_table, ids.to(self.device))
        if self.spec.scaled_embedding:
            hidden = hidden * self.spec.hidden**0.5
        if not self.position_table:
            return hidden
        # Padding, and sequences of a batch that have already ended, lie outside the table.
        return hidden + _look_up(self.position_table, positions.clamp(0, self.spec.context - 1))

    def begin(self, ids: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Step]:
        positions = torch.arange(ids.shape[1], device=self.device)[None]
        return self.embed(ids, positions), self.step(positions, positions, self.frequencies(ids.shape[1]), memory)

    def layer(self, index: int) -> ReferenceLayer:
        layer = self._deferred_layers.get(index) or self._load_layer(index)
        if self.stages[0].deferred:
            self._deferred_layers[index] = layer
        return layer

    def _load_layer(self, index: int) -> ReferenceLayer:
        number, local = self.graph.place(index)
        whole = self.stages[number]
        prefix = f"transformer.layers.{local}."
        stage = replace(whole, prefix=prefix)
        tables = None
        if self.spec.positions == "relative":
            name = f"{prefix}{attention_name(stage)}.rel_attn_table" if self.graph.table_per_layer else "rel_attn_table"
            shape = self.spec.heads // self.graph.tp, self.spec.relative_buckets
            tables = [whole.load(piece) for piece in whole.pieces(name, *shape)]
        return ReferenceLayer(stage, index, tables)

    @cached_property
    def last_norm(self) -> Norm:
        return self.stages[-1].norm("transformer.ln_f", self.spec.hidden)

    def final_norm(self, hidden: Tensor) -> Tensor:
        """The input of the head."""
        normed = self.last_norm(hidden)
        return normed if self.spec.logit_divisor == 1 else normed / self.spec.logit_divisor

    @cached_property
    def head(self) -> Linear:
        """Deferred, and with the rows that pad the last rank's share."""
        stage, rows = replace(self.stages[-1], deferred=True), -(-self.spec.vocab // self.graph.tp)
        name = "lm_head.weight"
        if name not in stage.ranks[0] and _EMBEDDING in stage.ranks[0]:
            name = _EMBEDDING
            if stage.ranks[0].require(name).shape != (rows, self.spec.hidden):
                raise Unloadable(
                    f"{stage.ranks[0].label} lacks lm_head.weight",
                    "The embedding has another shape and cannot stand in, so the build would make up a random head.",
                )
        bias = stage.load(*stage.pieces("lm_head.bias", rows)) if self.spec.head_bias else None
        return Linear(stage.load(*stage.pieces(name, rows, self.spec.hidden)), bias)

    def head_rows(self, tokens: range) -> Linear:
        weight, bias = self.head.weight, self.head.bias
        assert isinstance(weight, Deferred)
        return Linear(weight.take_rows(tokens), bias.take_rows(tokens) if isinstance(bias, Deferred) else None)

    def logits(self, normed: Tensor, tokens: range) -> Tensor:
        return soft_cap(self.head_rows(tokens)(normed), self.spec.logit_cap)


def _look_up(table: list[Tensor], ids: Tensor) -> Tensor:
    return torch.cat([functional.embedding(ids, columns) for columns in table], -1)


class _LoadedStack:
    def __init__(self, stack: ReferenceStack) -> None:
        self.stack, self.probe = stack, Probe()
        self.layers = [self._prepared(stack.layer(index)) for index in range(stack.spec.layers)]

    def _prepared(self, layer: ReferenceLayer) -> ReferenceLayer:
        if self.stack.graph.tp > 1:
            layer.weld()
        lay_out_for_decoding(layer.tensors())
        return layer

    def __call__(self, ids: Tensor, step: Step) -> Tensor:
        hidden = self.stack.embed(ids, step.positions)
        for layer in self.layers:
            hidden = layer(hidden, step, self.probe)
        return self.stack.final_norm(hidden)


class ReferenceRunner:
    """Every weight but the embedding in memory, and a KV cache."""

    def __init__(self, decoder: ReferenceStack, encoder: ReferenceStack | None = None) -> None:
        self.stack, vocab = decoder, decoder.spec.vocab
        self.start_token = start_token(decoder) if encoder else 0
        self.decoder, self.encoder = _LoadedStack(decoder), encoder and _LoadedStack(encoder)
        head = decoder.head_rows(range(vocab))
        self.head = Linear(loaded(head.weight), None if head.bias is None else loaded(head.bias))

    def start(self, prompts: list[list[int]]) -> tuple[Tensor, Advance]:
        ids, positions = padded_left(prompts, self.stack.device)
        memory = memory_mask = None
        if self.encoder:
            step = self.encoder.stack.step(positions, positions, {}, None)
            memory, memory_mask = self.encoder(ids, step), step.mask(None)
            ids, positions = padded_left([[self.start_token]] * len(prompts), self.stack.device)
        caches: dict[object, Cache] = {}
        seen, frequencies = positions[:, :0], self.stack.frequencies(ids.shape[1])

        def run(ids: Tensor, positions: Tensor) -> Tensor:
            nonlocal seen
            for piece, places in zip(ids.split(_PIECE, 1), positions.split(_PIECE, 1), strict=True):
                seen = torch.cat([seen, places], 1)
                step = self.stack.step(places, seen, frequencies, memory)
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
