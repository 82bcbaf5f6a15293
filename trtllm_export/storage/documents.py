"""YAML and JSON as people save and edit them, within the stated limits."""

import json
import re
from typing import Any

import yaml

from trtllm_export import limits
from trtllm_export.errors import ExportError
from trtllm_export.storage.files import File


class _Loader(yaml.CSafeLoader):
    """Reads `1e-5` as a number, as OmegaConf does, and a tagged value as plain data."""


def _untagged(loader: Any, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_multi_constructor("", _untagged)
for _tag in ("timestamp", "binary", "set"):  # every value must survive a trip through JSON
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: _untagged(loader, "", node))


def parse_yaml(text: bytes | str, what: object) -> Any:
    try:
        _check_yaml_shape(text, what)
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, KeyError, IndexError) as error:
        cause = re.sub(r'in "<\w+ string>",', "at", " ".join(str(error).split()))
        raise ExportError(f"{what} is not valid YAML", cause) from error


def _check_yaml_shape(text: bytes | str, what: object) -> None:
    """Measure the document from its events, before a deep or alias-ridden one is built."""
    values = 0
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int, set[str] | None]] = []
    children = [0]
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start, _ = open_nodes.pop()
            children.pop()
            sizes[anchor] = values - start
        if not isinstance(event, yaml.NodeEvent):
            continue
        keys = open_nodes[-1][2] if open_nodes and children[-1] % 2 == 0 else None
        children[-1] += 1
        if keys is not None and isinstance(event, yaml.ScalarEvent) and event.value != "<<":
            if event.value in keys:
                raise ExportError(f"{what} sets {event.value} twice", "Remove the one that is not meant.")
            keys.add(event.value)
        if isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor] = limits.CONFIG_VALUES  # an alias inside its own anchor never ends
            open_nodes.append((event.anchor, values, set() if isinstance(event, yaml.MappingStartEvent) else None))
            children.append(0)
            limits.check_limit(what, len(open_nodes), limits.CONFIG_DEPTH, "levels of nesting")
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        limits.check_limit(what, values, limits.CONFIG_VALUES, "values")


def parse_json(text: bytes | str, what: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ExportError(f"{what} is not valid JSON", f"{error}.") from error


def read_yaml(file: File) -> dict[str, Any]:
    return _mapping(parse_yaml(file.read(limits.CONFIG_BYTES), file), file)


def read_json(file: File, limit: int = limits.CONFIG_BYTES) -> dict[str, Any]:
    return _mapping(parse_json(file.read(limit), file) if file.size else None, file)


def _mapping(value: Any, file: File) -> dict[str, Any]:
    if not value or not isinstance(value, dict):
        found = f"a {type(value).__name__}" if value else "empty"
        raise ExportError(f"{file} is {found}", "Expected fields and their values. Restore it from the original.")
    return {str(key): item for key, item in value.items()}


def as_list(value: Any) -> list[Any]:
    """A field that may hold one value, several or none."""
    return value if isinstance(value, list) else [] if value is None else [value]


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
