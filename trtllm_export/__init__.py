"""Convert NVIDIA NeMo checkpoints to TensorRT-LLM checkpoints, engines and Hugging Face folders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtllm_export.errors import ExportError as ExportError

__version__ = "0.1.0"

if TYPE_CHECKING:
    from trtllm_export.conversion import convert as convert
    from trtllm_export.engine.benchmarking import bench as bench
    from trtllm_export.engine.building import build as build
    from trtllm_export.engine.serving import serve as serve
    from trtllm_export.engine.triton_repository import triton as triton
    from trtllm_export.inspection import inspect as inspect
    from trtllm_export.nemo_exporter import TensorRTLLM as TensorRTLLM
    from trtllm_export.pipeline import export as export
    from trtllm_export.runtime.generation import generate as generate
    from trtllm_export.sources.checkpoint import open_checkpoint as open_checkpoint
    from trtllm_export.verification.command import verify as verify

# Each name is imported on first use, so that `convert` never pays for torch.
_HOMES = {
    "TensorRTLLM": "nemo_exporter",
    "bench": "engine.benchmarking",
    "build": "engine.building",
    "convert": "conversion",
    "export": "pipeline",
    "generate": "runtime.generation",
    "inspect": "inspection",
    "open_checkpoint": "sources.checkpoint",
    "serve": "engine.serving",
    "triton": "engine.triton_repository",
    "verify": "verification.command",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return ["ExportError", *_HOMES]
