"""A model's mathematics, free of any format's names and storage conventions.

Defaults are the plain case, which is Llama's. To add a setting, add a field: tables, `inspect`, `verify` and the
refusal of targets that lack it all find it from here, through `facts.py`. A field's title is its name in reports.
"""

from __future__ import annotations

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from trtllm_export.model.flattening import Block, Facts, facts_of_layers, flattened

Size = Annotated[int, Meta(gt=0, lt=1 << 40)]
Count = Annotated[int, Meta(ge=0, lt=1 << 40)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


class LinearScaling(Struct, frozen=True, tag_field="kind", tag="linear"):
    """Positions are divided by `factor`."""

    factor: Positive


class Llama3Scaling(Struct, frozen=True, tag_field="kind", tag="llama3"):
    """Only frequencies that turn less than `high_freq_factor` times in the original context are divided."""

    factor: Positive
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_context: Size = 8192


class YarnScaling(Struct, frozen=True, tag_field="kind", tag="yarn"):
    """Frequencies that turn less than `beta_fast` times in the original context are divided, in part or in full."""

    factor: Positive
    original_context: Size
    attention_factor: Positive  # multiplies the cosines and sines
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True  # the ramp between the two begins and ends on whole channels


class LongRopeScaling(Struct, frozen=True, tag_field="kind", tag="longrope"):
    """Each frequency has a divisor for sequences within the original context, and one for longer ones."""

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    original_context: Size
    attention_factor: Positive


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling


class Rope(Block, frozen=True, kw_only=True, tag="rope"):
    prefix: ClassVar[str] = "rope_"

    base: Annotated[Positive, Meta(title="RoPE base")] = 10000.0
    share: Annotated[float, Meta(gt=0, le=1, title="RoPE share of each head")] = 1.0
    interleaved: Annotated[bool, Meta(title="RoPE pairing of neighbours")] = False
    scaling: Annotated[RopeScaling | None, Meta(title="RoPE scaling")] = None


class RelativeBias(Block, frozen=True, kw_only=True, tag="relative"):
    """T5's learned bias on the scores, for each bucket of distances."""

    prefix: ClassVar[str] = "relative_"

    buckets: Size
    distance: Size
    by_layer: bool = False  # it is multiplied by the layer's number, from 1


class Attention(Block, frozen=True, kw_only=True, tag="attention"):
    heads: Annotated[Size, Meta(title="attention heads")]
    kv_heads: Annotated[Size, Meta(title="key/value heads")]
    head_size: Size
    qkv_bias: Annotated[bool, Meta(title="QKV bias")] = False
    out_bias: Annotated[bool, Meta(title="attention output bias")] = False
    qk_norm: Annotated[bool, Meta(title="QK norm")] = False
    window: Annotated[Size | None, Meta(title="sliding window")] = None  # tokens seen, the current one included
    # Scores are divided by its root. None stands for head_size.
    score_scalar: Annotated[Positive | None, Meta(title="attention score scalar")] = None
    score_cap: Annotated[Positive | None, Meta(title="attention soft cap")] = None
    rope: Annotated[Rope | None, Meta(title="use of RoPE")] = None
    relative: Annotated[RelativeBias | None, Meta(title="use of a relative bias")] = None

    @property
    def q_size(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_size


class FeedForward(Block, frozen=True, kw_only=True):
    ffn: Annotated[Size, Meta(title="MLP size")]  # of one branch, if it is gated
    activation: Activation = "silu"
    gated: Annotated[bool, Meta(title="gated MLP")] = True
    mlp_bias: Annotated[bool, Meta(title="MLP bias")] = False


class Mlp(FeedForward, frozen=True, kw_only=True, tag="mlp"):
    """One MLP for every token."""


class Experts(FeedForward, frozen=True, kw_only=True, tag="experts"):
    """Many MLPs, of which a router chooses a few for each token."""

    experts: Annotated[Size, Meta(title="expert count")]
    top_k: Annotated[Size, Meta(title="experts per token")]
    # The chosen experts' weights sum to 1.
    renormalised: Annotated[bool, Meta(title="renormalisation of expert weights")] = True


class Layer(Struct, frozen=True, kw_only=True):
    """Each part reads the residual stream through a norm, and adds its output to it."""

    mixer: Attention | None  # what carries information between tokens
    feed_forward: Annotated[Mlp | Experts | None, Meta(title="feed-forward part")]
    post_norms: Annotated[bool, Meta(title="norms after attention and the MLP")] = False
    residual_multiplier: Positive = 1.0  # of each part's output


class ModelSpec(Struct, frozen=True, kw_only=True, dict=True):
    """One stack of layers. Every fact is an attribute too: `spec.kv_heads`, or `spec.window` by layer."""

    layer_specs: tuple[Layer, ...]
    hidden: Annotated[Size, Meta(title="hidden size")]
    vocab: Annotated[Size, Meta(title="vocabulary size")]
    context: Annotated[Size, Meta(title="context length")]
    stack: Literal["causal", "encoder", "decoder"] = "causal"  # the last two are T5's

    positions: Annotated[Literal["rope", "learned", "relative"], Meta(title="position embedding")] = "rope"
    scaled_embedding: Annotated[bool, Meta(title="embedding scaling")] = False  # by sqrt(hidden)
    embedding_multiplier: Positive = 1.0

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: Annotated[Positive, Meta(title="norm epsilon")] = 1e-5

    tied: Annotated[bool, Meta(title="tying of the head")] = False
    head_bias: bool = False
    logit_divisor: Positive = 1.0
    logit_cap: Annotated[Positive | None, Meta(title="logit soft cap")] = None

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def dense(self) -> bool:
        return not any(isinstance(layer.feed_forward, Experts) for layer in self.layer_specs)

    @property
    def norm_bias(self) -> bool:
        return self.norm == "layer"

    @cached_property
    def facts(self) -> Facts:
        return facts_of_layers(self.layer_specs) | flattened(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self.facts:
            raise AttributeError(f"a ModelSpec has no fact {name!r}")
        return self.facts[name]
