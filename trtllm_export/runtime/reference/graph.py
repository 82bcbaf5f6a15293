"""The graph that TensorRT-LLM builds from a config.json, with upstream's defaults for absent keys.

The mapping tables play no part here, so that a wrong table cannot hide itself.
"""

import math
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError, listing
from trtllm_export.base.options import DtypeName
from trtllm_export.model.facts import build_spec
from trtllm_export.model.flattening import by_layer
from trtllm_export.model.rope_scaling import ScalingKeys, longrope_attention_factor, read_trtllm_scaling
from trtllm_export.model.spec import LongRopeScaling, ModelSpec, RopeScaling
from trtllm_export.model.split_sizes import SplitSizes
from trtllm_export.quant.declared import Quantization
from trtllm_export.runtime.reference.config import GraphConfig
from trtllm_export.sources.trtllm.config import NEUTRAL_KEYS
from trtllm_export.storage.documents import typed

STORED_AS_CODES = ("FP8", "NVFP4", "W4A16_AWQ")  # the build rounds the other algorithms' weights itself
QK_NORM_EPS = 1e-5  # fixed upstream, whatever norm_epsilon says

_CLASSES = {
    **dict.fromkeys(["LlamaForCausalLM", "MistralForCausalLM", "MixtralForCausalLM"], "llama"),
    **dict.fromkeys(["Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"], "qwen"),
    **dict.fromkeys(["GemmaForCausalLM", "Gemma2ForCausalLM", "Gemma3ForCausalLM"], "gemma"),
    **dict.fromkeys(["GPTForCausalLM", "GPT2LMHeadModel", "GPTBigCodeForCausalLM"], "gpt"),
    **dict.fromkeys(["Starcoder2ForCausalLM", "NemotronForCausalLM"], "gpt"),
    **dict.fromkeys(["ChatGLMModel", "ChatGLMForCausalLM"], "chatglm"),
    **dict.fromkeys(["EncoderModel", "DecoderModel"], "t5"),
    "Phi3ForCausalLM": "phi3",
    "BaichuanForCausalLM": "baichuan",
}
_POSITIONS = {
    "gpt": ["learned_absolute", "rope_gpt_neox", "rope_gptj"],
    "chatglm": ["rope_gptj"],
    "phi3": ["rope_gpt_neox", "long_rope"],
}
_PLAIN = {
    **dict.fromkeys(["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"),
    "silu": "silu",
    "relu": "relu",
    "squared-relu": "relu2",
}
_GATED = {"swiglu": "silu", "fast-swiglu": "silu", "geglu": "gelu_tanh"}
_SCALING_DEFAULTS: dict[str, dict[str, Any]] = {
    "linear": {"factor": 1.0},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "yarn": {"factor": 1.0, "original_max_position_embeddings": 4096},
}


@dataclass(frozen=True)
class Graph:
    """The mathematics, and how the rank files lay it out."""

    spec: ModelSpec
    local_layers: tuple[int, ...]  # Gemma 3's, which have a table of rotations of their own
    dtype: DtypeName
    tp: int
    pp: int
    ep: int
    embedding_axis: int | None  # along which ranks share the embedding tables; None when each has a copy
    fused_mlp: bool
    quantization: Quantization
    table_per_layer: bool  # of the relative bias
    start_token: int | None

    @property
    def stored_quantization(self) -> Quantization | None:
        """If the rank files hold codes and scales."""
        return self.quantization if self.quantization.quant_algo in STORED_AS_CODES else None

    def place(self, layer: int) -> tuple[int, int]:
        """A layer's pipeline stage, and its number there. The first stages take the remainder."""
        share, extra = divmod(self.spec.layers, self.pp)
        if layer < extra * (share + 1):
            return divmod(layer, share + 1)
        return divmod(layer - extra, share)


def read_graph(config: dict[str, Any], label: object) -> Graph:
    return _GraphReader(config, label).graph()


def expect(label: object, key: str, found: object, known: Any) -> None:
    if found not in known:
        runs = listing("null" if value is None else value for value in known)
        raise ExportError(f"{label} cannot be run: {key} is {found}", f"For this model the runtime knows {runs}.")


def check_cache_and_head(label: object, quantization: Quantization) -> None:
    expect(label, "kv_cache_quant_algo", quantization.kv_cache_quant_algo, [None, "FP8"])
    expect(label, "the quantisation of lm_head (see exclude_modules)", quantization.of("lm_head").quant_algo, [None])


def _read_quantization(label: object, quantization: Quantization) -> Quantization:
    expect(label, "quant_algo", quantization.quant_algo, [None, *STORED_AS_CODES, "W8A16", "W4A16"])
    check_cache_and_head(label, quantization)
    return quantization


def _read_rope_scaling(label: object, config: GraphConfig) -> RopeScaling | None:
    if not (section := config.rotary_scaling):
        return None
    kind = str(config.scaling_kind)
    expect(label, "the kind of RoPE scaling", kind, list(_SCALING_DEFAULTS))
    keys = _SCALING_DEFAULTS[kind] | {key: value for key, value in section.items() if value is not None}
    typed(keys, ScalingKeys, f"{label} has an invalid rotary_scaling")
    return read_trtllm_scaling(keys | {"rope_type": kind}, config.max_position_embeddings)


class _GraphReader:
    """Each of upstream's model classes has a method that gives the spec's fields where it departs from the rest."""

    def __init__(self, config: dict[str, Any], label: object) -> None:
        self.label = label
        self.config = c = typed(config, GraphConfig, f"{label} is not a valid TensorRT-LLM config")
        self.head_size = c.head_width
        limits.check_limit(label, c.num_hidden_layers, limits.LAYERS, "layers")
        expect(label, "architecture", c.architecture, list(_CLASSES))
        for key, neutral in NEUTRAL_KEYS.items():
            if config.get(key) is not None:
                expect(label, key, config[key], [neutral])

    def graph(self) -> Graph:
        c, kind = self.config, _CLASSES[self.config.architecture]
        fields = self._common(kind) | getattr(self, f"_{kind}")()
        fused = kind in ("phi3", "chatglm") or bool(fields.get("experts"))
        names = {"swiglu": "silu"} if fused else _PLAIN | _GATED if kind == "gpt" else _PLAIN
        expect(self.label, "hidden_act", c.hidden_act, list(names))
        fields["window"] = by_layer(islice(cycle(c.windows), c.num_hidden_layers)) if c.windows else None
        spec = build_spec(fields | {"activation": names[c.hidden_act]}, self.label)

        mapping = c.mapping
        tp, pp = mapping.tp_size, mapping.pp_size
        ep = mapping.moe_ep_size if mapping.moe_ep_size > 0 else tp // mapping.moe_tp_size
        ep = max(ep, 1) if spec.experts else 1
        expect(self.label, "mapping.world_size", mapping.world_size, [tp * pp])
        self._check_split(spec, tp, pp, ep)
        sharded = tp > 1 if kind == "gemma" else c.use_parallel_embedding
        return Graph(
            spec=spec,
            local_layers=self._local_layers(),
            dtype=c.dtype,
            tp=tp,
            pp=pp,
            ep=ep,
            embedding_axis=c.embedding_sharding_dim if sharded else None,
            fused_mlp=fused,
            quantization=_read_quantization(self.label, c.quantization),
            table_per_layer=spec.stack == "encoder" or c.use_implicit_relative_attention,
            start_token=c.decoder_start_token_id,
        )

    def _local_layers(self) -> tuple[int, ...]:
        c = self.config
        if c.architecture != "Gemma3ForCausalLM":
            return ()
        period = self._required("_sliding_window_pattern", c.window_pattern)
        return tuple(layer for layer in range(c.num_hidden_layers) if (layer + 1) % period)

    def _check_split(self, spec: ModelSpec, tp: int, pp: int, ep: int) -> None:
        if SplitSizes(spec.heads, spec.kv_heads, spec.ffn).problem(tp, ep) or spec.experts % ep or pp > spec.layers:
            raise ExportError(
                f"{self.label} has a mapping that does not divide the model",
                f"TP {tp}, PP {pp} and EP {ep} cannot share {spec.heads} heads, {spec.kv_heads} key/value heads, "
                f"{spec.layers} layers and an MLP of {spec.ffn}. Convert the model again.",
            )

    def _required(self, key: str, value: Any) -> Any:
        if not value:
            raise ExportError(f"{self.label} lacks {key}", f"{self.config.architecture} has no default for it.")
        return value

    def _common(self, kind: str) -> dict[str, Any]:
        c = self.config
        if kind != "t5":
            known = _POSITIONS.get(kind, ["rope_gpt_neox"])
            expect(self.label, "position_embedding_type", c.position_embedding_type, known)
        if kind not in ("gpt", "phi3", "chatglm"):  # elsewhere it would shrink the table but not the layers
            expect(self.label, "rotary_pct", c.rotary_pct, [None, 1])
        if kind not in ("llama", "qwen"):
            expect(self.label, "moe.num_experts", c.moe.num_experts if c.moe else 0, [0])
        return {
            "layers": c.num_hidden_layers,
            "hidden": c.hidden_size,
            "heads": c.num_attention_heads,
            "kv_heads": c.kv_heads,
            "head_size": self.head_size,
            "ffn": c.intermediate_size or 4 * c.hidden_size,
            "vocab": c.vocab_size,
            "context": c.max_position_embeddings,
            "norm_eps": c.norm_epsilon,
            "positions": "rope" if "rope" in c.position_embedding_type else "learned",
            "rope_base": c.rotary_base,
            "rope_share": c.rotary_pct or 1.0,
            "rope_interleaved": c.position_embedding_type == "rope_gptj",
            "rope_scaling": _read_rope_scaling(self.label, c),
        }

    def _experts(self) -> dict[str, Any]:
        moe = self.config.moe
        if not moe or not moe.num_experts:
            return {}
        limits.check_limit(self.label, moe.num_experts, limits.EXPERTS, "experts")
        expect(self.label, "moe.normalization_mode", moe.normalization_mode, [0, 1])
        expect(self.label, "moe.top_k", moe.top_k, range(1, moe.num_experts + 1))
        expect(self.label, "moe.shared_expert_intermediate_size", moe.shared_expert_intermediate_size, [0])
        expect(self.label, "mlp_bias", self.config.mlp_bias, [False])
        return {"experts": moe.num_experts, "top_k": moe.top_k, "renormalised": moe.normalization_mode == 1}

    def _llama(self) -> dict[str, Any]:
        bias = bool(self.config.attn_bias)
        return {"qkv_bias": bias, "out_bias": bias, "mlp_bias": self.config.mlp_bias, **self._experts()}

    def _qwen(self) -> dict[str, Any]:
        c = self.config
        expect(self.label, "qwen_type", c.qwen_type, ["qwen2", "qwen3", "qwen3_moe"])
        fields = {"qkv_bias": c.attn_bias is not False, "qk_norm": c.qwen_type != "qwen2", "mlp_bias": c.mlp_bias}
        if c.qwen_type != "qwen3_moe":
            return fields
        experts: dict[str, Any] = self._required("moe", self._experts())
        return fields | experts | {"ffn": self._required("moe_intermediate_size", c.moe_intermediate_size)}

    def _gemma(self) -> dict[str, Any]:
        c = self.config
        fields = self._llama() | {"scaled_embedding": True}
        if c.architecture == "GemmaForCausalLM":
            return fields
        fields["post_norms"] = True
        fields["score_scalar"] = self._required("query_pre_attn_scalar", c.query_pre_attn_scalar)
        fields["logit_cap"] = c.final_logit_softcapping or None
        if c.architecture == "Gemma2ForCausalLM":
            return fields | {"score_cap": c.attn_logit_softcapping or None}
        local_base = self._required("rope_local_base_freq", c.rope_local_base_freq)
        scaling, local = _read_rope_scaling(self.label, c), self._local_layers()
        layers = range(c.num_hidden_layers)
        return fields | {
            "qk_norm": True,
            "rope_base": by_layer(local_base if layer in local else c.rotary_base for layer in layers),
            "rope_scaling": by_layer(None if layer in local else scaling for layer in layers),
        }

    def _gpt(self) -> dict[str, Any]:
        c = self.config
        expect(self.label, "qk_layernorm", c.qk_layernorm, [False])
        scaled = math.isclose(c.embedding_scale or 1, math.sqrt(c.hidden_size), rel_tol=1e-6)
        if not scaled:
            expect(self.label, "embedding_scale", c.embedding_scale, [None, 1, math.sqrt(c.hidden_size)])
        divisor = c.q_scaling * (c.num_hidden_layers if c.apply_query_key_layer_scaling else 1)
        return {
            **dict.fromkeys(["qkv_bias", "out_bias", "mlp_bias"], c.bias),
            "norm": "layer",
            "gated": c.hidden_act in _GATED,
            "scaled_embedding": scaled,
            "score_scalar": self.head_size * divisor**2,
        }

    def _derived_head_size(self) -> dict[str, Any]:
        c = self.config
        expect(self.label, "head_size", self.head_size, [c.hidden_size // c.num_attention_heads])
        return {}

    def _baichuan(self) -> dict[str, Any]:
        return self._derived_head_size()

    def _phi3(self) -> dict[str, Any]:
        c = self.config
        fields = self._derived_head_size() | {"rope_share": self._required("rotary_pct", c.rotary_pct)}
        if c.position_embedding_type != "long_rope":
            expect(self.label, "longrope_scaling_short_factors", c.longrope_scaling_short_factors, [None])
            return fields
        original = self._required("original_max_position_embeddings", c.original_max_position_embeddings)
        scaling = LongRopeScaling(
            self._required("longrope_scaling_short_factors", c.longrope_scaling_short_factors),
            self._required("longrope_scaling_long_factors", c.longrope_scaling_long_factors),
            original,
            longrope_attention_factor(c.max_position_embeddings / original, original),
        )
        return fields | {"rope_scaling": scaling}

    def _chatglm(self) -> dict[str, Any]:
        c = self.config
        expect(self.label, "chatglm_version", c.chatglm_version, ["chatglm2", "chatglm3", "glm4"])
        expect(self.label, "apply_query_key_layer_scaling", c.apply_query_key_layer_scaling, [False])
        return self._derived_head_size() | {
            "norm": "rms" if c.rmsnorm else "layer",
            "rope_share": c.rotary_pct or 0.5,
            "qkv_bias": c.add_qkv_bias,
            "out_bias": c.add_bias_linear,
            "mlp_bias": c.add_bias_linear,
        }

    def _t5(self) -> dict[str, Any]:
        c, decoder = self.config, self.config.architecture == "DecoderModel"
        expect(self.label, "has_model_final_layernorm", c.has_model_final_layernorm, [True])
        expect(self.label, "layernorm_type", c.layernorm_type, [0, 1])
        expect(self.label, "mlp_type", c.mlp_type, [0, 1])
        expect(self.label, "has_position_embedding", c.has_position_embedding, [not c.relative_attention])
        return {
            "stack": "decoder" if decoder else "encoder",
            "kv_heads": c.num_attention_heads,
            "norm": "rms" if c.layernorm_type else "layer",
            "gated": c.mlp_type == 1,
            "qkv_bias": c.has_attention_qkvo_bias,
            "out_bias": c.has_attention_qkvo_bias,
            "mlp_bias": c.has_mlp_bias,
            "head_bias": decoder and c.has_lm_head_bias,
            "logit_divisor": math.sqrt(c.hidden_size) if decoder and c.rescale_before_lm_head else 1.0,
            "scaled_embedding": c.has_embedding_scale,
            "score_scalar": self.head_size * c.q_scaling**2,
            "positions": "relative" if c.relative_attention else "learned",
            "relative_buckets": self._required("num_buckets", c.num_buckets) if c.relative_attention else 0,
            "relative_distance": self._required("max_distance", c.max_distance) if c.relative_attention else 0,
        }
