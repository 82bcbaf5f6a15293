"""YAML and JSON as people save and edit them, within the stated limits."""

import json
import re
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
import yaml

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.storage.files import File

T = TypeVar("T")
_RESTORE = "Correct it, or restore the original."
_LONGEST_NUMBER = 100  # characters
_ALL_BUT_JSON_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes


class _Loader(yaml.CSafeLoader):
    """Reads `1e-5` as a number, as OmegaConf does, and a tagged value as plain data."""


def _untagged(loader: Any, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


def _whole_number(loader: Any, node: yaml.Node) -> Any:
    if len(node.value) > _LONGEST_NUMBER:  # 1:2:3 is a number in base 60, and takes quadratic time
        raise ValueError(f"the number at line {node.start_mark.line + 1} is too long")
    return loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _whole_number)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_multi_constructor("", _untagged)
for _tag in ("timestamp", "binary", "set"):  # every value must survive a trip through JSON
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: _untagged(loader, "", node))


class _BlankLoader(_Loader):
    """Tells a value that was left out, which it reads as "", from `null`."""


_BlankLoader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None if node.value else "")


def typed(value: Any, kind: type[T], problem: str, advice: str = _RESTORE, strict: bool = True) -> T:
    """`value` as a `kind`, or a refusal that states `problem` and then says which part is wrong."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise ExportError(problem, f"{error}. {advice}") from error


def parse_yaml(text: bytes | str, what: object, blanks_as_text: bool = False) -> Any:
    """YAML reads a value that was left out as null. With `blanks_as_text` it is "" instead."""
    try:
        if not _count_yaml_values(text, what) and blanks_as_text:
            return ""
        return yaml.load(text, _BlankLoader if blanks_as_text else _Loader)
    except (yaml.YAMLError, ValueError, LookupError, OverflowError) as error:
        cause = re.sub(r'in "<\w+ string>",', "at", " ".join(str(error).split()))
        raise ExportError(f"{what} is not valid YAML", cause + _faulty_line(text, error)) from error


def _faulty_line(text: bytes | str, error: Exception) -> str:
    """With escapes, since the cause is often a tab or a no-break space, which an editor does not show."""
    mark = getattr(error, "problem_mark", None)
    lines = (text.decode(errors="replace") if isinstance(text, bytes) else text).split("\n")
    return f": {lines[mark.line][:80]!r}" if mark and mark.line < len(lines) else ""


def _count_yaml_values(text: bytes | str, what: object) -> int:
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
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = limits.values_in_text(event.value)
        values += 1 if isinstance(event, yaml.CollectionStartEvent) else sizes.get(event.anchor, 1)
        limits.check_limit(what, values, limits.CONFIG_VALUES, "values")
    return values


def check_json_shape(data: bytes, what: object, most_values: int = limits.CONFIG_VALUES) -> None:
    """Measure JSON from its punctuation, before a parser builds it. Each step runs at the speed of C."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_JSON_STRUCTURE)
    marks = marks.replace(b'""', b"")  # most strings hold no punctuation, so this leaves the pattern little to do
    limits.check_limit(what, marks.count(b'"') // 2, most_values, "values")
    marks = re.sub(rb'"[^"]*"?', b"", marks)
    changes = marks.translate(_DEPTH_CHANGES, b",")
    limits.check_limit(what, marks.count(b",") + changes.count(1), most_values, "values")
    depth = max(accumulate(memoryview(changes[: 2 * most_values]).cast("b")), default=0)
    limits.check_limit(what, depth, limits.CONFIG_DEPTH, "levels of nesting")


def parse_json(text: bytes | str, what: object, most_values: int = limits.CONFIG_VALUES) -> Any:
    try:
        check_json_shape(text.encode() if isinstance(text, str) else text, what, most_values)
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ExportError(f"{what} is not valid JSON", f"{error}.") from error


def read_yaml(file: File) -> dict[str, Any]:
    return as_fields(parse_yaml(file.read(limits.CONFIG_BYTES), file), file)


def read_json(file: File, limit: int = limits.CONFIG_BYTES) -> dict[str, Any]:
    """A file that may be larger than a config, such as an index, may also hold more values."""
    most_values = limits.JSON_INDEX_VALUES if limit > limits.CONFIG_BYTES else limits.CONFIG_VALUES
    data = file.read(min(limit, limits.JSON_INDEX_BYTES))
    return as_fields(parse_json(data, file, most_values) if data else None, file)


def as_fields(value: Any, file: object) -> dict[str, Any]:
    if not value or not isinstance(value, dict):
        found = f"a {type(value).__name__}" if value else "empty"
        raise ExportError(f"{file} is {found}", "Expected fields and their values. Restore it from the original.")
    return {str(key): item for key, item in value.items()}


def as_list(value: Any) -> list[Any]:
    """A field that may hold one value, several or none."""
    return value if isinstance(value, list) else [] if value is None else [value]


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
