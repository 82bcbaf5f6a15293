"""The arguments of NVIDIA's withdrawn exporter, in the spellings of all its releases, as options of `export`."""

from collections.abc import Mapping
from typing import Any

from trtllm_export.base.errors import ExportError

ENGINE_FOLDER = "trtllm_engine"
OLD_LENGTH = 256  # of a prompt, and of the output

# What NeMo 1.23 and the 2.0 candidates called an argument, and its last name.
_EARLIER_NAMES = {
    "tensor_parallel_size": "tensor_parallelism_size",
    "pipeline_parallel_size": "pipeline_parallelism_size",
    "max_input_token": "max_input_len",
    "max_output_token": "max_output_len",
}
_RENAMED = {
    "tensor_parallelism_size": "tp",
    "pipeline_parallelism_size": "pp",
    "use_parallel_embedding": "parallel_embedding",
    **{name: name for name in ("dtype", "max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens")},
}
_BUILD_FLAGS = {
    "paged_context_fmha": "use_paged_context_fmha",
    "enable_context_fmha": "context_fmha",
    "use_lora_plugin": "lora_plugin",
    **{name: name for name in ("use_paged_context_fmha", "remove_input_padding", "multiple_profiles", "reduce_fusion")},
    **{name: name for name in ("gpt_attention_plugin", "gemm_plugin", "lora_target_modules", "max_lora_rank")},
    **{name: name for name in ("opt_num_tokens", "max_prompt_embedding_table_size")},
}
_WHEN_TRUE: dict[str, dict[str, Any]] = {"fp8_quantized": {"quantize": "fp8"}, "fp8_kvcache": {"kv_cache": "fp8"}}
# The checkpoint, or the build, decides these.
_WITHOUT_EFFECT = (
    "model_type",
    "use_embedding_sharing",
    "use_mcore_path",
    "use_inflight_batching",
    "save_nemo_model_config",
)
_COUNTS = ("n_gpus", "gpus_per_node", *_EARLIER_NAMES, *_EARLIER_NAMES.values())


def refusal(name: str, value: object, reason: str) -> ExportError:
    return ExportError(f"{name}={value!r} cannot be honoured", reason)


def in_last_spelling(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are not None, each under the name that the exporter's last release gave it."""
    given: dict[str, Any] = {}
    for name, value in arguments.items():
        if value is None:
            continue
        if name in _COUNTS and (type(value) is not int or value < 1):
            raise refusal(name, value, "Expected a whole number, 1 or more.")
        last = _EARLIER_NAMES.get(name, name)
        if given.setdefault(last, value) != value:
            raise refusal(name, value, f"It is also given as {given[last]!r}, in another spelling. Keep {last} only.")
    if (gpus := given.pop("n_gpus", 1)) > 1:
        given["tensor_parallelism_size"] = _tp_for(gpus, given)
    return given


def _tp_for(gpus: int, given: Mapping[str, Any]) -> int:
    """`n_gpus` counts all ranks: those that pipeline stages do not account for are tensor-parallel."""
    tp, pp = given.get("tensor_parallelism_size", 1), given.get("pipeline_parallelism_size", 1)
    if gpus % pp or tp not in (1, gpus // pp):
        raise refusal("n_gpus", gpus, f"TP {tp} and PP {pp} do not make that many ranks. Give both, without n_gpus.")
    return int(gpus // pp)


def translate(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `export` that mean what these of the old `TensorRTLLM.export` did."""
    given = in_last_spelling(arguments)
    options: dict[str, Any] = {}
    flags: list[str] = []
    for name, value in given.items():
        if name in _RENAMED:
            options[_RENAMED[name]] = value
        elif name in _BUILD_FLAGS:
            words = ("enable" if value else "disable") if isinstance(value, bool) else value
            flags += [f"--{_BUILD_FLAGS[name]}", *map(str, words if isinstance(words, list | tuple) else [words])]
        elif name in _WHEN_TRUE:
            options |= _WHEN_TRUE[name] if value else {}
        elif name in ("gather_context_logits", "gather_generation_logits"):
            flags += [f"--{name}"] if value else []
        elif name == "paged_kv_cache":
            flags += [] if value else ["--kv_cache_type", "continuous", "--use_paged_context_fmha", "disable"]
        elif name == "gpus_per_node":
            ranks = given.get("tensor_parallelism_size", 1) * given.get("pipeline_parallelism_size", 1)
            if min(value, ranks) != min(8, ranks):
                raise refusal(name, value, "Ranks are placed as TensorRT-LLM does by default, eight to a node.")
        elif name == "build_rank":
            if value != 0:
                raise refusal(name, value, "Call export from one process; it builds every rank.")
        elif name not in (*_WITHOUT_EFFECT, "max_output_len"):
            raise refusal(name, value, "It has no counterpart in trtllm-export. Remove it.")
    if "max_output_len" in given:
        options.setdefault("max_seq_len", given.get("max_input_len", OLD_LENGTH) + given["max_output_len"])
    return options | {"flags": flags}
