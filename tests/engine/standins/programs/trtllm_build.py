"""trtllm-build of release 1.2: its flags, and its checks. An "engine" is a copy of the rank's weights."""

import argparse
import json
import shutil
from pathlib import Path

import tensorrt_llm

NUMBERS = {
    "max_batch_size": 2048,
    "max_input_len": 1024,
    "max_seq_len": None,
    "max_beam_width": 1,
    "max_num_tokens": 8192,
    "opt_num_tokens": None,
    "max_encoder_input_len": 1024,
    "max_prompt_embedding_table_size": 0,
    "max_lora_rank": 64,
    "tokens_per_block": 32,
    "workers": 1,
}
SWITCHES = {
    "enable": "context_fmha remove_input_padding use_paged_context_fmha use_fp8_context_fmha use_fused_mlp",
    "disable": "multiple_profiles reduce_fusion",
}
PLUGINS = "gemm_plugin gpt_attention_plugin bert_attention_plugin moe_plugin nccl_plugin lora_plugin"
FLAGS = "gather_context_logits gather_generation_logits fast_build strip_plan weight_streaming dry_run"
LORA_MODULES = ["attn_qkv", "attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_4h_to_h", "mlp_gate"]
MAPPING = {"world_size", "tp_size", "pp_size", "cp_size", "moe_tp_size", "moe_ep_size", "gpus_per_node"}

parser = argparse.ArgumentParser(prog="trtllm-build")
parser.add_argument("--checkpoint_dir", type=Path)
parser.add_argument("--output_dir", type=Path, default="engine_outputs")
parser.add_argument("--input_timing_cache", type=Path)
parser.add_argument("--output_timing_cache", type=Path, default="model.cache")
parser.add_argument("--kv_cache_type", choices=["paged", "continuous", "disabled"], default="paged")
parser.add_argument("--logits_dtype", choices=["float16", "float32"])
parser.add_argument("--log_level", choices=["error", "warning", "info", "verbose", "debug"])
parser.add_argument("--lora_dir", nargs="+", default=[])
parser.add_argument("--lora_ckpt_source", choices=["hf", "nemo"])
parser.add_argument("--lora_target_modules", nargs="+", choices=LORA_MODULES)
for name, default in NUMBERS.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for default, names in SWITCHES.items():
    for name in names.split():
        parser.add_argument(f"--{name}", choices=list(SWITCHES), default=default)
for name in PLUGINS.split():
    parser.add_argument(f"--{name}", choices=["auto", "float16", "float32", "bfloat16", "disable"])
for name in FLAGS.split():
    parser.add_argument(f"--{name}", action="store_true")
args = parser.parse_args()

cache = args.input_timing_cache
timings = cache.read_text() if cache and cache.exists() else ""
settings = {name: str(value) if isinstance(value, Path) else value for name, value in vars(args).items()}
tensorrt_llm.record("trtllm-build", **settings, timings=timings)

config = json.loads((args.checkpoint_dir / "config.json").read_text())
architecture = config["architecture"]
if unknown := set(config["mapping"]) - MAPPING:
    raise TypeError(f"Mapping.__init__() got an unexpected keyword argument {unknown.pop()!r}")
if config.get("runtime_defaults"):
    raise TypeError("cannot pickle 'tensorrt_llm.bindings.executor.RuntimeDefaults' object")
if config.get("quantization", {}).get("quant_algo") == "MIXED_PRECISION":
    json.loads((args.checkpoint_dir / "quant_cfg.json").read_text())
if architecture in ("EncoderModel", "DecoderModel") or config["dtype"] == "float32":
    assert args.context_fmha == "disable"
if architecture == "EncoderModel":
    assert args.max_input_len == args.max_seq_len and args.kv_cache_type == "disabled"
assert not (args.multiple_profiles == "enable" and args.opt_num_tokens)
assert not args.lora_dir or args.lora_plugin not in (None, "disable")

args.output_dir.mkdir(parents=True, exist_ok=True)
for rank in range(config["mapping"]["world_size"]):
    print(f"[TRT-LLM] [I] Build TensorRT engine for rank {rank}")
    tensorrt_llm.act_out_fault(architecture)
    shutil.copyfile(args.checkpoint_dir / f"rank{rank}.safetensors", args.output_dir / f"rank{rank}.engine")
args.output_timing_cache.write_text(f"{timings}{architecture}\n")

adapters = [f"lora/{index}" for index in range(len(args.lora_dir))]
for source, name in zip(args.lora_dir, adapters, strict=True):
    shutil.copytree(source, args.output_dir / name)
limits = {name: getattr(args, name) for name in (*NUMBERS, "gather_context_logits")}
limits["max_seq_len"] = args.max_seq_len or config["max_position_embeddings"]
limits["max_input_len"] = min(args.max_input_len, limits["max_seq_len"])
engine = {
    "version": tensorrt_llm.__version__,
    "pretrained_config": {**config, "runtime_defaults": None},
    "build_config": {**limits, "lora_config": {"lora_dir": adapters}},
}
(args.output_dir / "config.json").write_text(json.dumps(engine))
print("[TRT-LLM] [I] Total time of building all engines: 00:00:00")
