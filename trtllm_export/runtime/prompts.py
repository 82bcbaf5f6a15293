"""Prompts and texts from users' files. Needs no torch, so that a bad file is refused before any work."""

import json
import re
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import msgspec

from trtllm_export.errors import ExportError, listing
from trtllm_export.limits import check_limit
from trtllm_export.options import PathArg

FILE_BYTES = 256 << 20
_RUN_WIDE = {"temperature", "top_k", "top_p", "repetition_penalty", "seed", "stop", "greedy", "max_tokens"}
_EXAMPLE = 'Each line is one JSON object, such as {"prompt": "Hello"}.'


@dataclass(frozen=True)
class Prompt:
    """Exactly one of `text`, `messages` and `ids` is set."""

    text: str | None = None
    messages: list[dict[str, Any]] | None = None
    ids: list[int] | None = None
    max_new_tokens: int | None = None
    origin: str = "the prompt"  # for messages
    fields: dict[str, Any] = field(default_factory=dict)  # its line in the file, which the output repeats


class _Message(msgspec.Struct):
    role: str
    content: str


class _Line(msgspec.Struct):
    prompt: str | None = None
    text: str | None = None
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)] | None = None
    input_ids: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)] | None = None
    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


def read_prompts(path: PathArg) -> list[Prompt]:
    """JSON Lines. Each line has "prompt" (or "text"), "messages" or "input_ids"; blank lines are skipped."""
    prompts = _parse_lines(_read(path), path)
    for prompt in prompts:
        if misplaced := sorted(_RUN_WIDE & prompt.fields.keys()):
            raise ExportError(
                f"{prompt.origin} sets {listing(misplaced, 'and')}",
                "A line can set only max_new_tokens. Give the rest as options, for all prompts.",
            )
    return prompts


def read_texts(path: PathArg) -> list[str]:
    """The texts of a JSON Lines file, or the paragraphs of any other."""
    content = _read(path)
    if Path(path).suffix.lower() not in (".jsonl", ".ndjson", ".json") and not content.lstrip().startswith('{"'):
        return _paragraphs(content)
    texts = []
    for prompt in _parse_lines(content, path):
        if prompt.ids:
            raise ExportError(f"{prompt.origin} holds token ids", 'Expected "text", "prompt" or "messages".')
        texts.append(prompt.text or "\n".join(message["content"] for message in prompt.messages or ()))
    if not any(text.strip() for text in texts):
        raise ExportError(f"{path} holds no text", _EXAMPLE)
    return [text for text in texts if text.strip()]


def shipped_texts(name: str) -> list[str]:
    return _paragraphs((resources.files("trtllm_export.runtime") / "texts" / f"{name}.txt").read_text("utf-8"))


def _paragraphs(content: str) -> list[str]:
    return [paragraph.strip("\n") for paragraph in re.split(r"\n[ \t]*\n", content) if paragraph.strip()]


def _read(path: PathArg) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            content = file.read(FILE_BYTES + 1)
    except OSError as error:
        raise ExportError(f"{path} cannot be read", f"{error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ExportError(f"{path} is not UTF-8 text", "Save it as UTF-8.") from error
    check_limit(path, len(content), FILE_BYTES, "characters")
    if "\0" in content:
        raise ExportError(f"{path} is not UTF-8 text", "It holds NUL bytes. Save it as UTF-8.")
    if not content.strip():
        raise ExportError(f"{path} is empty", "Expected at least one line of text.")
    return content


def _parse_lines(content: str, path: PathArg) -> list[Prompt]:
    # Not splitlines(), which would also cut at the separators that JSON allows inside a string.
    lines = enumerate(content.split("\n"), 1)
    return [_parse_line(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def _parse_line(line: str, origin: str) -> Prompt:
    try:
        value = json.loads(line)
        fields: dict[str, Any] = {"prompt": value} if isinstance(value, str) else value
        parsed = msgspec.convert(fields, _Line)
        json.dumps(fields, ensure_ascii=False).encode()  # half of a surrogate pair is no text
    except json.JSONDecodeError as error:
        raise ExportError(f"{origin} is not valid JSON", f"{error.msg}, at column {error.colno}.", _EXAMPLE) from error
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ExportError(f"{origin} is not a prompt", f"{error}.", _EXAMPLE) from error
    text = parsed.text if parsed.prompt is None else parsed.prompt
    if sum(form is not None for form in (text, parsed.messages, parsed.input_ids)) != 1:
        raise ExportError(f'{origin} needs exactly one of "prompt", "messages" and "input_ids"', _EXAMPLE)
    return Prompt(text, fields.get("messages"), parsed.input_ids, parsed.max_new_tokens, origin, fields)
