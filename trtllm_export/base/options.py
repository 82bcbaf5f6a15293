"""The options that say how to read a source and what to write, each defined once."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import PurePath
from typing import Any, Literal, TypedDict

from trtllm_export.base.arguments import normalised
from trtllm_export.base.errors import ExportError

PathArg = str | PathLike[str]
Format = Literal["trtllm", "hf", "nemo"]
DtypeName = Literal["bfloat16", "float16", "float32"]
QuantizeMode = Literal["fp8", "fp8-block", "nvfp4", "int8", "int4"]
Progress = Callable[[int, int], None]  # bytes done, bytes in all
_FILE_SUFFIXES = {".bin", ".ckpt", ".engine", ".gguf", ".gz", ".onnx", ".plan", ".pt", ".pth", ".qnemo"}
_FILE_SUFFIXES |= {".safetensors", ".tar", ".tgz", ".zip"}


class SourceOptions(TypedDict, total=False):
    """Keyword arguments of every function that opens a source."""

    tokenizer: PathArg | None
    no_tokenizer: bool
    lora: PathArg | None
    overrides: Mapping[str, Any] | None  # --set
    sliding_window: int | None
    context_length: int | None
    model_map: PathArg | None


class TargetOptions(TypedDict, total=False):
    """Keyword arguments that decide the bytes of an export."""

    format: Format
    dtype: DtypeName | None
    tp: int
    pp: int
    ep: int
    parallel_embedding: bool
    quantize: QuantizeMode | None
    method: Literal["round", "gptq"] | None
    keep: Sequence[str] | None
    kv_cache: Literal["fp8"] | None
    calibration: PathArg | None


class ConvertOptions(SourceOptions, TargetOptions, total=False):
    device: str  # for calibration
    ranks: Sequence[int] | None
    ray: str | None


def check_options(options: Any, kind: Any) -> None:
    """Check a function's `**options` against the TypedDict `kind`, and give each value its one spelling, in place."""
    for name, value in options.items():
        if name not in kind.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        options[name] = normalised(name, value)
    if options.get("tokenizer") and options.get("no_tokenizer"):
        raise ExportError("--tokenizer and --no-tokenizer contradict each other", "Pass one of them.")


def format_of(out: PathArg) -> Format:
    """What to write when no format is given."""
    suffix = PurePath(out).suffix.lower()
    if suffix in _FILE_SUFFIXES:
        raise ExportError(
            f"{out} is named like a {suffix} file, and an export is a folder or a .nemo file",
            "Choose another -o, or pass --format for a folder of that name.",
        )
    return "nemo" if suffix == ".nemo" else "trtllm"


def select(options: Mapping[str, Any], kind: Any) -> Any:
    """The options that belong to the TypedDict `kind`."""
    return {name: value for name, value in options.items() if name in kind.__annotations__}


def method_of(options: Mapping[str, Any]) -> str:
    """Of quantising."""
    return str(options.get("method") or ("gptq" if options.get("quantize") in ("nvfp4", "int4") else "round"))
