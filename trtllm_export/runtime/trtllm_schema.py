"""The keys of a TensorRT-LLM config.json that bear on the mathematics, with upstream's defaults."""

from fnmatch import fnmatchcase
from typing import Any, Literal

from msgspec import Struct, field

from trtllm_export.engine.config import Quantization as QuantizationKeys
from trtllm_export.engine.config import RuntimeDefaults
from trtllm_export.options import DtypeName
from trtllm_export.spec import Count, Positive, Size


class Mapping(Struct, frozen=True):
    world_size: Size = 1
    tp_size: Size = 1
    pp_size: Size = 1
    moe_tp_size: int = -1
    moe_ep_size: int = -1


class Quantization(QuantizationKeys, frozen=True):
    def __str__(self) -> str:
        cache = self.kv_cache_quant_algo and f"{self.kv_cache_quant_algo} KV cache"
        return " with ".join(filter(None, [self.quant_algo, cache]))

    def algorithm_of(self, module: str) -> str | None:
        patterns = ["lm_head"] if self.exclude_modules is None else self.exclude_modules
        excluded = any(fnmatchcase(module, name) or fnmatchcase(module, f"{name}.*") for name in patterns)
        return None if excluded else self.quant_algo


class _Experts(Struct):
    num_experts: Count = 0
    top_k: Count = 0
    normalization_mode: int | None = 1
    shared_expert_intermediate_size: Count = 0


class Config(Struct):
    architecture: str
    dtype: DtypeName
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    vocab_size: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_size: Size | None = None
    intermediate_size: Size | None = None
    hidden_act: str = "gelu"
    norm_epsilon: Positive = 1e-5
    position_embedding_type: str = "learned_absolute"
    rotary_base: Positive = 10000.0
    rotary_pct: Positive | None = None
    rotary_scaling: dict[str, Any] | None = None
    use_parallel_embedding: bool = False
    embedding_sharding_dim: Literal[0, 1] = 0
    mapping: Mapping | None = None
    quantization: Quantization | None = None
    moe: _Experts | None = None
    max_attention_window: list[Size] | None = None
    runtime_defaults: RuntimeDefaults | None = None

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
    has_model_final_layernorm: bool = False
    layernorm_type: int = 0
    mlp_type: int = 0
    relative_attention: bool = False
    use_implicit_relative_attention: bool = False
    num_buckets: Count | None = None
    max_distance: Count | None = None
    decoder_start_token_id: Count | None = None
