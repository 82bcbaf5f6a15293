"""What a value of a config is, and the simple kinds of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trtllm_export.model.facts import BLOCKS, SETTINGS, facts_at
from trtllm_export.model.flattening import ByLayer, Facts, fields_of, in_layers
from trtllm_export.model.spec import ModelSpec

ABSENT = object()  # written for a setting of a block that the model lacks; the class's default takes its place
# They are zero only in a model that lacks their block.
_BLOCK_SIZES = {name for kind in BLOCKS.values() for name, field in fields_of(kind).items() if field.required}


class Inexpressible(Exception):
    """The config has no form for the settings in `args`."""


class Value(NamedTuple):
    write: Callable[[ModelSpec], Any]
    # Gets the key's value and the settings so far, and gives more of them. Raises ValueError for a value it lacks.
    read: Callable[[Any, Facts], Facts] = lambda value, settings: {}


def windows_of(spec: ModelSpec) -> tuple[int | None, ...]:
    return in_layers(spec.window, spec.layers)


def first_window(spec: ModelSpec) -> int | None:
    return next(filter(None, windows_of(spec)), None)


def typical(spec: ModelSpec, name: str) -> Any:
    """Where the layers differ, configs state the window of the windowed ones, and anything else of the others."""
    kind, _, name = name.rpartition(".")
    if name == "window":
        return first_window(spec)
    if not isinstance(spec.facts[name], ByLayer):
        return spec.facts[name]
    layers = [facts_at(spec, layer) for layer in range(spec.layers)]
    of_kind = [facts for facts in layers if kind in (facts["mixer"], facts["feed_forward"])]
    of_kind = of_kind or [facts for facts, it in zip(layers, spec.facts[name], strict=True) if it is not None] or layers
    return min(of_kind, key=lambda facts: bool(facts["window"]))[name]


def same(*names: str) -> Value:
    """One key for facts that are equal."""
    settings = [name for name in names if name.rpartition(".")[2] in SETTINGS]
    kind, _, fact = names[0].rpartition(".")

    def write(spec: ModelSpec) -> Any:
        lacks_block = spec.dense if kind == "experts" else fact in _BLOCK_SIZES and spec.facts[fact] == 0
        return ABSENT if lacks_block else typical(spec, names[0])

    return Value(write, lambda value, _: dict.fromkeys(settings, value))


def named(words: dict[Any, Any], *names: str, synonyms: dict[str, Any] | None = None) -> Value:
    """A word for each value of a setting, or for each combination of several. `synonyms` are only read."""

    def write(spec: ModelSpec) -> Any:
        values = tuple(typical(spec, name) for name in names)
        if (key := values if len(names) > 1 else values[0]) not in words:
            raise Inexpressible(*names)
        return words[key]

    meanings = {word: key for key, word in words.items()} | (synonyms or {})

    def read(word: Any, _: Facts) -> Facts:
        if not isinstance(word, str | int) or word not in meanings:
            raise ValueError(f"Supported: {', '.join(map(str, meanings))}.")
        return dict(zip(names, meanings[word] if len(names) > 1 else [meanings[word]], strict=True))

    return Value(write, read)
