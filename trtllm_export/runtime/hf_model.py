"""Models in Hugging Face form, run by transformers' own classes: a layer at a time, or whole."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trtllm_export.runtime.hf_config import read_spec, read_windows
from trtllm_export.runtime.hf_weights import HfWeights, SiteWatcher, WatchedCache, site_of
from trtllm_export.runtime.interface import Advance, Probe, lay_out_for_decoding, padded_left, soft_cap
from trtllm_export.runtime.layers import energy
from trtllm_export.runtime.stored import Stored, look_up
from trtllm_export.spec import ModelSpec

_PARTS = {
    **dict.fromkeys(["input_layernorm", "ln_1"], "attention input norm"),
    **dict.fromkeys(["self_attn", "attn"], "attention"),
    **dict.fromkeys(["post_attention_layernorm", "ln_2", "pre_feedforward_layernorm"], "MLP input norm"),
    **dict.fromkeys(["mlp", "block_sparse_moe"], "MLP"),
    "post_feedforward_layernorm": "MLP output norm",
}
Calls = list[tuple[tuple[Any, ...], dict[str, Any]]]  # what the model passes to each layer besides the hidden states


def _child(module: Any, *names: str) -> Any:
    return next(getattr(module, name) for name in names if hasattr(module, name))


def _weightless(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


class _Skeleton:
    """A transformers model whose buffers are real, and whose parameters are loaded on demand."""

    def __init__(
        self, config: Any, weights: HfWeights, device: torch.device, dtype: torch.dtype, **options: Any
    ) -> None:
        self.config, self.weights, self.device, self.dtype = config, weights, device, dtype
        with register_module_parameter_registration_hook(_weightless):  # type: ignore[arg-type]
            self.model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options).eval()
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.body = _child(self.model, "model", "transformer")
        self.layers = _child(self.body, "layers", "h")
        self.embedding = self.model.get_input_embeddings()
        self.names = {module: name for name, module in self.model.named_modules()}

    def load(self, root: nn.Module) -> None:
        for module in root.modules():
            for name, old in list(module.named_parameters(recurse=False)):
                values = self.weights.parameter(f"{self.names[module]}.{name}", old.shape, self.device, self.dtype)
                setattr(module, name, nn.Parameter(values, requires_grad=False))

    def watch(self, index: int, watcher: SiteWatcher) -> None:
        for name, parameter in self.layers[index].named_parameters():
            if site := site_of(f".{name}"):
                watcher.watch(parameter, site, self.weights.scale(index, site))

    def round_cache(self, index: int, probe: Probe, keep: bool) -> Any:
        scale = self.weights.scale(index, "kv")

        def swap(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            name, cache = next(item for item in kwargs.items() if isinstance(item[1], transformers.Cache))
            return args, kwargs | {name: WatchedCache(cache if keep else None, partial(probe.site, "kv", scale=scale))}

        return _child(self.layers[index], "self_attn", "attn").register_forward_pre_hook(swap, with_kwargs=True)


def _eager_experts(config: Any) -> dict[str, Any]:
    """transformers 5 has fused ways to run experts, which no probe can see into."""
    return {"experts_implementation": "eager"} if hasattr(config, "_experts_implementation") else {}


class _Captured(Exception):
    """Ends a forward pass once every layer's arguments are known."""


class HfStack(_Skeleton):
    def __init__(self, config: Any, weights: HfWeights, device: torch.device) -> None:
        self.spec: ModelSpec = read_spec(config, weights.tensors.label)
        super().__init__(config, weights, device, torch.float32, attn_implementation="eager", **_eager_experts(config))
        self.windows, self.quantization, self.files = read_windows(config), weights.quantization, [weights.tensors]

    def token_table(self) -> Stored:
        return self.weights.stored(f"{self.names[self.embedding]}.weight", self.spec.vocab, self.spec.hidden)

    def begin(self, ids: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Calls]:
        """The model embeds the tokens and prepares masks and rotations as ever, but its layers only take notes."""
        rows = look_up(self.token_table(), ids).flatten(0, 1).to(self.device, self.dtype)
        self.embedding.weight, self.embedding.padding_idx = nn.Parameter(rows, requires_grad=False), None
        if hasattr(self.body, "wpe"):
            self.load(self.body.wpe)
        embedded: list[Tensor] = []
        calls: Calls = []

        def take_note(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            embedded.append(hidden)
            calls.append((args, kwargs))
            if len(calls) == len(self.layers):
                raise _Captured
            return embedded[0]

        with ExitStack() as restore, suppress(_Captured):
            for layer in self.layers:
                layer.forward = take_note
                restore.callback(delattr, layer, "forward")
            places = torch.arange(ids.numel(), device=self.device).view(ids.shape)
            self.body(places, use_cache=bool(self.quantization.kv_cache_quant_algo))
        return embedded[0], calls

    def layer(self, index: int, rounded: bool = True) -> "_HfLayer":
        return _HfLayer(self, index)

    @cached_property
    def _final_norm(self) -> Any:
        norm = _child(self.body, "norm", "ln_f")
        self.load(norm)
        return norm

    def final_norm(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self._final_norm(hidden)
        return normed

    def logits(self, normed: Tensor, tokens: slice) -> Tensor:
        head = self.token_table()
        if not self.config.tie_word_embeddings:
            head = self.weights.stored("lm_head.weight", *head.shape)
        return soft_cap(nn.functional.linear(normed, head.read(tokens).to(normed)), self.spec.logit_cap)


class _HfLayer:
    """Owns the layer's weights, and lends them to transformers' module for each call."""

    def __init__(self, stack: HfStack, index: int) -> None:
        self.stack, self.index, self.module = stack, index, stack.layers[index]
        self.weights = {
            name: stack.weights.parameter(f"{stack.names[self.module]}.{name}", old.shape, stack.device, stack.dtype)
            for name, old in self.module.named_parameters()
        }
        self.router = next((weight for name, weight in self.weights.items() if name.endswith(".gate.weight")), None)
        self.sites = [(site, weight) for name, weight in self.weights.items() if (site := site_of(f".{name}"))]

    def __call__(self, hidden: Tensor, step: Calls, probe: Probe) -> Tensor:
        watcher = SiteWatcher(probe)
        for site, weight in self.sites:
            watcher.watch(weight, site, self.stack.weights.scale(self.index, site))
        args, kwargs = step[self.index]
        with self._probed(probe), watcher:
            output = torch.func.functional_call(self.module, self.weights, (hidden, *args), kwargs)
        result: Tensor = output[0] if isinstance(output, tuple) else output
        return result

    @contextmanager
    def _probed(self, probe: Probe) -> Iterator[None]:
        def tap(part: str, module: nn.Module, args: Any, output: Any) -> Any:
            return (probe.part(part, output[0]), *output[1:]) if isinstance(output, tuple) else probe.part(part, output)

        parts = _PARTS | ({"post_attention_layernorm": "attention output norm"} if self.stack.spec.post_norms else {})
        with ExitStack() as hooks:
            for name, module in self.module.named_children():
                if name in parts:
                    hooks.enter_context(module.register_forward_hook(partial(tap, parts[name])))
            if self.stack.quantization.kv_cache_quant_algo:
                hooks.enter_context(self.stack.round_cache(self.index, probe, keep=False))
            yield

    def tensors(self) -> list[Tensor]:
        norms = ("norm", "ln_")
        return [w for name, w in self.weights.items() if w is not self.router and not any(n in name for n in norms)]

    def weight_energy(self) -> dict[str, float]:
        groups: dict[str, list[Tensor]] = defaultdict(list)
        for name, weight in self.weights.items():
            if not (site := site_of(f".{name}")):
                continue
            if weight.ndim == 3:  # transformers 5 stacks the experts
                for expert, matrix in enumerate(weight):
                    groups[f"expert {expert} {site}"].append(matrix)
            else:
                numbered = re.search(r"experts\.(\d+)\.", name)
                groups[f"expert {numbered[1]} {site}" if numbered else site].append(weight)
        return {group: energy(weights) for group, weights in groups.items()}


class HfRunner(_Skeleton):
    def __init__(self, config: Any, weights: HfWeights, device: torch.device, dtype: torch.dtype) -> None:
        quantization = weights.quantization
        options = _eager_experts(config) if quantization.quant_algo else {}
        if getattr(config, "attn_logit_softcapping", None):  # the faster kinds of attention leave the cap out
            options["attn_implementation"] = "eager"
        super().__init__(config, weights, device, dtype, **options)
        self.load(self.body)
        for kind, transposed in ((nn.Linear, False), (transformers.Conv1D, True)):
            lay_out_for_decoding((it.weight for it in self.layers.modules() if isinstance(it, kind)), transposed)
        if config.tie_word_embeddings:
            self.model.lm_head.weight = self.embedding.weight
        else:
            self.load(self.model.lm_head)
        self.watcher = SiteWatcher(Probe()) if quantization.quant_algo else None
        for index in range(len(self.layers)):
            if self.watcher:
                self.watch(index, self.watcher)
            if quantization.kv_cache_quant_algo:
                self.round_cache(index, Probe(), keep=True)
        self.cache_name = "cache" if "cache" in inspect.signature(self.body.forward).parameters else "past_key_values"

    def start(self, prompts: list[list[int]]) -> tuple[Tensor, Advance]:
        ids, seen = padded_left(prompts, self.device)
        padded = len(set(map(len, prompts))) > 1
        cache = {self.cache_name: transformers.DynamicCache(config=self.config)}

        def run(ids: Tensor) -> Tensor:
            # Padding, and sequences of a batch that have already ended, lie outside a table of positions.
            positions = seen[:, -ids.shape[1] :].clamp(0, self.config.max_position_embeddings - 1)
            with self.watcher or nullcontext():
                mask = (seen >= 0).long() if padded else None
                hidden = self.body(ids, attention_mask=mask, position_ids=positions, use_cache=True, **cache)[0]
            logits = self.model.lm_head(hidden[:, -1]).float()
            return soft_cap(logits, getattr(self.config, "final_logit_softcapping", None))

        def advance(tokens: Tensor) -> Tensor:
            nonlocal seen
            seen = torch.cat([seen, seen[:, -1:] + 1], 1)
            return run(tokens[:, None])

        return run(ids), advance
