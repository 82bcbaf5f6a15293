"""What a person may type for each argument, and the one spelling of it that the rest of the package sees.

An argument is known by its name, which is the same on the command line, in job files and in the Python functions.
"""

import os
import re
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError, listing

STANDARD_INPUT = "-"
HUB_SCHEME = "hf://"
STORE_SCHEMES = ("s3://", "gs://", "az://")

# Each value, with its other spellings. None leaves the option unset.
CHOICES: dict[str, dict[str | None, tuple[str, ...]]] = {
    "format": {
        "trtllm": ("trt-llm", "tensorrt-llm", "tensorrtllm"),
        "hf": ("huggingface", "hugging-face", "transformers"),
        "nemo": (".nemo",),
    },
    "dtype": {
        "bfloat16": ("bf16", "bf16-mixed", "bf16-true"),
        "float16": ("fp16", "f16", "half", "16", "16-mixed", "16-true"),
        "float32": ("fp32", "f32", "float", "32", "32-true"),
        None: ("auto",),
    },
    "quantize": {
        "fp8": ("float8", "e4m3", "fp8-e4m3"),
        "fp8-block": ("fp8-block-scales", "fp8-pb-wo"),
        "nvfp4": ("fp4",),
        "int8": ("int8-wo", "w8a16"),
        "int4": ("int4-wo", "w4a16", "int4-awq", "w4a16-awq"),
        None: ("none",),
    },
    "method": {"round": ("rtn",), "gptq": (), None: ("auto",)},
    "kv_cache": {"fp8": ("float8", "e4m3", "fp8-e4m3"), None: ("auto", "none")},
}
_INT32_MAX = (1 << 31) - 1  # engines hold every size in that type
_LARGEST_COUNTS = dict.fromkeys(("tp", "pp", "ep", "sliding_window", "context_length", "batch_size"), _INT32_MAX)
_LARGEST_COUNTS["requests"] = limits.TEXT_FILE_ENTRIES
_NAMES = {"device", "image", "label", "ray"}

# Arguments that are paths, by what else they may be.
MODEL_PATHS = {"source", "path", "model", "models", "checkpoint", "against", "tokenizer", "lora"}  # or hub names
TEXT_PATHS = {"calibration", "text", "input_file", "prompts", "config"}  # or standard input
OUTPUT_PATHS = {"out", "plot"}
OTHER_PATHS = {"adapters", "model_map", "templates"}
PATHS = MODEL_PATHS | TEXT_PATHS | OUTPUT_PATHS | OTHER_PATHS

_POSITIONAL = {"source", "path", "model", "models", "checkpoint"}
_FLAGS = {"out": "-o", "input_file": "--input", "adapters": "--adapter"}
_DOWNLOAD = "Download or mount it, and pass the local path."
_UNSET_VARIABLE = "If it comes from a variable, that variable is not set."

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def normalises_arguments(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For public functions and commands: each argument is checked, and arrives in its one spelling."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Result:
        names = list(signature(function).parameters)
        positional = [*map(normalised, names, args), *args[len(names) :]]
        return function(*positional, **{name: normalised(name, value) for name, value in kwargs.items()})

    return call


def normalised(name: str, value: Any) -> Any:
    """`value` in its one spelling. Raises ExportError if the argument `name` cannot take it."""
    if value is None:
        return None
    if name in CHOICES:
        return _choice(name, value)
    if name in ("adapters", "models"):
        return [normalised_path(name, item) for item in ([value] if isinstance(value, str | os.PathLike) else value)]
    if name == "keep":
        return [value] if isinstance(value, str) else list(map(str, value))
    if name in PATHS:
        return normalised_path(name, value)
    if name in _LARGEST_COUNTS and (type(value) is not int or not 1 <= value <= _LARGEST_COUNTS[name]):
        raise ExportError(
            f"{name} cannot be {value!r}", f"Use a whole number, 1 or more, up to {_LARGEST_COUNTS[name]:,}."
        )
    if name == "max_kl" and not (isinstance(value, int | float) and value >= 0):
        raise ExportError(f"max_kl cannot be {value!r}", "Use a number, 0 or more.")
    if name in _NAMES:
        _refuse_empty(name, str(value))
    if name == "device":
        return re.sub("^gpu", "cuda", str(value).lower())
    if name == "overrides":
        for field, setting in value.items():
            _check_setting(field, setting)
    return value


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text))


def is_store_url(place: str | os.PathLike[str]) -> bool:
    return os.fspath(place).startswith(STORE_SCHEMES)


def require_local(place: str | os.PathLike[str], reader: str) -> None:
    if is_store_url(place):
        raise ExportError(f"{place} is a URL, and {reader} reads only local files", _DOWNLOAD)


def normalised_path(name: str, value: Any) -> Any:
    """The path with `~` expanded, so that no later `expanduser` changes or fails on it."""
    if not isinstance(value, str | os.PathLike):
        raise ExportError(f"{_flag(name)} cannot be {value!r}", "Expected a path.")
    text = os.fspath(value)
    _refuse_empty(name, text)
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):  # the other surrogates stand for bytes that are not UTF-8
        raise ExportError(f"{_flag(name)} cannot be {text!r}", "No file can have that name.")
    if is_url(text) and re.match(r"[^/]*//([^/]*@|.*\?.*=)", text, re.DOTALL) and not _hub_page(text):
        raise ExportError(  # which does not repeat it
            f"{_flag(name)} is a URL with a user or a query, which may hold a secret",
            "Give only the bucket and the path, as in s3://bucket/path, and put credentials in the environment.",
        )
    is_readable = name in MODEL_PATHS and text.startswith((HUB_SCHEME, *STORE_SCHEMES))
    if is_url(text) and name not in OUTPUT_PATHS and not is_readable:
        raise ExportError(f"{text} is a URL, which {_flag(name)} cannot be", _instead_of_url(name, text))
    if text == STANDARD_INPUT and name == "model_map":
        raise ExportError("--model-map cannot be standard input", "`verify` reads it again later. Pass a file.")
    if (expanded := os.path.expanduser(text)) != text:
        return expanded
    if not str(Path(text)).startswith("~"):
        return value
    if text.startswith("~") and not os.path.lexists(Path(text).parts[0]):
        raise ExportError(
            f"{text} does not exist", f"There is no user {Path(text).parts[0][1:]}. Your own home folder is ~/."
        )
    return os.path.abspath(text)  # a name that merely begins with ~


def _hub_page(url: str) -> re.Match[str] | None:
    return re.match(r"https?://(?:huggingface|hf)\.co/([^/?]+/[^/?]+)(?:/(?:blob|resolve)/main(/[^?]+))?", url)


def _instead_of_url(name: str, url: str) -> str:
    page = _hub_page(url)
    if page and name in MODEL_PATHS:
        return f"Pass {HUB_SCHEME}{page[1]}{page[2] or ''}."
    if url.startswith("file://"):
        return "Pass the path without file://."
    return _DOWNLOAD


def _choice(name: str, value: Any) -> str | None:
    # A torch.dtype prints as torch.float16, and NumPy's types have a __name__.
    spelling = re.sub("[_ ]", "-", str(getattr(value, "__name__", value)).strip().lower().removeprefix("torch."))
    for choice, others in CHOICES[name].items():
        if spelling == choice or spelling in others:
            return choice
    raise ExportError(f"{name} cannot be {value!r}", f"Use {listing(filter(None, CHOICES[name]))}.")


def _flag(name: str) -> str:
    return name.upper() if name in _POSITIONAL else _FLAGS.get(name, f"--{name.replace('_', '-')}")


def _refuse_empty(name: str, text: str) -> None:
    if not text.strip():
        raise ExportError(f"{_flag(name)} is empty", _UNSET_VARIABLE)


def _check_setting(field: str, setting: Any) -> None:
    limits.check_limit(f"--set {field[:40]}", field.count("."), limits.CONFIG_DEPTH, "levels of nesting")
    if isinstance(setting, Mapping):
        for key, inner in setting.items():
            _check_setting(f"{field}.{key}", inner)
    elif isinstance(setting, str) and not setting.strip():
        raise ExportError(f"{field} is set to an empty value", f"{_UNSET_VARIABLE} To reset the field, set it to null.")
