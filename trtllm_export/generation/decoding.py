"""The loop that turns prompts into completions, over a model in torch or over an engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import DtypeName, PathArg, SourceOptions
from trtllm_export.generation.results import Completion
from trtllm_export.generation.sampling import Sampling
from trtllm_export.runtime.engines.folder import is_engine, open_engine
from trtllm_export.runtime.engines.runner import EngineRunner
from trtllm_export.runtime.interface import Runner
from trtllm_export.runtime.opening import folder_tokenizer, open_model, refuse_weight_options
from trtllm_export.runtime.tensors import find_device
from trtllm_export.runtime.text.codec import Codec, TextStream
from trtllm_export.runtime.text.prompts import Prompt
from trtllm_export.sources.tokenizers import Tokenizer
from trtllm_export.storage.documents import as_list


@dataclass
class Sequence:
    prompt: Prompt
    ids: list[int]
    sampling: Sampling
    seed: int
    wanted: int
    room: int  # for new tokens, in the model's context
    end_ids: list[int]
    stream: TextStream | None  # None without a tokenizer
    on_text: Callable[[str], None] | None = None
    new: list[int] = field(default_factory=list)
    finish_reason: Literal["end", "stop", "length", "context"] | None = None

    def take(self, token: int | None) -> None:
        """None stands for an end token."""
        text = ""
        if token is None or token in self.end_ids:
            self.finish_reason = "end"
        else:
            self.new.append(token)
            text = self.stream.push(token) if self.stream else ""
            if len(self.new) == min(self.wanted, self.room):
                self.finish_reason = "length" if self.wanted <= self.room else "context"
        if self.stream:
            text += self.stream.finish() if self.finish_reason else ""
            self.finish_reason = "stop" if self.stream.stopped else self.finish_reason
        if text and self.on_text:
            self.on_text(text)

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(
            self.prompt, self.stream.text if self.stream else "", self.new, len(self.ids), self.finish_reason
        )


Complete = Callable[[list[Sequence]], None]


class Decoder(ABC):
    """Checks every prompt before a weight is loaded."""

    vocab: int
    context: int
    longest_prompt: int
    has_encoder: bool

    def __init__(self, label: str, tokenizer: Tokenizer | None) -> None:
        self.label, self.codec = label, Codec(tokenizer, label) if tokenizer else None
        self.defaults: dict[str, Any] = tokenizer.generation if tokenizer else {}

    @abstractmethod
    def loaded(self) -> AbstractContextManager[Complete]: ...

    def _require_codec(self) -> Codec:
        if self.codec is None:
            raise ExportError(f"{self.label} has no tokenizer", "Pass its file, folder or hub name with --tokenizer.")
        return self.codec

    def _encode(self, prompt: Prompt, chat: bool, system: str | None) -> list[int]:
        if prompt.ids is not None:
            return prompt.ids
        codec, text = self._require_codec(), prompt.text or ""
        for part in (prompt, Prompt(system or "", origin="the system message")):
            if re.search("[\ud800-\udfff]", part.content):
                raise ExportError(f"{part.origin} is not UTF-8 text")
            part.check_length(codec.encode, self.longest_prompt)
        if not chat:
            return codec.encode(text) or as_list(self.defaults.get("bos_token_id"))[:1]
        messages = prompt.messages or [{"role": "user", "content": text}]
        if system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        try:
            return codec.encode_chat(messages)
        except ExportError as error:
            raise ExportError(f"{prompt.origin}: {error.summary}", *error.details) from error

    def sequence(
        self, prompt: Prompt, chat: bool, system: str | None, sampling: Sampling, seed: int, stops: list[str]
    ) -> Sequence:
        chat = chat or system is not None or prompt.messages is not None
        ids = self._encode(prompt, chat, system)
        if not ids:
            raise ExportError(
                f"{prompt.origin} is empty", "The model has no BOS token to begin from. Give it some text."
            )
        if not 0 <= min(ids) <= max(ids) < self.vocab:
            raise ExportError(
                f"{prompt.origin} has the token {min(ids) if min(ids) < 0 else max(ids)}, which {self.label} lacks",
                f"Its vocabulary has {self.vocab:,} tokens. Check that the tokenizer is the model's own.",
            )
        if len(ids) > self.longest_prompt:
            raise ExportError(
                f"{prompt.origin} has {len(ids):,} tokens",
                f"{self.label} takes prompts of up to {self.longest_prompt:,}. Shorten it.",
            )
        codec = self._require_codec() if stops else self.codec
        stream = TextStream(codec, [] if chat or self.has_encoder else ids, stops) if codec else None
        room = self.context - (1 if self.has_encoder else len(ids))
        wanted = prompt.max_new_tokens or sampling.max_new_tokens
        return Sequence(prompt, ids, sampling, seed, wanted, room, as_list(self.defaults.get("eos_token_id")), stream)


class _TorchDecoder(Decoder):
    def __init__(self, path: PathArg, options: SourceOptions, dtype: DtypeName | None, device: str) -> None:
        self.device, self.dtype = find_device(device), dtype
        self.model = open_model(path, options, dtype)
        super().__init__(self.model.label, self.model.tokenizer)
        self.vocab, self.context, encoder_context = self.model.backend.sizes()
        self.has_encoder, self.longest_prompt = bool(encoder_context), encoder_context or self.context - 1

    @contextmanager
    def loaded(self) -> Iterator[Complete]:
        with torch.inference_mode():
            yield partial(self._complete, self.model.backend.runner(self.device, self.dtype))

    def _complete(self, runner: Runner, batch: list[Sequence]) -> None:
        choosers = [sequence.sampling.chooser(sequence.seed) for sequence in batch]
        logits, advance = runner.start([sequence.ids for sequence in batch])
        tokens = [0] * len(batch)
        while True:
            for row, (sequence, scores) in enumerate(zip(batch, logits.cpu(), strict=True)):
                if not sequence.finish_reason:
                    if not scores.max().isfinite():
                        raise ExportError(
                            f"{self.label} gives logits that are not finite",
                            "If it runs in float16, try --dtype float32. `verify` shows which layer overflows.",
                        )
                    tokens[row] = choosers[row](
                        sequence.new if self.has_encoder else sequence.ids + sequence.new, scores
                    )
                    sequence.take(tokens[row])
            if all(sequence.finish_reason for sequence in batch):
                return
            logits = advance(torch.tensor(tokens, device=self.device))


class _EngineDecoder(Decoder):
    def __init__(self, path: PathArg, options: SourceOptions, dtype: DtypeName | None) -> None:
        refuse_weight_options(path, options)
        self.engine = engine = open_engine(path)
        if dtype not in (None, engine.model.dtype):
            raise ExportError(f"{path} is an engine, built for {engine.model.dtype}", "Leave --dtype out.")
        super().__init__(str(path), folder_tokenizer(engine.path, options))
        self.vocab, self.context = engine.model.vocab_size, engine.limits.max_seq_len
        self.has_encoder = engine.encoder_limits is not None
        own_limit = min(engine.limits.max_input_len, self.context - 1)
        self.longest_prompt = engine.encoder_limits.max_input_len if engine.encoder_limits else own_limit

    @contextmanager
    def loaded(self) -> Iterator[Complete]:
        with EngineRunner(self.engine.path) as runner:
            yield partial(self._complete, runner)

    def _complete(self, runner: EngineRunner, batch: list[Sequence]) -> None:
        for sequence in batch:
            complete_on_engine(runner, sequence)


def complete_on_engine(runner: EngineRunner, sequence: Sequence, **request: Any) -> None:
    """`request` goes to `EngineRunner.generate`."""
    sampling = sequence.sampling
    tokens = runner.generate(
        sequence.ids,
        min(sequence.wanted, sequence.room),
        end_ids=sequence.end_ids,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        repetition_penalty=sampling.repetition_penalty,
        seed=sequence.seed,
        **request,
    )
    for token in (*tokens, None):
        if not sequence.finish_reason:
            sequence.take(token)


def open_decoder(path: PathArg, options: SourceOptions, dtype: DtypeName | None, device: str) -> Decoder:
    return _EngineDecoder(path, options, dtype) if is_engine(path) else _TorchDecoder(path, options, dtype, device)
