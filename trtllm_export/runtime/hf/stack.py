"""A transformers model, run a layer at a time.

Only its own `forward` knows what each layer is passed, and what happens before and after them. So every step runs that
`forward` again, with all but one piece of the model replaced by stubs, and leaves it once that piece has run.
"""

import re
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from trtllm_export.runtime.deferred import Deferred
from trtllm_export.runtime.hf.config import context_length
from trtllm_export.runtime.hf.kernels import SiteWatcher, round_cache
from trtllm_export.runtime.hf.model import HfModel, explained
from trtllm_export.runtime.interface import Probe, RunnableLayer, Sizes
from trtllm_export.runtime.weights import WeightKey, WeightsByKey, whole_weight


@dataclass
class HfStep:
    """One pass of some tokens through the model."""

    ids: Tensor
    looked_up: dict[nn.Module, Any] = field(default_factory=dict)  # what each embedding gave
    shared: dict[str, Any] = field(default_factory=dict)  # dictionaries in which layers leave things for later ones
    extras: dict[int, list[Any]] = field(default_factory=dict)  # what the latest layers gave besides hidden states


class _LeaveForward(BaseException):
    """Leaves a forward pass."""


@contextmanager
def _stubbed(stubs: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as restore:
        for module, stub in stubs.items():
            module.forward = stub
            restore.callback(delattr, module, "forward")
        yield


class HfStack:
    def __init__(self, model: HfModel) -> None:
        self.model, self.quantization, self.layers = model, model.quantization, model.layers
        self.head = model.module.get_output_embeddings()
        vocab, hidden = self.head.weight.shape
        self.sizes = Sizes(len(self.layers), hidden, vocab, context_length(model.module.config))
        self._extra_counts: dict[int, int] = {}  # of the layers that return tuples
        self._names_by_layer: dict[int | None, list[str]] = {}
        for name in model.parameters:
            self._names_by_layer.setdefault(model.layer_of(name), []).append(name)

    def _run_until(self, module: nn.Module, action: Callable[..., Any], step: HfStep, hidden: Tensor | None) -> Any:
        """What `action` makes of the arguments that `module` gets, if the layers before it give `hidden`."""
        results = []

        def act(*args: Any, **kwargs: Any) -> None:
            results.append(action(*args, **kwargs))
            raise _LeaveForward

        with suppress(_LeaveForward):
            self._forward(step, hidden, {module: act})
        return results[0]

    def _forward(self, step: HfStep, hidden: Tensor | None, stubs: dict[nn.Module, Callable[..., Any]]) -> Any:
        def skip(index: int, *args: Any, **kwargs: Any) -> Any:
            output = (args[0] if args else kwargs["hidden_states"]) if hidden is None else hidden
            if index not in self._extra_counts:
                return output
            return (output, *step.extras.get(index, [None] * self._extra_counts[index]))

        def look_up(embedding: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if embedding not in step.looked_up:
                step.looked_up[embedding] = type(embedding).forward(embedding, *args, **kwargs)
            return step.looked_up[embedding].clone()

        tokens = self.model.module.get_input_embeddings()
        skips = {layer: partial(skip, index) for index, layer in enumerate(self.layers)}
        with explained(self.model.label), _stubbed({**skips, tokens: partial(look_up, tokens), **stubs}):
            return self.model.module(input_ids=step.ids, use_cache=bool(self.quantization.kv_cache_quant_algo))

    def begin(self, ids: Tensor, memory: Tensor | None = None) -> tuple[Tensor, HfStep]:
        step = HfStep(ids.to(self.model.device))
        return self._run_until(self.layers[0], lambda hidden_states, *_, **__: hidden_states, step, None), step

    def layer(self, index: int) -> RunnableLayer:
        def run(hidden: Tensor, step: HfStep, probe: Probe) -> Tensor:
            hidden = hidden.clone()  # some classes add to it in place
            action = partial(self._run_layer, index, step, probe, None if index else hidden)
            output: Tensor = self._run_until(self.layers[index], action, step, hidden)
            return output

        return run

    def _run_layer(
        self,
        index: int,
        step: HfStep,
        probe: Probe,
        embedded: Tensor | None,
        /,
        hidden_states: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        layer = self.layers[index]
        for name, value in kwargs.items():
            if isinstance(value, MutableMapping):
                kwargs[name] = step.shared.setdefault(name, value)
        with self._probed(index, probe):
            output = type(layer).forward(layer, hidden_states if embedded is None else embedded, *args, **kwargs)
        if isinstance(output, tuple | list):
            output, *step.extras[index] = output
            self._extra_counts[index] = len(step.extras[index])
        step.extras.pop(index - 2, None)
        return output

    @contextmanager
    def _probed(self, index: int, probe: Probe) -> Iterator[None]:
        def tap(part: str, module: nn.Module, args: Any, output: Any) -> Any:
            first, *rest = output if isinstance(output, tuple) else (output,)
            if not isinstance(first, Tensor) or not first.is_floating_point():
                return output
            calls.append(part)
            first = probe.part(part if calls.count(part) == 1 else f"{part}, call {calls.count(part)}", first)
            return (first, *rest) if isinstance(output, tuple) else first

        calls: list[str] = []
        model, watcher = self.model, SiteWatcher(probe)
        for name in self._names_by_layer.get(index, ()):
            site = model.scales.sites.get(name) or self._within_layer(name).removesuffix(".weight")
            expert = re.search(r"\.experts\.(\d+)\.", name)  # transformers 4 has a module for each
            watcher.watch(model.parameters[name], site, model.scales.of_input(name), int(expert[1]) if expert else None)
        with ExitStack() as hooks:
            for path, part in self._blocks(index).items():
                block = model.module.get_submodule(path)
                hooks.enter_context(block.register_forward_hook(partial(tap, part)))
                if self.quantization.kv_cache_quant_algo:
                    hooks.enter_context(round_cache(block, probe, model.scales.of_cache(path), keep=False))
            with watcher:
                yield

    def _within_layer(self, name: str) -> str:
        return name.removeprefix(f"{self.model.names[self.layers]}.").partition(".")[2]

    def _blocks(self, index: int) -> dict[str, str]:
        """The layer's children that have weights, each with what reports call it."""
        children: dict[str, str] = {}
        for name in self._names_by_layer.get(index, ()):
            child, _, inside = self._within_layer(name).partition(".")
            if inside:
                children.setdefault(f"{self.model.names[self.layers[index]]}.{child}", self._part_of(name))
        return children

    def _part_of(self, name: str) -> str:
        if self.model.table and name in self.model.table.parts:
            return self.model.table.parts[name]
        if self.model.layer_of(name) is None:
            return name.rpartition(".")[0].rpartition(".")[2] or name
        return self._within_layer(name).partition(".")[0]

    def final_norm(self, hidden: Tensor) -> Tensor:
        """What the head is given."""
        step = HfStep(torch.zeros(hidden.shape[-3:-1], dtype=torch.long, device=hidden.device))
        normed: Tensor = self._run_until(self.head, lambda normed: normed, step, hidden)
        return normed

    @cached_property
    def _one_token(self) -> HfStep:
        return HfStep(torch.zeros(1, 1, dtype=torch.long, device=self.model.device))

    def logits(self, normed: Tensor, tokens: range) -> Tensor:
        """The model is handed them in place of its head's output, since it may go on to scale or cap them."""
        weight, bias = self.head.weight, self.head.bias
        assert isinstance(weight, Deferred)
        with explained(self.model.label):
            raw = weight.take_rows(tokens).linear(normed, None if bias is None else bias.take_rows(tokens))
        logits: Tensor = self._forward(self._one_token, None, {self.head: lambda _: raw[None]}).logits[0]
        return logits

    def weights(self) -> WeightsByKey:
        """By transformers' names for its parameters, which serve between two models of one class."""
        weights: WeightsByKey = {}
        tables = {name for module, name in self.model.names.items() if isinstance(module, nn.Embedding)}
        head = self.model.names[self.head]
        for name, parameter in self.model.parameters.items():
            (module, _, leaf), layer = name.rpartition("."), self.model.layer_of(name)
            stacked = parameter.ndim == 3 and ".experts" in module
            for expert in range(len(parameter)) if stacked else [None]:
                weight = whole_weight(parameter if expert is None else parameter.expert(expert), self._part_of(name))
                weight.site, weight.before_layers = self.model.scales.sites.get(name), module in tables
                weight.is_table = module in tables or module == head
                if self.model.table and name in self.model.table.norms:
                    weight.is_norm, weight.offset = True, self.model.table.norms[name]
                weights[WeightKey(module, leaf, layer, expert if stacked else _expert_in(module))] = weight
        return weights


def _expert_in(module: str) -> int | None:
    """transformers 4 has a module for each expert."""
    number = module.partition(".experts.")[2].partition(".")[0]
    return int(number) if number.isdigit() else None
