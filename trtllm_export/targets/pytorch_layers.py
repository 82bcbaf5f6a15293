"""What some classes of the PyTorch backend assume of a model's layers, whatever its config says.

Each check gets the content of config.json, and gives facts that continue "The backend ...".
"""

from collections.abc import Iterator, Mapping
from typing import Any

_GPT_OSS_YARN = ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow")


def gpt_oss_assumptions(fields: Mapping[str, Any]) -> Iterator[str]:
    layers = range(fields["num_hidden_layers"])
    alternating = ["full_attention" if layer % 2 else "sliding_attention" for layer in layers]
    if fields.get("layer_types") not in (None, alternating):
        yield "ignores layer_types, and gives layers 0, 2, 4 and so on the window"
    if scaling := fields.get("rope_scaling"):
        if scaling.get("rope_type", scaling.get("type")) != "yarn" or not all(map(scaling.get, _GPT_OSS_YARN)):
            yield f"needs this class's rope_scaling to be yarn, with {', '.join(_GPT_OSS_YARN)}"
        elif scaling.get("attention_factor") or (scaling.get("mscale") and scaling.get("mscale_all_dim")):
            yield "ignores yarn's attention_factor and mscale in this class"


def qwen3_next_assumptions(fields: Mapping[str, Any]) -> Iterator[str]:
    """Its layers follow layer_types, but its cache is laid out in whole periods of full_attention_interval."""
    period, layers = fields.get("full_attention_interval"), fields["num_hidden_layers"]
    if not isinstance(period, int) or period < 1 or layers % period:
        yield "needs a full_attention_interval that divides num_hidden_layers"
        return
    periodic = ["linear_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)]
    if fields.get("layer_types") not in (None, periodic):
        yield "needs layer_types to follow full_attention_interval"
