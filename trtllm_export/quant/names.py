"""What each format calls the tensors that go with a quantised weight. Importing this costs nothing."""

INPUT_SCALE, PRE_SCALE = "input_scale", "pre_quant_scale"
# By a Hugging Face folder's name, which is the one that the rest of the package uses.
_IN_TRTLLM = {
    "weight_scale": "weights_scaling_factor",
    "weight_scale_2": "weights_scaling_factor_2",
    INPUT_SCALE: "activation_scaling_factor",
    PRE_SCALE: "prequant_scaling_factor",
}


def beside(weight: str, kind: str, format: str = "hf") -> str:
    """The name of a scale of the tensor called `weight`. Stacked experts have no `.weight` to replace."""
    kind = _IN_TRTLLM.get(kind, kind) if format == "trtllm" else kind
    return weight.removesuffix("weight") + kind if weight.endswith(".weight") else f"{weight}_{kind}"
