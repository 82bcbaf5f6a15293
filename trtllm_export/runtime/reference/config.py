"""The further keys of a TensorRT-LLM config.json, which only the mathematics needs, with upstream's defaults."""

from typing import Literal

from msgspec import Struct, field

from trtllm_export.base.options import DtypeName
from trtllm_export.model.spec import Count, Positive, Size
from trtllm_export.sources.trtllm.config import ModelConfig


class _Experts(Struct):
    num_experts: Count = 0
    top_k: Count = 0
    normalization_mode: int | None = 1
    shared_expert_intermediate_size: Count = 0


class GraphConfig(ModelConfig, kw_only=True):
    dtype: DtypeName
    max_position_embeddings: Size
    hidden_act: str = "gelu"
    norm_epsilon: Positive = 1e-5
    rotary_base: Positive = 10000.0
    rotary_pct: Positive | None = None
    embedding_sharding_dim: Literal[0, 1] = 0
    moe: _Experts | None = None

    attn_bias: bool | None = None
    mlp_bias: bool = False
    qwen_type: str | None = None
    moe_intermediate_size: Count | None = None

    query_pre_attn_scalar: Positive | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    rope_local_base_freq: Positive | None = None
    window_pattern: Size | None = field(default=None, name="_sliding_window_pattern")

    original_max_position_embeddings: Size | None = None
    longrope_scaling_short_factors: tuple[Positive, ...] | None = None
    longrope_scaling_long_factors: tuple[Positive, ...] | None = None

    bias: bool = True
    q_scaling: Positive = 1.0
    embedding_scale: Positive | None = None
    apply_query_key_layer_scaling: bool = False
    qk_layernorm: bool = False

    chatglm_version: str = "chatglm3"
    add_qkv_bias: bool = True
    add_bias_linear: bool = False
    rmsnorm: bool = True

    has_position_embedding: bool = False
    has_embedding_scale: bool = False
    has_attention_qkvo_bias: bool = False
    has_mlp_bias: bool = False
    has_lm_head_bias: bool = False
    rescale_before_lm_head: bool = False
    has_model_final_layernorm: bool = False
    layernorm_type: int = 0
    mlp_type: int = 0
    relative_attention: bool = False
    use_implicit_relative_attention: bool = False
    num_buckets: Count | None = None
    max_distance: Count | None = None
