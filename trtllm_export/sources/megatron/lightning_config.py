"""The config inside a Lightning training checkpoint: a pickled OmegaConf tree."""

from typing import Any

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.sources.megatron.interpolation import resolve
from trtllm_export.storage.files import File
from trtllm_export.storage.pickles import Inert, parsing
from trtllm_export.storage.torch_zip import TorchFile


def read_lightning_config(file: File) -> dict[str, Any]:
    saved = TorchFile(file).value
    if not isinstance(saved, dict) or not saved.get("hyper_parameters"):
        raise ExportError(f"{file} holds no config", "Pass the whole .nemo file or folder that it came from.")
    with parsing(file, "a Lightning checkpoint of a NeMo model"):
        node = saved["hyper_parameters"]
        node = _content(node).get("cfg", node)
        # References start from the root of the training config, which the parents lead to.
        path: tuple[str, ...] = ()
        while isinstance(node, Inert) and (parent := node.state.get("_parent")) is not None:
            path = (next((key for key, child in _content(parent).items() if child is node), ""), *path)
            limits.check_limit(file, len(path), limits.CONFIG_DEPTH, "levels of nesting")
            if not path[0]:  # a copy, which its parent does not hold
                parent.state["_content"][""] = node
            node = parent
        return dict(resolve(plain_values(node, file), path))


def _content(node: Any) -> Any:
    if not isinstance(node, Inert):
        return node
    state = getattr(node, "state", None)
    return state.get("_content", state.get("_val")) if isinstance(state, dict) else None


def plain_values(root: Any, file: File) -> Any:
    values = 0

    def convert(node: Any, depth: int) -> Any:
        nonlocal values
        limits.check_limit(file, depth, limits.CONFIG_DEPTH, "levels of nesting")
        value = _content(node)
        values += limits.values_in_text(value) if isinstance(value, str) else 1
        limits.check_limit(file, values, limits.CONFIG_VALUES, "values in its config")
        if isinstance(value, dict):
            return {key: convert(child, depth + 1) for key, child in value.items() if isinstance(key, str)}
        if isinstance(value, list | tuple):
            return [convert(child, depth + 1) for child in value]
        return value if isinstance(value, str | int | float) else None

    return convert(root, 0)
