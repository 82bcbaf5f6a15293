"""The fields of TensorRT-LLM's config.json that decide how an engine is built and run."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from trtllm_export.errors import ExportError
from trtllm_export.spec import Size

Fields = TypeVar("Fields")
STACKS = ("encoder", "decoder")  # T5's two folders, in checkpoints and engines alike
WEIGHT_BITS = {"W8A16": 8, "W4A16": 4}  # of the weight-only algorithms


class Mapping(Struct):
    tp_size: Size = 1
    pp_size: Size = 1
    world_size: Size = 1


class Quantization(Struct, frozen=True):
    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None
    exclude_modules: list[str] | None = None


class RuntimeDefaults(Struct):
    max_attention_window: list[Size] | None = None


class RotaryScaling(Struct):
    type: str | None = None
    rope_type: str | None = None  # its other spelling
    factor: float = 1.0


class ModelConfig(Struct):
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
    rotary_scaling: RotaryScaling | None = None
    use_parallel_embedding: bool = False
    decoder_start_token_id: int | None = None
    producer: dict[str, Any] | None = None
    mapping: Mapping = field(default_factory=Mapping)
    quantization: Quantization = field(default_factory=Quantization)
    max_attention_window: list[Size] | None = None
    runtime_defaults: RuntimeDefaults | None = None  # where 0.1.0 and some of upstream's converters put the windows

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden_size // self.num_attention_heads

    @property
    def scaling_kind(self) -> str | None:
        return (self.rotary_scaling.type or self.rotary_scaling.rope_type) if self.rotary_scaling else None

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


def typed(document: Any, fields: type[Fields], where: object) -> Fields:
    try:
        return msgspec.convert(document, fields)
    except msgspec.ValidationError as error:
        raise ExportError(f"{where} cannot be used", f"{error}. Correct it, or restore the original.") from error
