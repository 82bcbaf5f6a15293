"""A format's config, written from a spec and read back into one, as a table describes it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.model.facts import build_spec, check_setting
from trtllm_export.model.flattening import Facts
from trtllm_export.model.spec import ModelSpec, Size
from trtllm_export.model.tables.config_values import DERIVED, is_reference, value_called
from trtllm_export.model.tables.schema import Target
from trtllm_export.model.tables.values.basics import ABSENT, Inexpressible
from trtllm_export.model.tables.values.hybrids import COUNT_LAYERS
from trtllm_export.model.tables.values.windows import spread_over_layers
from trtllm_export.storage.documents import as_list

_REQUIRED = ("layers", "hidden", "heads", "context")


class UnreadableKey(Exception):
    def __init__(self, key: str, cause: str) -> None:
        super().__init__(key, cause)
        self.key, self.cause = key, cause


def write_config(target: Target, spec: ModelSpec) -> dict[str, Any]:
    """Raises Inexpressible."""

    def written(template: Any) -> Any:
        return value_called(template[1:]).write(spec) if is_reference(template) else template

    config = {}
    for key, template in target.harmless.items():
        with suppress(Inexpressible):
            config[key] = written(template)
    config |= target.plain | {key: written(template) for key, template in target.config.items()}
    absent = {key for key, value in config.items() if value is ABSENT}
    defaults = {key: value for key, value in target.defaults.items() if key in absent}
    return {key: value for key, value in config.items() if key not in absent} | defaults


def read_config(target: Target, config: Mapping[str, Any], what: object, preferred: Facts | None = None) -> ModelSpec:
    """Raises UnreadableKey. Where the class allows several values of a fact, the first is taken unless `preferred`."""
    allowed = {name: [None] if fact is None else as_list(fact) for name, fact in target.allows.items()}
    assumed = {name: values[0] for name, values in allowed.items()}
    assumed |= {name: value for name, value in (preferred or {}).items() if value in allowed.get(name, ())}
    statements = [(name, name, value) for name, value in assumed.items()]
    stated = _with_defaults(config, target.defaults)
    statements += [(template[1:], key, stated.get(key)) for key, template in target.meanings.items()]

    settings: Facts = {}
    for name, key, value in statements:
        if name not in DERIVED:
            _read(settings, name, key, value)
    order = list(DERIVED)
    derived = sorted((it for it in statements if it[0] in DERIVED), key=lambda it: order.index(it[0]))
    for name, key, value in derived:
        if name in COUNT_LAYERS:
            _read(settings, name, key, value)
    for name in _REQUIRED:
        key = next((key for other, key, _ in statements if other == name), name)
        with _blaming(key):
            settings[name] = msgspec.convert(settings.get(name), Size, strict=False)
    limits.check_limit(what, settings["layers"], limits.LAYERS, "layers")
    for name, key, value in derived:
        _read(settings, name, key, value)
    try:
        return build_spec(spread_over_layers(settings), what)
    except ExportError:  # which knows the spec's names, but not the config's
        for key, template in target.meanings.items():
            if stated.get(key) is not None and template[1:] not in DERIVED:
                with _blaming(key):
                    check_setting(template[1:].partition("=")[0].rpartition(".")[2], stated[key])
        raise


def _with_defaults(config: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """transformers takes a null switch for off, and fills in a null list or section."""
    stated = defaults | dict(config)
    for key, default in defaults.items():
        if stated[key] is None and isinstance(default, bool | list | dict):
            stated[key] = False if isinstance(default, bool) else default
    return stated


def _read(settings: Facts, name: str, key: str, value: Any) -> None:
    """A null key says nothing, so its fact keeps the plain value."""
    if value is not None:
        with _blaming(key):
            settings |= value_called(name).read(value, settings)


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError, msgspec.ValidationError) as error:
        raise UnreadableKey(key, f"{str(error).rstrip('.')}.") from error
