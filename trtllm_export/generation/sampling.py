"""How the next token is chosen."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from trtllm_export.base.errors import ExportError

if TYPE_CHECKING:
    from torch import Tensor

_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: 0 <= value < math.inf, "0 or more"),
    "top_k": (lambda value: isinstance(value, int) and value >= 0, "a whole number, 0 or more"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "repetition_penalty": (lambda value: 0 < value < math.inf, "above 0"),
    "max_new_tokens": (lambda value: isinstance(value, int) and value >= 1, "a whole number, 1 or more"),
    "seed": (lambda value: isinstance(value, int), "a whole number"),
}
_SETTINGS = ("temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens")
_ONLY_FOR_SAMPLING = {"temperature", "top_k", "top_p"}
# Beyond these a setting chooses the same tokens, but overflows float32 or an engine's int32.
_SMALLEST, _LARGEST, _LARGEST_TOP_K = 1e-12, 1e12, (1 << 31) - 1

# Fields of a generation config that would change the output, each with its harmless value.
_NOT_APPLIED = {
    **dict.fromkeys(["min_p", "min_length", "min_new_tokens", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["num_beams", "typical_p"], 1),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "stop_strings"], None),
}


def not_applied(defaults: dict[str, Any]) -> list[str]:
    return [name for name, harmless in _NOT_APPLIED.items() if defaults.get(name) and defaults[name] != harmless]


def check_settings(settings: dict[str, Any], where: str = "") -> None:
    for name, (valid, expected) in _RANGES.items():
        value = settings.get(name)
        if value is not None and not (isinstance(value, int | float) and valid(value)):
            raise ExportError(f"{name} cannot be {value!r}{where}", f"It must be {expected}.")


@dataclass(frozen=True)
class Sampling:
    """The defaults are transformers' own."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 50  # 0 is no limit
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    max_new_tokens: int = 128

    @staticmethod
    def resolve(given: dict[str, Any], greedy: bool, defaults: dict[str, Any], label: str) -> "Sampling":
        """What is not given comes from the model's generation config. Any sampling option turns sampling on."""
        given = {name: value for name, value in given.items() if value is not None}
        sampled = not greedy and (defaults.get("do_sample") or given.keys() & _ONLY_FOR_SAMPLING)
        wanted = [name for name in _SETTINGS if name not in given and (sampled or name not in _ONLY_FOR_SAMPLING)]
        stored = {name: defaults[name] for name in wanted if defaults.get(name) is not None}
        check_settings(stored, f", as in the generation config of {label}")
        asked = Sampling(**stored, **given)
        return replace(
            asked,
            temperature=min(asked.temperature, _LARGEST) if sampled and asked.temperature >= _SMALLEST else 0.0,
            top_k=min(asked.top_k, _LARGEST_TOP_K),
            top_p=max(asked.top_p, _SMALLEST),
            repetition_penalty=min(max(asked.repetition_penalty, _SMALLEST), _LARGEST),
        )

    def chooser(self, seed: int) -> Callable[[list[int], "Tensor"], int]:
        """Chooses a sequence's next token. Each sequence has its own generator, so a batch changes nothing."""
        import torch

        processors, generator = self._processors(), torch.Generator().manual_seed(seed)

        def choose(history: list[int], logits: "Tensor") -> int:
            scores = logits[None].float()
            if processors:
                ids = torch.tensor([history])
                for processor in processors:
                    scores = processor(ids, scores)
            if not self.temperature or not scores.max().isfinite():
                return int(scores.argmax())
            return int(torch.multinomial(scores.softmax(-1), 1, generator=generator))

        return choose

    def _processors(self) -> list[Any]:
        if not self.temperature and self.repetition_penalty == 1:
            return []
        from transformers.generation import logits_process as steps

        processors: list[Any] = []
        if self.repetition_penalty != 1:
            processors.append(steps.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)))
        if self.temperature:
            processors.append(steps.TemperatureLogitsWarper(float(self.temperature)))
            processors += [steps.TopKLogitsWarper(self.top_k)] if self.top_k else []
            processors += [steps.TopPLogitsWarper(self.top_p)] if self.top_p < 1 else []
        return processors
