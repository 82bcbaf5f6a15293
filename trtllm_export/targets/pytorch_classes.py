"""The model classes of TensorRT-LLM's PyTorch backend, as its source has them in tensorrt_llm/_torch/models."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trtllm_export.targets.pytorch_layers import gpt_oss_assumptions, qwen3_next_assumptions

# The two states of the source that were read. What changed between them is taken to have changed at the second.
EARLY_1_3, LATE_1_3 = "1.3.0rc3", "1.3.0rc29"


@dataclass(frozen=True)
class BackendClass:
    """Where a class departs from transformers' class of the same name."""

    # Keys that it never reads, each with the values for which it is right all the same.
    fixed: dict[str, tuple[Any, ...]]
    needs: dict[str, Any] = field(default_factory=dict)  # keys that it reads and transformers does not supply
    defaults: dict[str, Any] = field(default_factory=dict)  # transformers' own, for the keys that are judged
    has_window: bool = False  # transformers' class applies sliding_window...
    window_since: str | None = None  # ...and so does this one, from that release on
    scalings: tuple[str, ...] = ("linear", "llama3", "dynamic", "yarn")
    qkv_bias: str | None = None  # the key that gives K and V a bias
    splits_embedding: bool = True
    repeats_kv_heads: bool = True  # when there are more ranks than KV heads
    requires: tuple[str, ...] = ()  # keys that it cannot load without, and that have no usual value
    assumptions: Callable[[Mapping[str, Any]], Iterable[str]] = lambda fields: ()
    own_yarn: bool = False  # its kernel takes YaRN's table of angles as the backend lays it out
    reads_rope: bool = True  # with the code that the classes share
    has_pipeline: bool = True
    tp_sizes: tuple[int, ...] = ()  # if it takes only these
    # Further keys that the ranks must divide, each with the letter that a hybrid's pattern has if it is used.
    divided: dict[str, str | None] = field(default_factory=dict)


ALWAYS = "0.0"
_WHOLE_HEAD = {
    "partial_rotary_factor": (None, 1),
    "rotary_pct": (None, 1),
}  # here it is transformers that reads neither
_LLAMA = _WHOLE_HEAD | {"hidden_act": ("silu", "swish")}
_EXPERTS_THROUGHOUT: dict[str, tuple[Any, ...]] = {"decoder_sparse_step": (1,), "mlp_only_layers": (None, [])}
_GELU = ("gelu_pytorch_tanh", "gelu", "gelu_new", "gelu_fast")  # they differ by less than 16-bit rounding
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_position_embeddings": 32768}
_QWEN2 = _QWEN | {"qkv_bias": True}
_RENORMALISED = {"norm_topk_prob": (True,)}
_NO_BIAS = {"attention_bias": (None, False), "mlp_bias": (None, False)}

# Qwen's classes look for YaRN's name in a way that never finds it, and raise an error on any other scaling.
JUDGED = {
    "LlamaForCausalLM": BackendClass(_LLAMA, qkv_bias="attention_bias"),
    "MistralForCausalLM": BackendClass(
        _LLAMA,
        defaults={"sliding_window": 4096, "max_position_embeddings": 131072},
        has_window=True,
        window_since=LATE_1_3,
    ),
    "MixtralForCausalLM": BackendClass(
        _LLAMA,
        defaults={"rope_theta": 1e6, "max_position_embeddings": 131072},
        has_window=True,
        window_since=LATE_1_3,
        splits_embedding=False,
    ),
    "Qwen2ForCausalLM": BackendClass(_LLAMA, defaults=_QWEN2, has_window=True, scalings=(), qkv_bias="qkv_bias"),
    "Qwen2MoeForCausalLM": BackendClass(
        _LLAMA | _EXPERTS_THROUGHOUT | {"norm_topk_prob": (False,), "qkv_bias": (True,)},
        defaults=_QWEN2,
        has_window=True,
        scalings=(),
        qkv_bias="qkv_bias",
    ),
    "Qwen3ForCausalLM": BackendClass(_LLAMA, defaults=_QWEN, has_window=True, scalings=(), qkv_bias="attention_bias"),
    "Qwen3MoeForCausalLM": BackendClass(
        _LLAMA | _EXPERTS_THROUGHOUT | {"norm_topk_prob": (True,)},
        defaults=_QWEN | {"norm_topk_prob": False},
        has_window=True,
        scalings=(),
        qkv_bias="attention_bias",
    ),
    "Gemma3ForCausalLM": BackendClass(
        _WHOLE_HEAD
        | {
            "hidden_activation": _GELU,
            "final_logit_softcapping": (None,),
            "attn_logit_softcapping": (None,),
            "attention_bias": (False,),
            "use_bidirectional_attention": (None, False),
        },
        defaults={"rope_theta": 1e6, "max_position_embeddings": 131072},
    ),
    "Phi3ForCausalLM": BackendClass(
        {"hidden_act": _LLAMA["hidden_act"], "attention_bias": (False,)},
        needs={"attention_bias": False},
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        has_window=True,
        scalings=("longrope",),
        repeats_kv_heads=False,
    ),
    "Starcoder2ForCausalLM": BackendClass(
        _WHOLE_HEAD | {"hidden_act": _GELU, "mlp_type": ("default",)},
        needs={"mlp_type": "default"},
        defaults={"use_bias": True, "max_position_embeddings": 4096},
        has_window=True,
        window_since=ALWAYS,
        qkv_bias="use_bias",
    ),
    "NemotronForCausalLM": BackendClass(
        {"hidden_act": ("relu2",)},
        defaults={"partial_rotary_factor": 0.5, "max_position_embeddings": 4096},
        qkv_bias="attention_bias",
        splits_embedding=False,
    ),
    "SeedOssForCausalLM": BackendClass(
        _LLAMA,
        defaults={"attention_bias": True, "max_position_embeddings": 524288},
        scalings=("default", "linear", "llama3", "dynamic", "yarn"),
        qkv_bias="attention_bias",
    ),
    # Only EARLY_1_3 was read for the rest.
    "DeepseekV3ForCausalLM": BackendClass(
        _LLAMA | _RENORMALISED | _NO_BIAS | {"rope_interleave": (True,), "moe_layer_freq": (1,)},
        needs={"moe_layer_freq": 1},
        defaults={"max_position_embeddings": 4096},
        scalings=("yarn",),
        own_yarn=True,
        splits_embedding=False,
    ),
    "Glm4MoeForCausalLM": BackendClass(
        _RENORMALISED | {"hidden_act": _LLAMA["hidden_act"]},
        defaults={"partial_rotary_factor": 0.5, "max_position_embeddings": 131072},
        scalings=(),
        qkv_bias="attention_bias",
        splits_embedding=False,
    ),
    # It rounds the ends of YaRN's ramp, which the published model does not. NVIDIA serves that model so.
    "GptOssForCausalLM": BackendClass(
        _WHOLE_HEAD
        | {
            "swiglu_limit": (7.0,),
            "swiglu_alpha": (1.702,),
            "attention_bias": (True,),
            "tie_word_embeddings": (False,),
        },
        defaults={"rope_theta": 150000.0, "max_position_embeddings": 131072},
        assumptions=gpt_oss_assumptions,
        reads_rope=False,
        repeats_kv_heads=False,
        has_pipeline=False,
    ),
    # Its config class has no defaults.
    "NemotronHForCausalLM": BackendClass(
        _RENORMALISED
        | {"mlp_hidden_act": ("relu2",), "mamba_hidden_act": _LLAMA["hidden_act"], "use_conv_bias": (True,)}
        | {"use_bias": (False,), "mamba_proj_bias": (False,), "n_shared_experts": (1,)},
        needs={"attention_bias": False, "tie_word_embeddings": False, "chunk_size": 128},
        requires=("hybrid_override_pattern", "num_hidden_layers"),
        reads_rope=False,
        tp_sizes=(1, 2, 4, 8),
        divided={"n_groups": "M", "intermediate_size": "-", "moe_shared_expert_intermediate_size": "E"},
    ),
    "Qwen3NextForCausalLM": BackendClass(
        _RENORMALISED | _EXPERTS_THROUGHOUT | {"hidden_act": _LLAMA["hidden_act"]},
        defaults={"partial_rotary_factor": 0.25, "max_position_embeddings": 32768},
        scalings=(),
        qkv_bias="attention_bias",
        assumptions=qwen3_next_assumptions,
        divided=dict.fromkeys(["linear_num_key_heads", "shared_expert_intermediate_size"]),
    ),
    "DeciLMForCausalLM": BackendClass(
        _LLAMA | _NO_BIAS, requires=("block_configs",), splits_embedding=False, repeats_kv_heads=False
    ),
}

# The other generating classes, whose settings are left to the backend. A name is matched by how it begins.
OTHERS = (
    *("DeepseekV32", "Exaone4For", "ExaoneMoEFor", "Gemma3ForConditional"),
    *("HCXVision", "HunYuanDenseV1", "HunYuanMoEV1", "Llama4ForConditional", "LlavaLlama", "LlavaNextFor"),
    *("MiniMaxM2", "Mistral3For", "MistralLarge3", "MllamaForConditional", "NemotronH_", "Phi4MM", "PixtralFor"),
    *("Qwen2VL", "Qwen2_5_VL", "Qwen3VL"),
)
OTHERS_AFTER_EARLY_1_3 = (
    *("Afmoe", "BartForConditional", "Cohere2For", "Cosmos3", "DeepseekV4", "Exaone4_5", "Gemma4", "GlmMoeDsa"),
    *("KimiK25", "KimiK3", "KimiLinear", "Laguna", "MBartForConditional", "MiniCPMV4_6", "MiniMaxM3", "Qwen3_5"),
    *("Qwen4Exp", "Step3p5", "Step3p7", "T5ForConditional", "WhisperForConditional"),
)
