"""The flags of NVIDIA's export_to_trt_llm.py, in all its releases, which `export` accepts beside its own."""

import argparse
from typing import Any, NoReturn

import click

from trtllm_export.commands.nemo_arguments import ENGINE_FOLDER, translate

TRUTH = {"true": True, "1": True, "false": False, "0": False, "auto": None, "none": None}
# Spelled out before parsing, since argparse would take our own -o for an abbreviation of -ont.
SHORT_FLAGS = {
    "-nc": "--nemo_checkpoint",
    "-mt": "--model_type",
    "-mr": "--model_repository",
    "-ng": "--num_gpus",
    "-tps": "--tensor_parallelism_size",
    "-pps": "--pipeline_parallelism_size",
    "-dt": "--dtype",
    "-mil": "--max_input_len",
    "-mol": "--max_output_len",
    "-mbs": "--max_batch_size",
    "-mnt": "--max_num_tokens",
    "-ont": "--opt_num_tokens",
    "-mpet": "--max_prompt_embedding_table_size",
    "-upe": "--use_parallel_embedding",
    "-uib": "--use_inflight_batching",
    "-upkc": "--use_paged_kv_cache",
    "-npkc": "--no_paged_kv_cache",
    "-drip": "--disable_remove_input_padding",
    "-mbm": "--multi_block_mode",
    "-dm": "--debug_mode",
    "-fp8": "--export_fp8_quantized",
    "-kv_fp8": "--use_fp8_kv_cache",
}


class _OldFlags(argparse.ArgumentParser):
    """The script's long flags, under the names of `TensorRTLLM.export`."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        add = self.add_argument
        add("--nemo_checkpoint", dest="source")
        add("--model_repository", dest="out")
        add("--model_type")
        add("--num_gpus", dest="n_gpus", type=int)
        for name in ("tensor_parallelism_size", "pipeline_parallelism_size", "max_prompt_embedding_table_size"):
            add(f"--{name}", type=int)
        for name in ("input_len", "output_len", "batch_size", "num_tokens", "lora_rank"):
            add(f"--max_{name}", type=int)
        add("--opt_num_tokens", type=int)
        for name in ("use_parallel_embedding", "use_embedding_sharing", "use_mcore_path", "use_inflight_batching"):
            add(f"--{name}", action="store_true")
        for name in ("multi_block_mode", "debug_mode"):  # neither changed the engine
            add(f"--{name}", action="store_const", const=None)
        add("--use_paged_kv_cache", dest="paged_kv_cache", action="store_true")
        add("--no_paged_kv_cache", dest="paged_kv_cache", action="store_false")
        add("--disable_remove_input_padding", dest="remove_input_padding", action="store_false")
        add("--use_lora_plugin", nargs="?", const="auto", choices=["auto", "float16", "float32", "bfloat16"])
        add("--lora_target_modules", nargs="+")
        add("--export_fp8_quantized", dest="fp8_quantized", type=str.lower, choices=TRUTH)
        add("--use_fp8_kv_cache", dest="fp8_kvcache", type=str.lower, choices=TRUTH)

    def error(self, message: str) -> NoReturn:
        raise click.UsageError(message)


def split_old_flags(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The arguments that the script's flags give, and the other words."""
    parts = (word.partition("=") for word in words)
    old, others = _OldFlags().parse_known_args(
        [SHORT_FLAGS.get(name, name) + equals + value for name, equals, value in parts]
    )
    arguments = vars(old)
    for name in arguments.keys() & {"fp8_quantized", "fp8_kvcache"}:
        arguments[name] = TRUTH[arguments[name]]
    return arguments, others


def from_old_flags(old: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    """The options of `export` that `old` means. `typed` are those that were given in our own spelling."""
    if not old:
        return {}
    options: dict[str, Any] = {name: old.pop(name) for name in ("source", "out") if name in old}
    if "out" in options:
        options["engine_folder"] = ENGINE_FOLDER
    options |= translate(old)
    if twice := [name for name in options if typed.get(name, options[name]) != options[name]]:
        raise click.UsageError(f"{twice[0]} is given twice, in its old spelling and its new one.")
    return options
