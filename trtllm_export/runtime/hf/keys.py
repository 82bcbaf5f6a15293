"""Which keys of a checkpoint fill which of a model's parameters, by transformers' own rules for loading."""

import re
from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import transformers
from torch import Tensor

_HAS_CONVERTERS = int(transformers.__version__.partition(".")[0]) >= 5


@dataclass
class LoadingRule:
    """The keys that make one parameter, or several if a converter splits them."""

    target: str
    converter: Any = None
    keys_by_pattern: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def only_stacks(self) -> bool:
        """Whether the parameter is just the rows of `keys`, as it is with experts."""
        operations = self.converter.operations if self.converter else ()
        steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in operations]
        stack = ("MergeModulelist", 0)
        return steps in ([], [stack], [stack, ("Concatenate", 1)], [("Concatenate", 0)])

    @property
    def keys(self) -> list[str]:
        """Expert by expert, and for each in the order in which its matrices are fused."""
        patterns = self.converter.source_patterns if self.converter else [None]
        groups = [self.keys_by_pattern[pattern] for pattern in patterns if pattern in self.keys_by_pattern]
        return [group[index] for index in range(max(map(len, groups))) for group in groups if index < len(group)]

    def convert(self, model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The parameters by name, as transformers' converter makes them of the keys' tensors."""
        converter = deepcopy(self.converter)
        for pattern, keys in self.keys_by_pattern.items():
            for key in keys:
                converter.add_tensor(self.target, key, pattern, tensors[key])
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def find_rules(model: Any, keys: Iterable[str]) -> list[LoadingRule]:
    """A key that no rule has is one that transformers would not load."""
    state, rules = model.state_dict(), dict[str, LoadingRule]()
    rename = _Converters(model, state).rename if _HAS_CONVERTERS else _Renamings(model, state).rename
    for key in sorted(keys, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(9), key)):
        target, converter, pattern = rename(key)
        if target not in state and key in state:
            target, converter, pattern = key, None, None
        if target in state:
            rules.setdefault(target, LoadingRule(target, converter)).keys_by_pattern[pattern].append(key)
    return list(rules.values())


class _Converters:
    """transformers 5 renames keys, and stacks, fuses or splits their tensors."""

    def __init__(self, model: Any, state: dict[str, Tensor]) -> None:
        from transformers import conversion_mapping, core_model_loading

        self.loading: Any = core_model_loading
        rules = conversion_mapping.get_model_conversion_mapping(model)
        self.renamings = [rule for rule in rules if isinstance(rule, self.loading.WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, self.loading.WeightConverter)]
        self.by_pattern = {pattern: rule for rule in self.converters for pattern in rule.source_patterns}
        self.prefix, self.state = model.base_model_prefix, state

    def rename(self, key: str) -> tuple[str, Any, str | None]:
        target, pattern = self.loading.rename_source_key(key, self.renamings, self.converters, self.prefix, self.state)
        return target, self.by_pattern.get(pattern), pattern


class _Renamings:
    """transformers 4 only renames."""

    def __init__(self, model: Any, state: dict[str, Tensor]) -> None:
        self.model, self.state = model, state

    def rename(self, key: str) -> tuple[str, Any, str | None]:
        for pattern, replacement in self.model._checkpoint_conversion_mapping.items():
            key, count = re.subn(pattern, replacement, key)
            if count:
                break
        wrapped = f"{self.model.base_model_prefix}.{key}"
        return wrapped if wrapped in self.state else key, None, None
