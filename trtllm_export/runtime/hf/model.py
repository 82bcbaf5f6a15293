"""Any causal model that transformers has a class for, built without memory for its weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trtllm_export.base.errors import ExportError
from trtllm_export.model.tables.schema import Architecture
from trtllm_export.quant.declared import Quantization
from trtllm_export.runtime.deferred import Deferred
from trtllm_export.runtime.errors import Unloadable
from trtllm_export.runtime.hf.config import build_model
from trtllm_export.runtime.hf.kernels import KernelScales
from trtllm_export.runtime.hf.keys import LoadingRule, find_rules
from trtllm_export.runtime.hf.tables import HfTable, find_table
from trtllm_export.runtime.tensors import LazyTensor, Tensors, as_matrix, as_slice


@contextmanager
def explained(label: object) -> Iterator[None]:
    """transformers' classes meet a config that does not add up with any kind of error."""
    try:
        yield
    except (ExportError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ExportError(
            f"transformers {transformers.__version__} cannot run {label}",
            cause,
            "Check its config.json, or try another release of transformers.",
        ) from error


def _weightless(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


class HfModel:
    """transformers' own modules, whose parameters are deferred to the tensors that transformers would load."""

    def __init__(
        self,
        config: Any,
        tensors: Tensors,
        quantization: Quantization,
        tables: Sequence[Architecture],
        device: torch.device,
        dtype: torch.dtype,
        **options: Any,
    ) -> None:
        self.label, self.tensors, self.quantization, self.device = tensors.label, tensors, quantization, device
        with explained(self.label), register_module_parameter_registration_hook(_weightless):  # type: ignore[arg-type]
            self.module: Any = build_model(config, dtype=dtype, **options).eval()
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.names: dict[nn.Module, str] = {module: name for name, module in self.module.named_modules()}
        lists = [module for module in self.names if isinstance(module, nn.ModuleList)]
        self.layers = max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))
        self.table_or_refusal = find_table(self.module, tables, self.label)
        self.table = self.table_or_refusal if isinstance(self.table_or_refusal, HfTable) else None

        rules = find_rules(self.module, tensors.by_name)
        self.scales = KernelScales(tensors, quantization, rules, self.table.sites if self.table else {})
        used = {key for rule in rules for key in rule.keys} | self.scales.names
        self.unloaded = {name: tensor for name, tensor in tensors.by_name.items() if name not in used}
        # Patterns of keys that published checkpoints have, and that the class has no use for.
        self.passed_over: list[str] = list(self.module._keys_to_ignore_on_load_unexpected or ())
        self._last_converted: tuple[LoadingRule | None, dict[str, Tensor]] = None, {}
        self.parameters = self._parameters(rules)
        for name, parameter in self.parameters.items():
            self.install(name, parameter)

    def install(self, name: str, values: Tensor) -> None:
        """Around torch's checks, which would make a deferred parameter read itself."""
        path, _, leaf = name.rpartition(".")
        module = self.module.get_submodule(path)
        (module._parameters if leaf in module._parameters else module._buffers)[leaf] = values

    def layer_of(self, name: str) -> int | None:
        inside = name.removeprefix(f"{self.names[self.layers]}.")
        return None if inside == name else int(inside.partition(".")[0])

    @cached_property
    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.module.state_dict(keep_vars=True)
        return state

    def _parameters(self, rules: list[LoadingRule]) -> dict[str, Deferred]:
        """Stored buffers count as parameters. Those that the class ties are filled by whichever of them is stored."""
        stored: dict[str, list[LazyTensor]] = {}
        for rule in rules:
            pieces = [self.scales.as_loaded(rule.target, self.tensors.require(key)) for key in rule.keys]
            stored |= {rule.target: pieces} if rule.only_stacks else self._converted(rule, pieces)
        tied: dict[int, list[str]] = defaultdict(list)
        for name, empty in self._state.items():
            if name in stored:
                tied[id(empty)].append(name)
        parameters = {}
        for name, empty in self._state.items():
            if not (sharing := tied[id(empty)]):
                if isinstance(empty, nn.Parameter):
                    self.tensors.require(name)
                continue  # a buffer keeps the value that its class gave it
            pieces = stored.get(name) or stored[sharing[0]]
            self._check_shape(name, pieces, tuple(empty.shape))
            dtype = torch.float32 if self._stays_float32(name) else empty.dtype
            parameters[name] = Deferred.of(pieces, empty.shape, self.device, dtype)
            if name in stored and name != sharing[0]:  # a loader may use either
                parameters[name].copies = stored[sharing[0]]
        return parameters

    def _stays_float32(self, name: str) -> bool:
        return any(part in name for part in getattr(self.module, "_keep_in_fp32_modules_strict", None) or ())

    def _check_shape(self, name: str, pieces: list[LazyTensor], shape: tuple[int, ...]) -> None:
        if len(pieces) == 1 and len(pieces[0].shape) == len(shape):
            fits, found = pieces[0].shape == shape, f"{pieces[0].name} has the shape {list(pieces[0].shape)}"
        else:
            heights, widths = zip(*(as_matrix(piece.shape) for piece in pieces), strict=True)
            fits = (sum(heights), *set(widths)) == as_matrix(shape)
            found = f"{name} cannot be made of {len(pieces)} tensors such as {pieces[0].name}, {list(pieces[0].shape)}"
        if not fits:
            raise Unloadable(f"{self.label}: {found}", f"Its config calls for {list(shape)}. Convert the model again.")

    def _converted(self, rule: LoadingRule, pieces: list[LazyTensor]) -> dict[str, list[LazyTensor]]:
        """Parameters that transformers rearranges as it loads them. It does so again whenever one is read."""

        def read(name: str, shape: tuple[int, ...], rows: range) -> Tensor:
            last, made = self._last_converted
            if last is not rule:
                made = rule.convert(self.module, {it.name: it.own_values(it.rows).view(it.shape) for it in pieces})
                self._last_converted = rule, made
            return made[name].reshape(as_matrix(shape))[as_slice(rows)]

        with explained(self.label):
            made = rule.convert(self.module, {it.name: torch.empty(it.shape, device="meta") for it in pieces})
        like = replace(pieces[0], scale=None, decode=None)
        shapes = {name: tuple(empty.shape) for name, empty in made.items()}
        return {name: [replace(like, shape=shape, read=partial(read, name, shape))] for name, shape in shapes.items()}
