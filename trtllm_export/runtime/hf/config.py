"""The config of a Hugging Face model as transformers resolves it, so that the defaults are transformers' own."""

from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError

UNLIMITED_CONTEXT = 1 << 30  # of a model that has no positions, such as Mamba
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len")
_LIMITS = {
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], (limits.LAYERS, "layers")),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], (limits.EXPERTS, "experts")),
}
# They would have transformers import, fetch or quantise something. How a model is run is for this package to choose.
_NOT_PASSED_ON = ("auto_map", "quantization_config", "attn_implementation", "experts_implementation")


def has_causal_class(model_type: object) -> bool:
    return isinstance(model_type, str) and model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def load_config(document: dict[str, Any], label: object) -> Any:
    """Only classes that transformers ships: nothing that the config names is imported."""
    if not has_causal_class(document.get("model_type")):
        raise ExportError(
            f"{label} cannot be run: its model_type is {document.get('model_type')}",
            f"transformers {transformers.__version__} has no causal language model of that type, and code that "
            "comes with a model is never run. Try a newer transformers.",
        )
    try:
        return transformers.AutoConfig.for_model(**_checked(document, label))
    except ExportError:
        raise
    except Exception as error:  # its validators raise many kinds
        raise ExportError(f"transformers refuses the config of {label}", " ".join(str(error).split())) from error


def _checked(section: dict[str, Any], label: object) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in section.items():
        if key in _LIMITS and isinstance(value, int):
            limits.check_limit(label, value, *_LIMITS[key])
        match value:
            case _ if key.lstrip("_").startswith(_NOT_PASSED_ON):
                pass
            case {"__float__": str(spelled)}:  # how transformers 5 writes infinity
                fields[key] = float(spelled)
            case dict():
                fields[key] = _checked(value, label)
            case list():
                fields[key] = [_checked({key: item}, label)[key] for item in value]
            case _:
                fields[key] = value
    return fields


def context_length(config: Any) -> int:
    lengths = (getattr(config.get_text_config(), key, None) for key in _CONTEXT_KEYS)
    return next((length for length in lengths if isinstance(length, int) and length > 0), UNLIMITED_CONTEXT)
