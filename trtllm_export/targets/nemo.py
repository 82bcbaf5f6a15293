"""The NeMo 1 archive: its config, and its tensors under Megatron-Core's names."""

from typing import Any

from trtllm_export.base.errors import listing
from trtllm_export.model.differences import describe_fact, differing_settings
from trtllm_export.model.facts import build_spec
from trtllm_export.model.flattening import ByLayer, Facts, by_layer, in_layers
from trtllm_export.model.spec import LinearScaling, Llama3Scaling, ModelSpec
from trtllm_export.model.stacks import Model
from trtllm_export.model.tables.matching import lost_literals, no_such_target, refuse_target
from trtllm_export.model.tables.slots import Slot
from trtllm_export.targets.plan import Plan, WeightFile
from trtllm_export.targets.tensors import planned_tensors, unsplit_entries

CONFIG_NAME = "model_config.yaml"
_PRECISIONS = {"bfloat16": "bf16", "float16": 16, "float32": 32}
_ACTIVATIONS = {  # by activation, and whether it is gated
    ("gelu", False): "gelu",
    ("gelu_tanh", False): "gelu",
    ("relu2", False): "squared-relu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu",
    ("silu", True): "swiglu",
    ("relu", True): "reglu",
}
# The settings that have a field of their own, which is the same for all layers.
_CARRIED = (
    *("layers", "hidden", "vocab", "context", "tied", "scaled_embedding", "norm", "norm_eps"),
    *("heads", "kv_heads", "head_size", "qk_norm", "rope_base", "rope_share", "rope_interleaved"),
    *("ffn", "gated", "mlp_bias", "experts", "top_k", "renormalised", "post_norms"),
)
_OF_GEMMA2 = ("score_scalar", "score_cap", "logit_cap")


def plan_nemo(plan: Plan, model: Model) -> None:
    require_nemo_form(model)
    stack = model.last_stack
    # Norms keep the source's convention, so that no weight is rounded on the way.
    zero_centered = stack.views[Slot("final_norm")].parts[0].arithmetic.shift == 1
    plan.documents[CONFIG_NAME] = _config(stack.spec, zero_centered) | {"precision": _PRECISIONS[plan.dtype]}
    tensors = planned_tensors(
        stack, unsplit_entries(stack, "mcore"), plan.dtype, format="mcore", zero_centered=zero_centered
    )
    if stack.spec.experts:  # Transformer Engine fuses a norm only into a dense MLP
        tensors = {name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."): it for name, it in tensors.items()}
    plan.files.append(WeightFile("model_weights", tensors))


def require_nemo_form(model: Model) -> None:
    """Refuses a model that the config would not bring back."""
    architecture, spec = model.last_stack.architecture, model.spec
    if spec.stack != "causal":
        cause = "T5 models are only read."
    elif not architecture.nemo:
        cause = no_such_target(architecture, "nemo")
    else:
        lost = differing_settings(spec, build_spec(_carried_settings(spec), model))
        lacking = [*(describe_fact(spec, name) for name in lost), *lost_literals(architecture, "nemo")]
        if not lacking:
            return
        cause = f"NeMo 1 cannot express {listing(lacking, 'and')}."
    raise refuse_target(architecture, "nemo", spec, model, cause)


def _carried_settings(spec: ModelSpec) -> Facts:
    """What `_config` states of the spec."""
    names = (*_CARRIED, *(_OF_GEMMA2 if spec.post_norms else ()))
    settings = {name: next(filter(None, in_layers(spec.facts[name], 1)), spec.facts[name]) for name in names}
    settings |= {"qkv_bias": spec.qkv_bias or spec.mlp_bias, "out_bias": spec.mlp_bias}
    settings["positions"] = "learned" if spec.positions == "learned" else "rope"
    is_known = (spec.activation, spec.gated) in _ACTIVATIONS
    settings["activation"] = spec.activation if is_known else "gelu"
    if isinstance(spec.rope_scaling, LinearScaling | Llama3Scaling):
        settings["rope_scaling"] = spec.rope_scaling
    settings["window"] = window = _window(spec)
    if spec.post_norms:
        first = _first_windowed_layer(spec)
        windows = by_layer(window if layer % 2 == first else None for layer in range(spec.layers))
        settings |= {"scaled_embedding": True, "window": windows}
    return settings


def _window(spec: ModelSpec) -> int | None:
    return next(filter(None, in_layers(spec.window, 1)), None)


def _first_windowed_layer(spec: ModelSpec) -> int:
    return int(isinstance(spec.window, ByLayer) and spec.window[0] is None)


def _config(spec: ModelSpec, zero_centered: bool) -> dict[str, Any]:
    config: dict[str, Any] = {
        "target": "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel",
        "mcore_gpt": True,
        "transformer_engine": True,
        "dist_ckpt_format": "torch_dist",
        "dist_ckpt_load_strictness": "log_all",  # Transformer Engine's extra state is not written
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "micro_batch_size": 1,
        "global_batch_size": 1,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "num_layers": spec.layers,
        "hidden_size": spec.hidden,
        "ffn_hidden_size": spec.ffn,
        "num_attention_heads": spec.heads,
        "num_query_groups": spec.kv_heads,
        "kv_channels": spec.head_size,
        "override_vocab_size": spec.vocab,
        "max_position_embeddings": spec.context,
        "encoder_seq_length": spec.context,
        "share_embeddings_and_output_weights": spec.tied,
        "normalization": "rmsnorm" if spec.norm == "rms" else "layernorm1p" if zero_centered else "layernorm",
        "layernorm_zero_centered_gamma": zero_centered,
        "layernorm_epsilon": spec.norm_eps,
        "qk_layernorm": spec.qk_norm,
        "activation": _ACTIVATIONS[spec.activation, spec.gated],
        "openai_gelu": spec.activation == "gelu_tanh",
        "bias_activation_fusion": False,
        "bias_dropout_add_fusion": False,
        "bias": spec.mlp_bias,
        "qkv_bias": spec.qkv_bias,
        "apply_query_key_layer_scaling": False,
        "apply_embedding_scaling": spec.scaled_embedding,
        "position_embedding_type": "learned_absolute" if spec.positions == "learned" else "rope",
        "rotary_base": spec.rope_base,
        "rotary_percentage": spec.rope_share,
        "rotary_interleaved": spec.rope_interleaved,
    }
    if isinstance(scaling := spec.rope_scaling, LinearScaling):
        config["seq_len_interpolation_factor"] = scaling.factor
    elif scaling:
        config |= {
            "scale_positional_embedding": True,
            "scale_factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "old_context_len": scaling.original_context,
        }
    if window := _window(spec):
        config |= {"window_size": [window - 1, 0], "exact_sliding_window": window}
    if spec.experts:
        config |= {
            "num_moe_experts": spec.experts,
            "moe_router_topk": spec.top_k,
            "moe_router_pre_softmax": not spec.renormalised,
        }
    if spec.post_norms:
        config |= {"name": "megatron_gemma2", "window_order": "nemo" if _first_windowed_layer(spec) else "google"}
        config["mcore_customization_config"] = {
            "query_pre_attn_scalar": spec.score_scalar or spec.head_size,
            "attn_logit_softcapping": spec.score_cap,
            "final_logit_softcapping": spec.logit_cap,
        }
    return config
