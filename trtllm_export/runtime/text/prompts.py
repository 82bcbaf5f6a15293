"""Prompts and texts from users' files. Needs no torch, so that a bad file is refused before any work."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec

from trtllm_export.base import limits
from trtllm_export.base.arguments import STANDARD_INPUT, normalised_path
from trtllm_export.base.errors import ExportError, listing
from trtllm_export.base.options import PathArg
from trtllm_export.storage.documents import parse_json

_PIECE = 1 << 16  # characters; a tokenizer takes some hundred bytes for each that it is given at once
_RUN_WIDE = {"temperature", "top_k", "top_p", "repetition_penalty", "seed", "stop", "greedy", "max_tokens"}
_ROLES = {"system", "user", "assistant", "tool"}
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

    def __post_init__(self) -> None:
        if sum(form is not None for form in (self.text, self.messages, self.ids)) != 1:
            raise ExportError(f"{self.origin} needs exactly one of text, messages and ids")
        limits.check_limit(self.origin, len(self.content), limits.PROMPT_CHARACTERS, "characters")
        limits.check_limit(self.origin, len(self.messages or ()), limits.PROMPT_MESSAGES, "messages")

    @property
    def content(self) -> str:
        """Its text, or that of all its messages."""
        return self.text or "\n".join(str(message.get("content")) for message in self.messages or ())

    def check_length(self, encode: Callable[[str], list[int]], most_tokens: int) -> None:
        """Refuse a prompt that is far too long for a model, without tokenising all of it."""
        content, tokens = self.content, 0
        if len(content) <= _PIECE:
            return
        for piece in pieces(content):
            tokens += len(encode(piece))
            if tokens > 2 * most_tokens:  # the cuts add some tokens, so a prompt near the limit is counted whole
                raise ExportError(f"{self.origin} has more than {most_tokens:,} tokens", "Shorten it to that many.")


PromptLike = str | Prompt | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def pieces(text: str) -> Iterator[str]:
    """`text` in lengths that a tokenizer takes in little memory."""
    return (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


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
    """JSON Lines, or a JSON list. Each line has "prompt" (or "text"), "messages" or "input_ids"."""
    content, label = _read(path)
    limits.check_limit(label, content.count("\n"), limits.TEXT_FILE_ENTRIES, "lines")
    if not (prompts := list(_parse_lines(content, label))):
        raise ExportError(f"{label} holds no prompt", _EXAMPLE)
    _refuse_run_wide_fields(prompts)
    return prompts


def given_prompts(given: PromptLike | Iterable[PromptLike]) -> list[Prompt]:
    """From a Python caller: one prompt or several, each in any form that a file may have, or as a list of messages."""
    items: list[Any] = [given] if isinstance(given, str | Mapping) or not isinstance(given, Iterable) else list(given)
    if _is_chat(items):
        items = [items]
    prompts = []
    for number, item in enumerate(items, 1):
        origin = f"prompt {number}" if len(items) > 1 else "the prompt"
        if isinstance(item, str):
            prompts.append(Prompt(item, origin=origin))
        elif isinstance(item, Prompt):
            prompts.append(item)
        else:
            prompts.append(_as_prompt(dict(item) if isinstance(item, Mapping) else item, origin))
    _refuse_run_wide_fields(prompts)
    return prompts


def _is_chat(value: Any) -> bool:
    if not value or not isinstance(value, list | tuple):
        return False
    return all(isinstance(item, Mapping) and {"role", "content"} <= item.keys() for item in value)


def _refuse_run_wide_fields(prompts: list[Prompt]) -> None:
    for prompt in prompts:
        if misplaced := sorted(_RUN_WIDE & prompt.fields.keys()):
            raise ExportError(
                f"{prompt.origin} sets {listing(misplaced, 'and')}",
                "A line can set only max_new_tokens. Give the rest as options, for all prompts.",
            )


def read_texts(path: PathArg) -> list[str]:
    """The texts of a JSON Lines file, or the paragraphs of any other.

    Nothing uses more than calibration takes, so the list ends with the first text that goes over those limits.
    """
    content, label = _read(path)
    is_json = Path(path).suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{ *"', content)
    texts, characters = [], 0
    for text in _texts_of_lines(content, label) if is_json else _paragraphs(content):
        texts.append(text)
        characters += len(text)
        if characters > limits.CALIBRATION_CHARACTERS or len(texts) > limits.TEXT_FILE_ENTRIES:
            break
    if not texts:
        raise ExportError(f"{label} holds no text", _EXAMPLE)
    return texts


def shipped_texts(name: str) -> list[str]:
    return list(
        _paragraphs((resources.files("trtllm_export.runtime.text") / "texts" / f"{name}.txt").read_text("utf-8"))
    )


def label_of(path: PathArg) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def _texts_of_lines(content: str, label: str) -> Iterator[str]:
    for prompt in islice(_parse_lines(content, label), limits.TEXT_FILE_ENTRIES + 1):
        if prompt.ids:
            raise ExportError(f"{prompt.origin} holds token ids", 'Expected "text", "prompt" or "messages".')
        if prompt.content.strip():
            yield prompt.content


def _paragraphs(content: str) -> Iterator[str]:
    start = 0
    for gap in re.finditer(r"\n[ \t]*\n(?:\s*\n)?|\Z", content):
        if (paragraph := content[start : gap.start()]).strip():
            yield paragraph.strip("\n")
        start = gap.end()


def _read(path: PathArg) -> tuple[str, str]:
    """The text, and what to call it in messages."""
    path = normalised_path("input_file", path)
    label = label_of(path)
    try:
        if path == STANDARD_INPUT:
            content = _read_once(sys.stdin.buffer)
        else:
            with open(path, "rb") as file:
                content = _decode(file)
    except OSError as error:
        raise ExportError(f"{label} cannot be read", f"{error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ExportError(f"{label} is not UTF-8 text", "Save it as UTF-8.") from error
    limits.check_limit(label, len(content), limits.TEXT_FILE_CHARACTERS, "characters")
    if "\0" in content:
        raise ExportError(f"{label} is not UTF-8 text", "It holds NUL bytes. Save it as UTF-8.")
    if not content or content.isspace():
        raise ExportError(f"{label} is empty", "Expected at least one line of text.")
    return content, label


def _decode(stream: IO[bytes]) -> str:
    reader = io.TextIOWrapper(stream, "utf-8-sig")
    try:
        return reader.read(limits.TEXT_FILE_CHARACTERS + 1)
    finally:
        reader.detach()  # or it would close the stream


_read_once = lru_cache(maxsize=1)(_decode)  # `export` asks for its calibration text at several steps


def _parse_lines(content: str, label: str) -> Iterator[Prompt]:
    if re.match(r"\s*\[", content):  # one JSON list, as json.dump saves prompts
        items = _parse_json(content, label)
        limits.check_limit(label, len(items), limits.TEXT_FILE_ENTRIES, "prompts")
        yield from (_as_prompt(item, f"{label}, item {number}") for number, item in enumerate(items, 1))
        return
    # Not splitlines(), which would also cut at the separators that JSON allows inside a string.
    number, position = 1, 0
    for line in re.finditer(r"\S[^\n]*", content):
        number, position = number + content.count("\n", position, line.start()), line.end()
        origin = f"{label}, line {number}"
        limits.check_limit(origin, line.end() - line.start(), limits.CONFIG_BYTES, "characters")
        yield _as_prompt(_parse_json(line[0], origin), origin)


def _parse_json(text: str, origin: str) -> Any:
    try:
        return parse_json(text, origin, limits.JSON_INDEX_VALUES)
    except ExportError as error:
        raise ExportError(error.summary, *error.details, _EXAMPLE) from error


def _as_prompt(value: Any, origin: str) -> Prompt:
    fields: dict[str, Any] = {"prompt": value} if isinstance(value, str) else value
    if _is_chat(value):
        fields = {"messages": value}
    try:
        parsed = msgspec.convert(fields, _Line, strict=False)  # tables save a count as 4.0 or "4"
        json.dumps(fields, ensure_ascii=False, default=repr).encode()  # half of a surrogate pair is no text
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise ExportError(f"{origin} is not a prompt", f"{error}.", _EXAMPLE) from error
    text = parsed.text if parsed.prompt is None else parsed.prompt
    if sum(form is not None for form in (text, parsed.messages, parsed.input_ids)) != 1:
        raise ExportError(f'{origin} needs exactly one of "prompt", "messages" and "input_ids"', _EXAMPLE)
    messages = [_with_usual_role(message) for message in fields["messages"]] if parsed.messages else None
    return Prompt(text, messages, parsed.input_ids, parsed.max_new_tokens, origin, fields)


def _with_usual_role(message: dict[str, Any]) -> dict[str, Any]:
    """A chat template would drop the message of a "User", or print a role that the model never saw."""
    role = message["role"].strip().lower()
    return message | {"role": role} if role in _ROLES else message
