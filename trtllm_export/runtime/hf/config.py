"""The config of a Hugging Face model as transformers resolves it, so that the defaults are transformers' own."""

import re
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trtllm_export.base import limits
from trtllm_export.base.errors import ExportError
from trtllm_export.sources.hf.config import class_for

UNLIMITED_CONTEXT = 1 << 30  # of a model that has no positions, such as Mamba
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len")
_LIMITS = {
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], (limits.LAYERS, "layers")),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], (limits.EXPERTS, "experts")),
}
# They would have transformers import, fetch or quantise something. How a model is run is for this package to choose.
_NOT_PASSED_ON = ("auto_map", "quantization_config", "attn_implementation", "experts_implementation")
_DECILM = ("nemotron-nas", "deci")
# Earlier releases lack the class, or compute something else with it.
_FIRST_RELEASES = {"glm4_moe": "4.54", "gpt_oss": "4.55", "qwen3_next": "4.57", "nemotron_h": "5.23"}
_FIRST_RELEASES |= {"qwen3_5_text": "5.2", "qwen3_5_moe_text": "5.2"}
_FIRST_WITH_SWIGLU_LIMIT = "5.23"  # before it, GPT-OSS's is always 7


def has_causal_class(model_type: object) -> bool:
    return isinstance(model_type, str) and (model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or model_type in _DECILM)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _require_release(document: dict[str, Any], label: object) -> None:
    model_type = str(document.get("model_type"))
    needed = _FIRST_RELEASES.get(model_type)
    if model_type == "gpt_oss" and document.get("swiglu_limit", 7) != 7:
        needed = _FIRST_WITH_SWIGLU_LIMIT
    if needed and _release(transformers.__version__) < _release(needed):
        raise ExportError(
            f"{label} cannot be run: transformers {transformers.__version__} is too old for this {model_type}",
            f"Install transformers {needed} or later. `convert` needs none.",
        )


def build_model(config: Any, **options: Any) -> Any:
    if config.model_type in _DECILM:
        from trtllm_export.runtime.hf.decilm import DeciLMForCausalLM

        return DeciLMForCausalLM._from_config(config, **options)  # type: ignore[no-untyped-call]
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def load_config(document: dict[str, Any], label: object) -> Any:
    """Only classes that transformers ships: nothing that the config names is imported."""
    _require_release(document, label)
    if not has_causal_class(document.get("model_type")):
        raise ExportError(
            f"{label} cannot be run: its model_type is {document.get('model_type')}",
            f"transformers {transformers.__version__} has no causal language model of that type, and code that "
            "comes with a model is never run. Try a newer transformers.",
        )
    try:
        if document["model_type"] in _DECILM:
            from trtllm_export.runtime.hf.decilm import decilm_config

            return decilm_config(_checked(document, label))
        model_type = class_for(document["model_type"], document)
        return transformers.AutoConfig.for_model(**_checked(document, label) | {"model_type": model_type})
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
