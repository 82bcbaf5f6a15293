"""Differences between the configs of two models of one transformers class, as transformers resolves them."""

import inspect
import math
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trtllm_export.runtime.hf.config import context_length
from trtllm_export.verification.results import Difference

# They bear on training, on generating or on speed, or the weights show all that they do.
_HARMLESS = """
    *_token_id *_token_index *dtype *dropout* *pdrop* *layerdrop* *drop_rate* *initializer* *init_std* *_aux_loss*
    aux_loss* *z_loss* *jitter* output_* use_cache* num_logits_to_keep pretraining_tp tie_word_embeddings summary_*
    vocab_size
    *bias rescale_prenorm_residual time_step_min time_step_max time_step_floor time_step_scale time_step_init_scheme
    use_mamba_kernels use_mambapy reorder_and_upcast_attn *softmax_in_fp32 max_position_embeddings n_positions n_ctx
    max_seq_len use_sliding_window max_window_layers *sliding_window_pattern cache_implementation _name_or_path
""".split()  # noqa: SIM905
_ROPE_KEYS = "rope_parameters rope_scaling rope_theta partial_rotary_factor original_max_position_embeddings"
# transformers' shared code reads these for a class, declared or not, and a short text need not show their effect.
# Each has the words by which a class's source is seen to use that code.
_READ_BY_SHARED_CODE = {
    "sliding_window": "sliding_window|create_masks_for_generate",
    "layer_types": "layer_types|create_masks_for_generate",
    "attention_chunk_size": "attention_chunk_size|create_chunked_causal_mask|create_masks_for_generate",
    **dict.fromkeys(_ROPE_KEYS.split(), "ROPE_INIT_FUNCTIONS"),
}
# Left unset, these follow from other sizes, and the shapes of the weights show what they came to.
_DERIVED_SIZE = re.compile(r"(head_dim|n_inner|kv_heads|key_value_heads|intermediate_size|ffn_hidden_size)$")
_SYNONYMS = {"gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh", "swish": "silu"}
_PLAIN = {"partial_rotary_factor": 1.0, "rope_type": "default"}


def compare_configs(model: Any, original: Any, only: Iterable[str] | None = None) -> list[Difference]:
    """Of two transformers models. With `only`, just those keys of their configs are looked at."""
    contexts = context_length(model.config), context_length(original.config)
    ours, theirs = (_settings(side.config.to_dict(), min(contexts)) for side in (model, original))
    # Those that every config has are about labels, outputs and generating.
    common = transformers.PretrainedConfig().to_dict().keys() - _READ_BY_SHARED_CODE.keys()
    differences = []
    for path in sorted(ours.keys() | theirs.keys()):
        found, expected = ours.get(path), theirs.get(path)
        outer, key = path.partition(".")[0], path.rpartition(".")[2]
        if _equal(found, expected) or outer in common or (only is not None and outer not in only):
            continue
        unset_size = None in (found, expected) and _DERIVED_SIZE.search(key)
        if unset_size or any(fnmatchcase(key, pattern) for pattern in _HARMLESS):
            continue
        # If the class reads another key after all, its layers will show it.
        is_read = _is_read(model, outer)
        differences.append(Difference(path if is_read else f"the unknown key {path}", found, expected, is_read))
    if only is None and contexts[0] != contexts[1]:
        differences.append(Difference("context length", *contexts, fails=False))
    return differences


def misnamed_class(model: Any, original: Any | None) -> list[Difference]:
    """transformers goes by model_type, but TensorRT-LLM and other servers run the class that architectures names."""

    def misnamed(module: Any) -> list[str]:
        names = (name for name in module.config.architectures or () if name != type(module).__name__)
        return [name for name in names if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()]

    inherited = [] if original is None else misnamed(original)
    names = (name for name in misnamed(model) if name not in inherited)
    return [Difference("the class in architectures", name, type(model).__name__, fails=True) for name in names]


def _settings(section: dict[str, Any], context: int, prefix: str = "") -> dict[str, Any]:
    """By dotted path, with one spelling for each meaning. What is plain is left out."""
    settings: dict[str, Any] = {}
    window, kinds = section.get("sliding_window"), section.get("layer_types")
    # A window as long as the context is no window.
    if not window or (isinstance(window, int) and window >= context) or (kinds and "sliding_attention" not in kinds):
        kinds = kinds and ["full_attention" if kind == "sliding_attention" else kind for kind in kinds]
        section = section | {"sliding_window": None, "layer_types": kinds}
    for key, value in section.items():
        key = "rope_type" if key == "type" and "rope" in prefix else key
        if isinstance(value, dict):
            settings |= _settings(value, context, f"{prefix}{key}.")
        elif value is not None and value != _PLAIN.get(key):
            settings[f"{prefix}{key}"] = _SYNONYMS.get(value, value) if isinstance(value, str) else value
    if not any(path.endswith("rope_type") for path in settings):  # only scaling reads it
        settings.pop(f"{prefix}original_max_position_embeddings", None)
    return settings


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return bool(a == b) or (a is None and b is False) or (a is False and b is None)


def _is_read(model: Any, key: str) -> bool:
    """A config keeps whatever keys its file has, such as another tool's notes, and not only those of its class."""
    if key in inspect.signature(type(model.config)).parameters:
        return True
    if key not in _READ_BY_SHARED_CODE:
        return False
    files = {inspect.getfile(type(module)) for module in model.modules()}
    return any(re.search(_READ_BY_SHARED_CODE[key], Path(file).read_text("utf-8")) for file in files)
