"""The NeMo 1 archive: its config, and its tensors under Megatron-Core's names."""

from typing import Any

from msgspec.structs import asdict, replace

from trtllm_export.errors import listing
from trtllm_export.plan.matching import refuse_target
from trtllm_export.plan.plan import Plan, WeightFile
from trtllm_export.plan.slots import Slot
from trtllm_export.sources.checkpoint import Checkpoint
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.nemo1 import ACTIVATIONS, describe_nemo1
from trtllm_export.spec import ModelSpec, describe_field
from trtllm_export.targets.tensors import whole_tensors

CONFIG_NAME = "model_config.yaml"
_PRECISIONS = {"bfloat16": "bf16", "float16": 16, "float32": 32}
_ACTIVATION_NAMES = {meaning: name for name, meaning in reversed(ACTIVATIONS.items())}


def plan_nemo(plan: Plan, checkpoint: Checkpoint) -> None:
    config = plan.documents[CONFIG_NAME] = nemo_config(checkpoint) | {"precision": _PRECISIONS[plan.dtype]}
    every = whole_tensors(checkpoint.last_stack, "mcore", plan.dtype, config["layernorm_zero_centered_gamma"])
    tensors = {entry.name: tensor for entry, tensor in every}
    if checkpoint.spec.experts:  # Transformer Engine fuses a norm only into a dense MLP
        tensors = {name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."): it for name, it in tensors.items()}
    plan.files.append(WeightFile("model_weights", tensors))


def nemo_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Refuses a model that the config would not bring back."""
    model, spec = checkpoint.last_stack, checkpoint.spec
    if spec.stack != "causal":
        raise refuse_target(model.architecture, "nemo", spec, checkpoint, "T5 models are only read.")
    # Norms keep the source's convention, so that no weight is rounded on the way.
    config = _config(spec, zero_centered=model.views[Slot("final_norm")].parts[0].arithmetic.shift == 1)
    read_back = asdict(replace(describe_nemo1(Fields(config, CONFIG_NAME), is_t5=False).specs[""], vocab=spec.vocab))
    if lost := [describe_field(spec, name) for name, value in asdict(spec).items() if read_back[name] != value]:
        cause = f"NeMo 1 cannot express {listing(lost, 'and')}."
        raise refuse_target(model.architecture, "nemo", spec, checkpoint, cause)
    return config


def _config(spec: ModelSpec, zero_centered: bool) -> dict[str, Any]:
    activation = "gelu" if spec.activation == "gelu_tanh" else spec.activation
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
        "activation": _ACTIVATION_NAMES.get((activation, spec.gated), "gelu"),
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
    if (scaling := spec.rope_scaling) and scaling.kind == "linear":
        config["seq_len_interpolation_factor"] = scaling.factor
    elif scaling:
        config |= {
            "scale_positional_embedding": True,
            "scale_factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "old_context_len": scaling.original_context,
        }
    if spec.window:
        config |= {"window_size": [spec.window - 1, 0], "exact_sliding_window": spec.window}
    if spec.experts:
        config |= {
            "num_moe_experts": spec.experts,
            "moe_router_topk": spec.top_k,
            "moe_router_pre_softmax": not spec.renormalised,
        }
    if spec.post_norms:
        config["name"] = "megatron_gemma2"
        config["mcore_customization_config"] = {
            "query_pre_attn_scalar": spec.score_scalar or spec.head_size,
            "attn_logit_softcapping": spec.score_cap,
            "final_logit_softcapping": spec.logit_cap,
        }
    return config
