"""trtllm-serve: checks what the server would load, and ends where it would begin to listen."""

import argparse
import json
from pathlib import Path

import tensorrt_llm

release = tensorrt_llm.release()
backends = ["pytorch"]
if (1, 0) <= release < (1, 3):
    backends += ["trt", "tensorrt"] if release == (1, 2) else ["trt"]

parser = argparse.ArgumentParser(prog="trtllm-serve", allow_abbrev=False)
parser.add_argument("model", type=Path)
parser.add_argument("--backend", choices=backends, default="pytorch" if release >= (1, 0) else None)
parser.add_argument("--host", default="localhost")
for name in ("tokenizer", "extra_llm_api_options", "log_level", "custom_module_dirs"):
    parser.add_argument(f"--{name}")
for name in ("port", "tp_size", "pp_size", "ep_size", "max_batch_size", "max_num_tokens", "max_seq_len"):
    parser.add_argument(f"--{name}", type=int)
args = parser.parse_args()

config = json.loads((args.model / "config.json").read_text())
options = tensorrt_llm.read_llm_options(args.extra_llm_api_options)
assert ("build_config" in config) == (args.backend != "pytorch"), "the backend does not suit the folder"
if "build_config" in config:
    tensorrt_llm.check_windows(options.get("kv_cache_config", {}).get("max_attention_window"), config)
tokenizer = Path(args.tokenizer or args.model)
assert (tokenizer / "tokenizer.json").is_file()
# The chat endpoint reads the model's type from beside the tokenizer, and the end tokens from beside the model.
assert json.loads((tokenizer / "config.json").read_text())["model_type"]
generation = args.model / "generation_config.json"
end_tokens = json.loads(generation.read_text()).get("eos_token_id") if generation.exists() else None
tensorrt_llm.record("trtllm-serve", **vars(args) | {"model": str(args.model)}, options=options, end_tokens=end_tokens)
tensorrt_llm.act_out_fault()
