"""Megatron's fields for experts and their router."""

from collections.abc import Mapping

from trtllm_export.model.flattening import Facts, by_layer
from trtllm_export.model.spec import Count, Positive, Size
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.source import Description
from trtllm_export.storage.tensors import Shape

Shapes = Mapping[str, Shape]  # of the stored tensors, by name
FIELDS = (
    *("moe_apply_probs_on_input", "moe_ffn_hidden_size", "moe_latent_size", "moe_layer_freq"),
    *("moe_router_enable_expert_bias", "moe_router_group_topk", "moe_router_num_groups", "moe_router_pre_softmax"),
    *("moe_router_score_function", "moe_router_topk", "moe_router_topk_scaling_factor"),
    *("moe_shared_expert_gate", "moe_shared_expert_intermediate_size"),
)


def layer_pattern(fields: Fields, name: str, layers: int) -> int | list[int] | None:
    """A period, or a flag for each layer."""
    pattern: int | list[int] | None = fields.get(name, Count | list[Count], None)
    if isinstance(pattern, list) and len(pattern) != layers:
        raise fields.refusal(name, f"Expected a number, or one for each of the {layers} layers.")
    return pattern or None


def read_experts(fields: Fields, settings: Facts, shapes: Shapes, description: Description) -> Facts:
    pattern = layer_pattern(fields, "moe_layer_freq", settings["layers"])
    if isinstance(pattern, int):
        pattern = [layer % pattern == 0 for layer in range(settings["layers"])]
    shared = fields.get("moe_shared_expert_intermediate_size", Count, 0)
    # Only newer releases give the router a bias along with the other linears. An adapter has no router to tell by.
    routers = [name for name in shapes if ".router." in name]
    has_bias = fields.get("add_bias_linear", bool, False) and "softmax_type" in fields.values
    stores_gate = any(name.endswith(".shared_experts.gate_weight") for name in shapes)  # older releases have no field
    found = _routing(fields) | {
        "feed_forward": by_layer("experts" if has_experts else "mlp" for has_experts in pattern or [True]),
        "experts": fields.get("num_moe_experts", Size),
        "experts.ffn": fields.get("moe_ffn_hidden_size", Size, settings["ffn"]),
        "expert_input": fields.get("moe_latent_size", Count, 0) or None,
        "router_bias": any(name.endswith(".router.bias") for name in routers) if routers else has_bias,
        "shared_ffn": shared,
        "shared_gate": fields.get("moe_shared_expert_gate", bool, stores_gate) and shared > 0,
    }
    may_be_mixtral = not (shared or settings["qk_norm"]) and found["scoring"] == "softmax"
    if may_be_mixtral and not found["renormalised"]:
        description.suspects["renormalised"] = (
            "moe_router_pre_softmax is true, which NeMo 2.0 to 2.3 wrongly wrote when importing Mixtral. If the model "
            "was imported and not trained since, pass --set moe_router_pre_softmax=false."
        )
    return found


def _routing(fields: Fields) -> Facts:
    scoring = fields.choice("moe_router_score_function", {name: name for name in ("softmax", "sigmoid")}, "softmax")
    top_k = fields.get("moe_router_topk", Size, 2)
    groups, top_groups = (fields.get(name, Count, 0) for name in ("moe_router_num_groups", "moe_router_group_topk"))
    if top_groups > top_k and top_groups != groups:
        raise fields.refusal("moe_router_group_topk", f"It is more than moe_router_topk, {top_k}.")
    return {
        "top_k": top_k,
        "scoring": scoring,
        "renormalised": top_k > 1 if scoring == "sigmoid" else not fields.get("moe_router_pre_softmax", bool, False),
        "choice_bias": fields.get("moe_router_enable_expert_bias", bool, False),
        "route_scale": fields.get("moe_router_topk_scaling_factor", Positive, 1.0),
        "weights_input": fields.get("moe_apply_probs_on_input", bool, False),
        "groups": groups if groups and top_groups else 1,
        "top_groups": top_groups or 1,
        "group_best": top_k // (top_groups or 1),
    }
