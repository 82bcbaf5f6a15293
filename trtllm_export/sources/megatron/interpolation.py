"""OmegaConf's ${...} references, which survive in Lightning checkpoints and hand-edited configs."""

import math
import re
from typing import Any

_REFERENCE = re.compile(r"\$\{([^${}]*)\}")
_RESOLVERS = {"multiply": math.prod, "sum": sum}
_LONGEST = 4096
Path = tuple[Any, ...]


def resolve(root: dict[str, Any], at: Path = ()) -> Any:
    """The part of `root` at the path `at`. What cannot be resolved stays as text, and is refused if it is needed."""
    resolved: dict[Path, Any] = {}

    def find(path: Path) -> Any:
        node: Any = root
        for key in path:
            node = node[int(key)] if isinstance(node, list) else node[key]
        return node

    def evaluate(expression: str, path: Path) -> Any:
        name, colon, arguments = expression.strip().partition(":")
        if colon:
            result = _RESOLVERS[name](map(float, arguments.split(",")))  # type: ignore[operator]
            return int(result) if result == int(result) else result
        keys = tuple(name.lstrip(".").split("."))
        if dots := len(name) - len(name.lstrip(".")):
            return leaf(path[:-dots] + keys)
        # A saved config is the `model` section of the config that it was trained with.
        return leaf(keys[1:] if keys[0] == "model" and "model" not in root else keys)

    def expand(text: str, path: Path) -> Any:
        for _ in range(32):
            if (match := _REFERENCE.search(text)) is None:
                return text
            value = evaluate(match[1], path)
            if match[0] == text:
                return value
            if isinstance(value, dict | list) or len(text) + len(str(value)) > _LONGEST:
                break
            text = text[: match.start()] + str(value) + text[match.end() :]
        raise ValueError(text)

    def leaf(path: Path) -> Any:
        if path not in resolved:
            value = find(path)
            resolved[path] = None if value == "???" else value  # a cycle ends here
            if isinstance(value, str) and "${" in value:
                try:
                    resolved[path] = expand(value, path)
                except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
                    resolved[path] = value
        return resolved[path]

    def walk(node: Any, path: Path) -> Any:
        if isinstance(node, dict):
            return {key: walk(value, (*path, key)) for key, value in node.items()}
        if isinstance(node, list):
            return [walk(value, (*path, index)) for index, value in enumerate(node)]
        return leaf(path)

    return walk(find(at), at)
