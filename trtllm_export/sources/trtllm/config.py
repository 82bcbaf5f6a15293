"""The fields of TensorRT-LLM's config.json that decide how an engine is built and run."""

from typing import Any

from msgspec import Struct, field

from trtllm_export.model.spec import Count, Size
from trtllm_export.quant.declared import Quantization

STACKS = ("encoder", "decoder")  # T5's two folders, in checkpoints and engines alike
WEIGHT_BITS = {"W8A16": 8, "W4A16": 4}  # of the weight-only algorithms
# Keys that change the graph in ways that neither the tables nor the runtime follow, each with its harmless value.
NEUTRAL_KEYS = {
    **dict.fromkeys(["residual_mlp", "fc_after_embed", "use_logn_attn", "inner_layernorm", "norm_before_bmm1"], False),
    **dict.fromkeys(["apply_residual_connection_post_layernorm", "has_embedding_layernorm"], False),
    **dict.fromkeys(["type_vocab_size", "layernorm_position", "layer_idx_offset"], False),
    **dict.fromkeys(["use_input_layernorm_in_first_layer", "use_last_layernorm", "residual_scaling"], True),
    **dict.fromkeys(["embedding_multiplier", "attention_multiplier", "residual_multiplier"], 1),
    "output_multiplier_scale": 1,
    "moe_shared_expert_intermediate_size": 0,
}


class Mapping(Struct):
    tp_size: Size = 1
    pp_size: Size = 1
    world_size: Size = 1
    moe_tp_size: int = -1
    moe_ep_size: int = -1


class RuntimeDefaults(Struct):
    max_attention_window: list[Size] | None = None


class ModelConfig(Struct, kw_only=True):
    architecture: str
    dtype: str
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    vocab_size: Size
    max_position_embeddings: Size | None = None
    num_key_value_heads: Size | None = None
    head_size: Size | None = None
    intermediate_size: Size | None = None
    logits_dtype: str = "float32"
    position_embedding_type: str = "learned_absolute"
    rotary_scaling: dict[str, Any] | None = None
    use_parallel_embedding: bool = False
    decoder_start_token_id: Count | None = None
    producer: dict[str, Any] | None = None
    mapping: Mapping = field(default_factory=Mapping)
    quantization: Quantization = field(default_factory=Quantization)
    max_attention_window: list[Size] | None = None
    runtime_defaults: RuntimeDefaults | None = None  # where 0.1.0 and some of upstream's converters put the windows

    def __post_init__(self) -> None:
        if not isinstance(self.scaling_factor, int | float):
            raise ValueError("rotary_scaling.factor is not a number")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden_size // self.num_attention_heads

    @property
    def scaling_kind(self) -> str | None:
        scaling = self.rotary_scaling or {}
        return scaling.get("type") or scaling.get("rope_type")

    @property
    def scaling_factor(self) -> float:
        factor: float = (self.rotary_scaling or {}).get("factor", 1.0)
        return factor

    @property
    def windows(self) -> list[int] | None:
        """Tokens that each layer sees; the list repeats over the layers."""
        return self.max_attention_window or (self.runtime_defaults or RuntimeDefaults()).max_attention_window

    @property
    def from_modelopt(self) -> bool:
        return (self.producer or {}).get("name") == "modelopt"


class BuildConfig(Struct):
    max_batch_size: Size
    max_input_len: Size
    max_seq_len: Size
    max_num_tokens: Size = 8192
    max_beam_width: Size = 1
    gather_context_logits: bool = False
    lora_config: dict[str, Any] = field(default_factory=dict)
