"""Text to tokens and back: prompts, chat templates, and streaming that splits no character."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from trtllm_export.base.errors import ExportError
from trtllm_export.sources.tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"  # what part of a character decodes to
_CONTEXT = 8  # tokens; a decoder decides on a leading space from what came before


class Codec:
    def __init__(self, tokenizer: Tokenizer, label: str) -> None:
        self.tokenizer, self.label = tokenizer, label

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        return self.tokenizer.load()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """With the tokens that the model puts around a text, such as BOS, unless the text brings its own."""
        before = "".join(self.tokenizer.frame.before)
        framed = special_tokens and not (before and text.startswith(before))
        ids: list[int] = self.backend.encode(text, add_special_tokens=framed).ids
        return ids

    def opening(self, vocab: int) -> list[int]:
        """The tokens that go before a text, such as BOS, as far as a model of that vocabulary has them."""
        tokens = map(self.tokenizer.id_of, self.tokenizer.frame.before)
        return [token for token in tokens if token is not None and token < vocab]

    def encode_chat(self, messages: list[dict[str, Any]], awaiting_reply: bool = True) -> list[int]:
        from transformers.utils.chat_template_utils import render_jinja_template  # sandboxed

        template = self.tokenizer.chat_templates.get("default")
        if template is None:
            raise ExportError(
                f"{self.label} has no chat template",
                "Give a plain prompt without --chat, or pass a --tokenizer that has a template.",
            )
        named: dict[str, Any] = self.tokenizer.named_tokens
        try:
            rendered = render_jinja_template(
                [messages], chat_template=template, add_generation_prompt=awaiting_reply, **named
            )
        except Exception as error:  # a template is a small program, and can fail in any way
            raise ExportError(f"the chat template of {self.label} fails on these messages", f"{error}.") from error
        return self.encode(rendered[0][0], special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.backend.decode(ids, skip_special_tokens=True)
        return text


class TextStream:
    """Releases text once it is certain: whole characters only, and nothing that may turn out to be a stop word."""

    def __init__(self, codec: Codec, context: Sequence[int], stops: Sequence[str]) -> None:
        self.codec, self.stops = codec, stops
        self.text, self.released, self.stopped = "", 0, False
        self.pending: list[int] = []  # tokens that have given no text yet
        self._start_after(context)

    def push(self, token: int) -> str:
        self.pending.append(token)
        try:
            piece = self.decoder.step(self.codec.backend, token)
        except Exception:  # the library raises nothing more specific when a stray byte spoils the bytes before it
            piece = self.codec.decode(self.pending)
            self._start_after(self.pending)
        if piece:
            self.pending = []
        return self._release(piece or "", final=False)

    def finish(self) -> str:
        unfinished, self.pending = self.codec.decode(self.pending), []
        return self._release(unfinished, final=True)

    def _start_after(self, context: Sequence[int]) -> None:
        self.decoder = DecodeStream(skip_special_tokens=True)
        self.pending = []
        recent = list(context[-_CONTEXT:])
        while _INCOMPLETE in self.codec.decode(recent):  # start at a whole character
            del recent[0]
        for token in recent:
            self.decoder.step(self.codec.backend, token)

    def _release(self, piece: str, final: bool) -> str:
        if self.stopped:
            return ""
        self.text += piece
        found = [at for stop in self.stops if (at := self.text.find(stop, self.released)) >= 0]
        if found:
            self.text, self.stopped = self.text[: min(found)], True
        end = len(self.text) if found or final else len(self.text) - self._open_ending()
        start, self.released = self.released, max(end, self.released)
        return self.text[start:end]

    def _open_ending(self) -> int:
        """How many characters at the end may be the start of a stop word."""
        return max((n for stop in self.stops for n in range(1, len(stop)) if self.text.endswith(stop[:n])), default=0)
