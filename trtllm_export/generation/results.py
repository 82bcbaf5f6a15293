"""What `generate` returns."""

from dataclasses import dataclass
from typing import Literal

from trtllm_export.runtime.text.prompts import Prompt


@dataclass(frozen=True)
class Completion:
    prompt: Prompt
    text: str  # without the prompt, special tokens or the stop word
    token_ids: list[int]  # without the end token
    prompt_tokens: int
    finish_reason: Literal["end", "stop", "length", "context"]


@dataclass(frozen=True)
class Generation:
    completions: list[Completion]
    seconds: float  # reading the prompts included, loading the model not
    notes: list[str]

    @property
    def new_tokens(self) -> int:
        return sum(len(completion.token_ids) for completion in self.completions)

    @property
    def tokens_per_second(self) -> float:
        return self.new_tokens / self.seconds if self.seconds else 0.0
