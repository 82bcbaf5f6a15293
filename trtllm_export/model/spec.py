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
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]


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
    qk_norm_spans_heads: Annotated[bool, Meta(title="QK norm over all heads")] = False
    # Of a norm without weights, on each head of Q and K.
    qk_l2_eps: Annotated[Positive | None, Meta(title="QK L2 norm's epsilon")] = None
    sinks: Annotated[bool, Meta(title="attention sinks")] = False  # a learned score for each head, with no value
    output_gate: Annotated[bool, Meta(title="attention output gate")] = False
    chunk: Annotated[Size | None, Meta(title="attention chunk")] = None  # a token sees only its own chunk
    # Queries are multiplied by 1 + temperature * log(1 + floor(length so far / temperature_period)).
    temperature: Annotated[Positive | None, Meta(title="attention temperature")] = None
    temperature_period: Size | None = None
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


class LatentAttention(Block, frozen=True, kw_only=True, tag="latent_attention"):
    """DeepSeek's: queries, and keys with values, each pass through a narrow, normalised vector."""

    heads: Annotated[Size, Meta(title="attention heads")]
    q_rank: Annotated[Size | None, Meta(title="query rank")] = None  # None: queries are projected in one step
    kv_rank: Annotated[Size, Meta(title="key/value rank")]
    nope_size: Annotated[Size, Meta(title="unrotated head size")]
    rotated_size: Annotated[Size, Meta(title="rotated head size")]  # all heads share this part of the key
    value_size: Annotated[Size, Meta(title="value head size")]
    latent_eps: Annotated[Positive, Meta(title="latent norms' epsilon")] = 1e-6
    # Scores are divided by its root. None stands for the size of a query head.
    score_scalar: Annotated[Positive | None, Meta(title="attention score scalar")] = None
    rope: Annotated[Rope | None, Meta(title="use of RoPE")] = None

    @property
    def q_size(self) -> int:
        return self.heads * (self.nope_size + self.rotated_size)

    @property
    def cached_size(self) -> int:
        return self.kv_rank + self.rotated_size

    @property
    def expanded_kv_size(self) -> int:
        return self.heads * (self.nope_size + self.value_size)


class Mamba(Block, frozen=True, kw_only=True, tag="mamba"):
    """Mamba-2."""

    prefix: ClassVar[str] = "mamba_"

    heads: Annotated[Size, Meta(title="Mamba heads")]
    head_size: Annotated[Size, Meta(title="Mamba head size")]
    state: Annotated[Size, Meta(title="Mamba state size")]
    groups: Annotated[Size, Meta(title="Mamba groups")]
    kernel: Annotated[Size, Meta(title="Mamba kernel width")] = 4
    conv_bias: Annotated[bool, Meta(title="Mamba convolution's bias")] = True
    norm_eps: Annotated[Positive, Meta(title="Mamba norm's epsilon")] = 1e-5


class DeltaRule(Block, frozen=True, kw_only=True, tag="delta_rule"):
    """Linear attention by the gated delta rule."""

    prefix: ClassVar[str] = "delta_"

    key_heads: Size
    value_heads: Size
    key_size: Size  # of a head
    value_size: Size
    kernel: Size = 4


class LinearMixer(Block, frozen=True, kw_only=True, tag="linear_mixer"):
    """One square matrix, which a search of architectures left in the place of attention."""


class LinearFeedForward(Block, frozen=True, kw_only=True, tag="linear_feed_forward"):
    """One square matrix in the place of an MLP."""


class FeedForward(Block, frozen=True, kw_only=True):
    ffn: Annotated[Size, Meta(title="MLP size")]  # of one branch, if it is gated
    activation: Activation = "silu"
    gated: Annotated[bool, Meta(title="gated MLP")] = True
    mlp_bias: Annotated[bool, Meta(title="MLP bias")] = False
    # On the gate from above, and on the other branch both ways.
    clamp: Annotated[Positive | None, Meta(title="MLP clamp")] = None
    up_offset: Annotated[float, Meta(title="offset of the MLP's linear branch")] = 0.0


class Mlp(FeedForward, frozen=True, kw_only=True, tag="mlp"):
    """One MLP for every token."""


class Experts(FeedForward, frozen=True, kw_only=True, tag="experts"):
    """Many MLPs, of which a router chooses a few for each token."""

    experts: Annotated[Size, Meta(title="expert count")]
    top_k: Annotated[Size, Meta(title="experts per token")]
    # The chosen experts' weights sum to 1.
    renormalised: Annotated[bool, Meta(title="renormalisation of expert weights")] = True
    scoring: Annotated[Literal["softmax", "sigmoid"], Meta(title="router's scoring")] = "softmax"
    router_bias: bool = False
    choice_bias: Annotated[bool, Meta(title="bias on the choice of experts")] = False  # but not on their weights
    route_scale: Annotated[Positive, Meta(title="scale of expert weights")] = 1.0
    weights_input: Annotated[bool, Meta(title="weighting of the experts' input")] = False  # instead of their output
    # Experts are chosen only from the top groups. A group scores the sum of its best `group_best` experts.
    groups: Annotated[Size, Meta(title="groups of experts")] = 1
    top_groups: Annotated[Size, Meta(title="groups per token")] = 1
    group_best: Annotated[Size, Meta(title="experts that score a group")] = 2
    expert_input: Annotated[Size | None, Meta(title="latent size of the experts")] = None  # None: the hidden size
    shared_ffn: Annotated[Count, Meta(title="shared expert's size")] = 0
    shared_gate: Annotated[bool, Meta(title="shared expert's gate")] = False


class Layer(Struct, frozen=True, kw_only=True):
    """Each part reads the residual stream through a norm, and adds its output to it."""

    mixer: Attention | LatentAttention | Mamba | DeltaRule | LinearMixer | None  # the part that attention plays
    feed_forward: Annotated[Mlp | Experts | LinearFeedForward | None, Meta(title="feed-forward part")]
    post_norms: Annotated[bool, Meta(title="norms after attention and the MLP")] = False
    residual_multiplier: Positive = 1.0  # of each part's output


class ModelSpec(Struct, frozen=True, kw_only=True, dict=True):
    """One stack of layers. Every fact is an attribute too: `spec.kv_heads`, or `spec.window` by layer."""

    layer_specs: tuple[Layer, ...]
    hidden: Annotated[Size, Meta(title="hidden size")]
    vocab: Annotated[Size, Meta(title="vocabulary size")]
    context: Annotated[Size, Meta(title="context length")]
    stack: Literal["causal", "encoder", "decoder"] = "causal"  # the last two are T5's

    positions: Annotated[Literal["rope", "learned", "relative", "none"], Meta(title="position embedding")] = "rope"
    scaled_embedding: Annotated[bool, Meta(title="embedding scaling")] = False  # by sqrt(hidden)
    embedding_multiplier: Positive = 1.0

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: Annotated[Positive, Meta(title="norm epsilon")] = 1e-5

    tied: Annotated[bool, Meta(title="tying of the head")] = False
    head_bias: bool = False
    logit_divisor: Positive = 1.0
    logit_cap: Annotated[Positive | None, Meta(title="logit soft cap")] = None

    # Modules that guess further tokens, for speculative decoding. They do not change the logits.
    predictors: Annotated[Count, Meta(title="prediction modules")] = 0
    # For each layer of such a module, a layer of the model that it is like.
    predictor_layers: Annotated[tuple[int, ...], Meta(title="layers of a prediction module")] = (-1,)

    def layer_spec(self, layer: int) -> Layer:
        """The layers of prediction modules are numbered after the model's own."""
        if layer >= self.layers:
            layer = self.predictor_layers[(layer - self.layers) % len(self.predictor_layers)]
        return self.layer_specs[layer]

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
