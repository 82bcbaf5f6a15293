"""A job file: the options of a command, as YAML. The command's own declarations check the values."""

import difflib
import os
import shlex
from pathlib import Path
from typing import Any

import click

from trtllm_export.base import limits
from trtllm_export.base.arguments import (
    MODEL_PATHS,
    PATHS,
    STANDARD_INPUT,
    TEXT_PATHS,
    is_url,
    normalised,
    normalised_path,
)
from trtllm_export.base.errors import ExportError
from trtllm_export.storage.blobs import naming
from trtllm_export.storage.documents import as_fields, parse_yaml

VERSION = "1"


def read_job(file: Path, ctx: click.Context) -> dict[str, Any]:
    """Keyword arguments for the command. Relative paths start at the file's folder."""
    path = "standard input" if str(file) == STANDARD_INPUT else file
    with naming(path), click.open_file(file, "rb") as stream:
        data = stream.read(limits.CONFIG_BYTES + 1)
    limits.check_limit(path, len(data), limits.CONFIG_BYTES, "bytes")
    document = as_fields(parse_yaml(data, path), path)
    if (version := str(document.pop("format_version", VERSION))) != VERSION:
        raise ExportError(f"{path} has format version {version}", f"This release reads version {VERSION}.")
    parameters = {max(param.opts, key=len).lstrip("-"): param for param in ctx.command.params if param.name != "config"}
    job: dict[str, Any] = {}
    for key, value in document.items():
        option = key.lstrip("-").replace("_", "-")
        if option not in (*parameters, "flags"):
            close = difflib.get_close_matches(option, [*parameters, "flags", "format_version"], 1)
            advice = f"Did you mean {close[0]}?" if close else "Keys are the long options of `export`, without dashes."
            raise ExportError(f"{path} has the unknown key {key}", advice)
        name = str(parameters[option].name) if option in parameters else option
        if name in job:
            raise ExportError(f"{path} sets {option} twice", "Remove the one that is not meant.")
        if value is None or (name == "flags" and value == ""):
            continue
        try:
            if name == "overrides":  # an option that is left blank is unset, but a field that is would be reset
                value = parse_yaml(data, path, blanks_as_text=True)[key]
            _check_text(value)
            job[name] = _flags(value) if name == "flags" else _value(parameters[option], value, file.parent, ctx)
        except click.BadParameter as error:
            raise ExportError(f"{path} has a wrong value for {key}", error.message) from error
        except ExportError as error:
            raise ExportError(f"{path} has a wrong value for {key}", f"{error.summary}.", *error.details) from error
    return job


def _check_text(value: Any) -> None:
    """An empty path would mean the file's own folder, and no path or flag can hold a NUL."""
    for item in value if isinstance(value, list) else [value]:
        if item == "" or (isinstance(item, str) and "\0" in item):
            raise click.BadParameter(f"YAML reads it as {item!r}. Correct it, or remove the line.")


def _flags(value: Any) -> list[str]:
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from error
    if not isinstance(words, list) or not all(type(word) in (str, int) for word in words):
        raise click.BadParameter("Expected a list of words, such as [--max_beam_width, 4].")
    return [str(word) for word in words]


def _value(param: click.Parameter, value: Any, folder: Path, ctx: click.Context) -> Any:
    if param.name == "overrides":
        if isinstance(value, dict):
            return normalised("overrides", {str(field): setting for field, setting in value.items()})
        if isinstance(value, list) and all(isinstance(setting, str) for setting in value):
            return param.process_value(ctx, value)
        raise click.BadParameter("Expected fields and their values, or a list of FIELD=VALUE.")
    items = value if param.multiple and isinstance(value, list) else [value]
    converted = []
    for item in items:
        if param.type is click.STRING and not isinstance(item, str):
            raise click.BadParameter(f"Expected text, but YAML reads it as {item!r}. Put it in quotes.")
        item = param.type.convert(str(item), param, ctx)  # as text, so that 2.5 or true is not taken for a count
        converted.append(_path(str(param.name), item, folder) if param.name in PATHS else item)
    return converted if param.multiple else converted[0]


def _path(name: str, text: str, folder: Path) -> str:
    """A relative path starts at `folder`. URLs, hub names and standard input are no paths, and stay as they are."""
    if is_url(text) or text.startswith("~") or (text == STANDARD_INPUT and name in TEXT_PATHS):
        return str(normalised_path(name, text))
    beside = folder / text
    local = name not in MODEL_PATHS or text.startswith(".") or os.path.exists(beside) or os.path.exists(text)
    return str(beside) if local else text
