"""The spellings of tables that were written for 0.1.0, in today's terms."""

from typing import Any

_RENAMED = {"global_every": "window_period", "local_rope_base": "windowed_rope_base"}
_RENAMED |= {f"${old}": f"${new}" for old, new in _RENAMED.items()}


def migrate(entry: Any) -> Any:
    """A copy of the entry. Anything malformed is left for the schema to refuse."""
    entry = _renamed(entry)
    match entry:
        case {"hf": {"pytorch_backend": _} as hf}:  # the class's name tells that now
            del hf["pytorch_backend"]
    match entry:
        case {"trtllm": {"config": {"runtime_defaults": windows} as config}}:  # on which trtllm-build fails
            del config["runtime_defaults"]
            config |= windows if isinstance(windows, dict) else {"max_attention_window": windows}
    return entry


def _renamed(node: Any) -> Any:
    if isinstance(node, dict):
        return {_renamed(key): _renamed(value) for key, value in node.items()}
    return _RENAMED.get(node, node) if isinstance(node, str) else node
