"""Convert NVIDIA NeMo checkpoints to TensorRT-LLM checkpoints, engines and Hugging Face folders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtllm_export.base.errors import ExportError as ExportError
from trtllm_export.base.version import __version__ as __version__

if TYPE_CHECKING:
    from trtllm_export.commands.bench import bench as bench
    from trtllm_export.commands.build import Build as Build
    from trtllm_export.commands.build import build as build
    from trtllm_export.commands.convert import Conversion as Conversion
    from trtllm_export.commands.convert import convert as convert
    from trtllm_export.commands.doctor import Diagnosis as Diagnosis
    from trtllm_export.commands.doctor import doctor as doctor
    from trtllm_export.commands.export import Export as Export
    from trtllm_export.commands.export import export as export
    from trtllm_export.commands.generate import generate as generate
    from trtllm_export.commands.inspect import Inspection as Inspection
    from trtllm_export.commands.inspect import inspect as inspect
    from trtllm_export.commands.nemo_exporter import TensorRTLLM as TensorRTLLM
    from trtllm_export.commands.serve import serve as serve
    from trtllm_export.commands.triton import Repository as Repository
    from trtllm_export.commands.triton import triton as triton
    from trtllm_export.commands.verify import verify as verify
    from trtllm_export.deploy.bench.results import BenchRun as BenchRun
    from trtllm_export.generation.results import Completion as Completion
    from trtllm_export.generation.results import Generation as Generation
    from trtllm_export.runtime.text.prompts import Prompt as Prompt
    from trtllm_export.sources.checkpoint import Checkpoint as Checkpoint
    from trtllm_export.sources.checkpoint import open_checkpoint as open_checkpoint
    from trtllm_export.sources.tokenizers import Tokenizer as Tokenizer
    from trtllm_export.sources.tokenizers import open_tokenizer as open_tokenizer
    from trtllm_export.verification.results import Verification as Verification

# Each name is imported on first use, so that `convert` never pays for torch.
_HOMES = {
    "BenchRun": "deploy.bench.results",
    "Build": "commands.build",
    "Checkpoint": "sources.checkpoint",
    "Completion": "generation.results",
    "Conversion": "commands.convert",
    "Diagnosis": "commands.doctor",
    "Export": "commands.export",
    "Generation": "generation.results",
    "Inspection": "commands.inspect",
    "Prompt": "runtime.text.prompts",
    "Repository": "commands.triton",
    "TensorRTLLM": "commands.nemo_exporter",
    "Tokenizer": "sources.tokenizers",
    "Verification": "verification.results",
    "bench": "commands.bench",
    "build": "commands.build",
    "convert": "commands.convert",
    "doctor": "commands.doctor",
    "export": "commands.export",
    "generate": "commands.generate",
    "inspect": "commands.inspect",
    "open_checkpoint": "sources.checkpoint",
    "open_tokenizer": "sources.tokenizers",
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
