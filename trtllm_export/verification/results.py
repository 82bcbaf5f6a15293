"""What `verify` finds. Errors are relative: the size of a difference over the size of the original's value."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Difference:
    setting: str
    model: Any
    original: Any
    fails: bool

    def __str__(self) -> str:
        model, original = ("none" if value is None else value for value in (self.model, self.original))
        return f"{self.setting} is {model} in the model and {original} in the original"


@dataclass(frozen=True)
class PartError:
    """The error that one part makes by itself, given the original's input."""

    part: str
    error: float
    tolerance: float

    @property
    def fails(self) -> bool:
        return not self.error <= self.tolerance


@dataclass(frozen=True)
class WeightFault:
    """A tensor of the model that does not hold the original's values, rightly rounded."""

    layer: str
    part: str
    tensor: str
    rank: int | None
    expert: int | None
    problem: str
    error: float  # over the blocks of rows in which it differs

    def __str__(self) -> str:
        rank = "" if self.rank is None else f"on rank {self.rank}, "
        expert = "" if self.expert is None else f"for expert {self.expert}, "
        return f"{rank}{expert}{self.tensor} {self.problem}"


@dataclass
class LayerErrors:
    name: str  # "embedding", "layer 3", "head"; T5's begin with "encoder" or "decoder"
    parts: list[PartError]
    accumulated: float | None = None  # of the layer's output when the model runs by itself
    quantization_loss: float | None = None  # of what the layer adds to its input, with the engine's rounding

    @property
    def worst(self) -> PartError:
        """The first part that fails, or else the one with the largest error."""
        return next((part for part in self.parts if part.fails), max(self.parts, key=lambda part: part.error))


@dataclass(frozen=True)
class LogitErrors:
    positions: int
    largest_error: float  # absolute
    relative_error: float
    kl: float  # the mean of KL(original, model), in nats
    top1_agreement: float
    original_perplexity: float | None  # None when the tokens are not a text
    model_perplexity: float | None

    @property
    def perplexity_change(self) -> float | None:
        if self.model_perplexity is None or self.original_perplexity is None:
            return None
        return self.model_perplexity / self.original_perplexity - 1


@dataclass(frozen=True)
class GreedyAgreement:
    """The tokens that an engine chose, as the original ranks them."""

    tokens: int
    top1_agreement: float
    shortfall: float  # how far their logits fall below the best, in standard deviations of the logits


@dataclass
class Verification:
    model: str
    original: str
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    settings: list[Difference] = field(default_factory=list)
    checks: dict[str, str] = field(default_factory=dict)  # a line on each of: settings, tokenizer, checksums, weights
    parameters: int = 0  # compared, each counted once however many ranks hold it
    wrong_weights: list[WeightFault] = field(default_factory=list)
    layers: list[LayerErrors] = field(default_factory=list)
    logits: LogitErrors | None = None
    greedy: GreedyAgreement | None = None
    quantization: str | None = None
    peak_activation: float | None = None
    float16_overflows: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def loss(self) -> str | None:
        """Of a quantised model, in words."""
        if not self.quantization:
            return None
        if not self.logits:
            return "its loss was not measured"
        change = self.logits.perplexity_change
        perplexity = "" if change is None else f", perplexity {change:+.1%}"
        return f"its loss is KL {self.logits.kl:.3g}{perplexity}, over {self.logits.positions:,} tokens"

    @property
    def first_divergence(self) -> LayerErrors | None:
        return next((layer for layer in self.layers if layer.worst.fails), None)

    @property
    def lossiest_layers(self) -> list[LayerErrors]:
        measured = [layer for layer in self.layers if layer.quantization_loss is not None]
        return sorted(measured, key=lambda layer: -(layer.quantization_loss or 0))[:3]

    def to_json(self) -> str:
        """Strict JSON: a number that is not finite becomes null."""
        first = self.first_divergence
        document = {
            "passed": self.passed,
            "first_divergence": first and {"layer": first.name, "part": first.worst.part},
            "loss": self.loss,
            **asdict(self),
            "lossiest_layers": [layer.name for layer in self.lossiest_layers],
        }
        # msgspec would refuse file names that are not UTF-8, and json writes NaN, which this turns into null.
        return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=2)
