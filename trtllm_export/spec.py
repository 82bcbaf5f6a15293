"""One frozen description of a model's mathematics, free of any format's names and storage conventions."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Size = Annotated[int, Meta(gt=0, lt=1 << 40)]
Count = Annotated[int, Meta(ge=0, lt=1 << 40)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]


class RopeScaling(Struct, frozen=True):
    """Linear scaling divides positions by `factor`; Llama 3 scaling does so for low frequencies only."""

    kind: Literal["linear", "llama3"]
    factor: Positive
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_context: Size = 8192


class ModelSpec(Struct, frozen=True, kw_only=True):
    """One stack of layers. Defaults are the plain case: a target must express every field that departs from them."""

    layers: Size
    hidden: Size
    heads: Size
    kv_heads: Size
    head_size: Size
    ffn: Size  # one branch when gated; one expert's when there are experts
    vocab: Size
    context: Size
    tied: bool = False

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: Positive = 1e-5
    qk_norm: bool = False
    post_norms: bool = False  # on the outputs of attention and the MLP

    activation: Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"] = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False  # of the attention output
    mlp_bias: bool = False
    head_bias: bool = False

    positions: Literal["rope", "learned", "relative"] = "rope"
    rope_base: Positive = 10000.0
    rope_share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    rope_interleaved: bool = False
    rope_scaling: RopeScaling | None = None
    local_rope_base: Positive | None = None  # windowed layers rotate with this base, and unscaled

    window: Size | None = None  # tokens seen, the current one included
    global_every: Size | None = None  # layers n - 1, 2n - 1, ... ignore the window

    scaled_embedding: bool = False  # by sqrt(hidden)
    score_scalar: Positive | None = None  # scores are divided by its root; None stands for head_size
    score_cap: Positive | None = None
    logit_cap: Positive | None = None

    experts: Count = 0
    top_k: Count = 0
    renormalised: bool = True  # the chosen experts' weights sum to 1

    stack: Literal["causal", "encoder", "decoder"] = "causal"  # the last two are T5's
    relative_buckets: Count = 0
    relative_distance: Count = 0
    relative_by_layer: bool = False  # the relative bias is multiplied by the layer's number, from 1

    def window_of(self, layer: int) -> int | None:
        return None if self.global_every and (layer + 1) % self.global_every == 0 else self.window

    @property
    def q_size(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def dense(self) -> bool:
        return not self.experts

    @property
    def norm_bias(self) -> bool:
        return self.norm == "layer"


# What NeMo calls each field, for messages. Fields that are absent here have no single counterpart.
NEMO_FIELDS = {
    "layers": "num_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_query_groups",
    "head_size": "kv_channels",
    "ffn": "ffn_hidden_size",
    "q_size": "num_attention_heads * kv_channels",
    "kv_size": "num_query_groups * kv_channels",
    "norm": "normalization",
    "norm_eps": "layernorm_epsilon",
    "qk_norm": "qk_layernorm",
    "positions": "position_embedding_type",
    "rope_base": "rotary_base",
    "rope_share": "rotary_percent",
    "rope_interleaved": "rotary_interleaved",
    "window": "window_size",
    "scaled_embedding": "apply_embedding_scaling",
    "score_scalar": "softmax_scale",
    "score_cap": "attn_logit_softcapping",
    "logit_cap": "final_logit_softcapping",
    "experts": "num_moe_experts",
    "top_k": "moe_router_topk",
    "renormalised": "moe_router_pre_softmax",
}


def describe_field(spec: ModelSpec, name: str) -> str:
    """'rope_share = 0.5 (see rotary_percent)'."""
    return f"{name} = {getattr(spec, name)}" + (f" (see {NEMO_FIELDS[name]})" if name in NEMO_FIELDS else "")
