"""A transformers model whole in memory, for generating."""

import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from trtllm_export.runtime.hf.config import context_length
from trtllm_export.runtime.hf.kernels import SiteWatcher, round_cache
from trtllm_export.runtime.hf.model import HfModel, explained
from trtllm_export.runtime.interface import Advance, Probe, lay_out_for_decoding, padded_left

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class HfRunner:
    def __init__(self, model: HfModel) -> None:
        self.model, self.context = model, context_length(model.module.config)
        self.arguments = inspect.signature(model.module.forward).parameters
        self.watcher = SiteWatcher(Probe()) if model.quantization.quant_algo else None
        for name, values in self._loaded():
            model.install(name, nn.Parameter(values, requires_grad=False))
            if self.watcher and (rounding := model.scales.of_input(name)):
                self.watcher.watch(values, name, rounding)
        if model.quantization.kv_cache_quant_algo:
            for block in (block for layer in model.layers for block in layer.children()):
                round_cache(block, Probe(), model.scales.of_cache(model.names[block]), keep=True)

    def _loaded(self) -> Iterator[tuple[str, Tensor]]:
        by_source: dict[object, Tensor] = {}  # tied parameters are loaded once
        for name, parameter in self.model.parameters.items():
            if (source := tuple(parameter.spans)) not in by_source:
                by_source[source] = parameter.load()
                module = self.model.module.get_submodule(name.rpartition(".")[0])
                if self.model.layer_of(name) is not None and isinstance(module, nn.Linear | transformers.Conv1D):
                    lay_out_for_decoding([by_source[source]], transposed=not isinstance(module, nn.Linear))
            yield name, by_source[source]

    def start(self, prompts: list[list[int]]) -> tuple[Tensor, Advance]:
        # Elsewhere padding may run through a recurrent state, or shift the positions.
        spec = self.model.table and self.model.table.spec
        ignores_padding = spec and spec.mixer in ("attention", "latent_attention") and not spec.temperature
        if ignores_padding or len(set(map(len, prompts))) == 1:
            return self._start_batch(prompts)
        firsts, advances = zip(*(self._start_batch([prompt]) for prompt in prompts), strict=True)
        return torch.cat(firsts), lambda tokens: torch.cat(
            [advance(token[None]) for advance, token in zip(advances, tokens, strict=True)]
        )

    def _start_batch(self, prompts: list[list[int]]) -> tuple[Tensor, Advance]:
        ids, positions = padded_left(prompts, self.model.device)
        padded = len(set(map(len, prompts))) > 1
        cache: dict[str, Any] = {}

        def run() -> Tensor:
            first = ids.shape[1] - 1 if cache else 0  # a class that returns no cache is given the whole text again
            optional = {
                # Padding, and sequences of a batch that have already ended, lie outside a table of positions.
                "position_ids": positions[:, first:].clamp(0, self.context - 1),
                "cache_position": torch.arange(first, ids.shape[1], device=ids.device),
                "attention_mask": (positions >= 0).long() if padded else None,
                "logits_to_keep": 1,
            }
            given = {name: value for name, value in optional.items() if name in self.arguments}
            with explained(self.model.label), self.watcher or nullcontext():
                output = self.model.module(input_ids=ids[:, first:], use_cache=True, **given, **cache)
            if name := next((name for name in _CACHE_NAMES if name in output), None):  # the others are older names
                cache[name] = output[name]
            logits: Tensor = output.logits[:, -1].float()
            return logits

        def advance(tokens: Tensor) -> Tensor:
            nonlocal ids, positions
            ids, positions = torch.cat([ids, tokens[:, None]], 1), torch.cat([positions, positions[:, -1:] + 1], 1)
            return run()

        return run(), advance
