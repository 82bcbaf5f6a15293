"""Convert NVIDIA NeMo checkpoints to TensorRT-LLM checkpoints, engines and Hugging Face folders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtllm_export.errors import ExportError as ExportError

__version__ = "0.1.0"

if TYPE_CHECKING:
    from trtllm_export.conversion import convert as convert
    from trtllm_export.inspection import inspect as inspect
    from trtllm_export.sources.checkpoint import open_checkpoint as open_checkpoint

# Each name is imported on first use, so that `convert` never pays for torch.
_HOMES = {
    "convert": "conversion",
    "inspect": "inspection",
    "open_checkpoint": "sources.checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return ["ExportError", *_HOMES]
