"""Text to tokens and back: prompts, chat templates, and streaming that splits no character."""

from collections.abc import Sequence
from typing import Any

from trtllm_export.errors import ExportError
from trtllm_export.sources.tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"  # what part of a character decodes to
_CONTEXT = 8  # tokens; a decoder decides on a leading space from what came before


class Codec:
    def __init__(self, tokenizer: Tokenizer, label: str) -> None:
        self.tokenizer, self.label, self.backend = tokenizer, label, tokenizer.load()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """With the tokens that the model puts around a text, such as BOS, unless the text brings its own."""
        before = "".join(self.tokenizer.frame.before)
        framed = special_tokens and not (before and text.startswith(before))
        ids: list[int] = self.backend.encode(text, add_special_tokens=framed).ids
        return ids

    def encode_chat(self, messages: list[dict[str, Any]], awaiting_reply: bool = True) -> list[int]:
        from transformers.utils.chat_template_utils import render_jinja_template  # sandboxed

        template = self.tokenizer.chat_templates.get("default")
        if template is None:
            raise ExportError(
                f"{self.label} has no chat template",
                "Give a plain prompt without --chat, or pass a --tokenizer that has a template.",
            )
        roles: dict[str, Any] = dict(self.tokenizer.roles)
        try:
            rendered = render_jinja_template(
                [messages], chat_template=template, add_generation_prompt=awaiting_reply, **roles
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
        self.settled, self.pending = list(context[-_CONTEXT:]), list[int]()
        self.text, self.released, self.stopped = "", 0, False

    def push(self, token: int) -> str:
        self.pending.append(token)
        return self._release(final=False)

    def finish(self) -> str:
        return self._release(final=True)

    def _decode_pending(self) -> str:
        # Stray bytes spoil the whole run of byte tokens that they adjoin, so the context may need trimming or dropping.
        for start in range(len(self.settled)):
            before = self.codec.decode(self.settled[start:])
            after = self.codec.decode(self.settled[start:] + self.pending)
            if _INCOMPLETE not in before and after.startswith(before):
                return after[len(before) :]
        return self.codec.decode(self.pending)

    def _release(self, final: bool) -> str:
        if self.stopped:
            return ""
        piece = self._decode_pending()
        text = self.text + (piece if final else piece.rstrip(_INCOMPLETE))
        if piece and not piece.endswith(_INCOMPLETE):
            self.text, self.settled, self.pending = text, (self.settled + self.pending)[-_CONTEXT:], []
        found = [at for stop in self.stops if (at := text.find(stop, self.released)) >= 0]
        self.stopped = bool(found)
        end = min(found) if found else len(text) if final else len(text) - self._open_ending(text)
        if found or final:
            self.text = text[:end]
        start, self.released = self.released, max(end, self.released)
        return text[start:end]

    def _open_ending(self, text: str) -> int:
        return max((n for stop in self.stops for n in range(1, len(stop)) if text.endswith(stop[:n])), default=0)
