"""Convert NVIDIA NeMo checkpoints to TensorRT-LLM checkpoints, engines and Hugging Face folders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtllm_export.base.errors import ExportError as ExportError
from trtllm_export.base.version import __version__ as __version__

if TYPE_CHECKING:
    from trtllm_export.commands.bench import bench as bench
    from trtllm_export.commands.build import build as build
    from trtllm_export.commands.convert import convert as convert
    from trtllm_export.commands.export import export as export
    from trtllm_export.commands.generate import generate as generate
    from trtllm_export.commands.inspect import inspect as inspect
    from trtllm_export.commands.nemo_exporter import TensorRTLLM as TensorRTLLM
    from trtllm_export.commands.serve import serve as serve
    from trtllm_export.commands.triton import triton as triton
    from trtllm_export.commands.verify import verify as verify
    from trtllm_export.sources.checkpoint import open_checkpoint as open_checkpoint

# Each name is imported on first use, so that `convert` never pays for torch.
_HOMES = {
    "TensorRTLLM": "commands.nemo_exporter",
    "bench": "commands.bench",
    "build": "commands.build",
    "convert": "commands.convert",
    "export": "commands.export",
    "generate": "commands.generate",
    "inspect": "commands.inspect",
    "open_checkpoint": "sources.checkpoint",
    "serve": "commands.serve",
    "triton": "commands.triton",
    "verify": "commands.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return ["ExportError", *_HOMES]
