"""trtllm-bench throughput: checks its inputs, and reports figures that follow from the workload."""

import argparse
import json
from pathlib import Path

import tensorrt_llm

parser = argparse.ArgumentParser(prog="trtllm-bench", allow_abbrev=False)
parser.add_argument("--model", required=True)
parser.add_argument("--model_path", type=Path, required=True)  # without it, the real one asks the Hub
parser.add_argument("--workspace")
throughput = parser.add_subparsers(required=True).add_parser("throughput", allow_abbrev=False)
current = tensorrt_llm.release() >= (1, 0)
backends = ["pytorch", "tensorrt"] if current else ["pytorch"]
throughput.add_argument("--backend", choices=backends, default="pytorch" if current else None)
throughput.add_argument("--streaming", action="store_true")
for name in ("engine_dir", "dataset", "report_json", "extra_llm_api_options", "kv_cache_free_gpu_mem_fraction"):
    throughput.add_argument(f"--{name}")
for name in ("num_requests", "warmup", "concurrency", "tp", "pp", "max_batch_size", "max_num_tokens", "max_seq_len"):
    throughput.add_argument(f"--{name}", type=int)
args = parser.parse_args()

config = json.loads((args.model_path / "config.json").read_text())
assert {"model_type", "hidden_size", "num_hidden_layers", "num_attention_heads"} <= set(config)
assert (args.model_path / "tokenizer.json").is_file()
with (args.model_path / "model.safetensors").open("rb") as weights:
    header = json.loads(weights.read(int.from_bytes(weights.read(8), "little")))
assert set(header) - {"__metadata__"}, "Can't get valid parameter count"

requests = [json.loads(line) for line in Path(args.dataset).read_text().splitlines()]
assert all(set(request) == {"task_id", "input_ids", "output_tokens"} for request in requests)
assert all(0 <= token < config["vocab_size"] for request in requests for token in request["input_ids"])
longest = max(len(request["input_ids"]) + request["output_tokens"] for request in requests)
options = tensorrt_llm.read_llm_options(args.extra_llm_api_options)
assert (args.backend == "pytorch") == (args.engine_dir is None)
if args.engine_dir:
    engine = json.loads(Path(args.engine_dir, "config.json").read_text())
    assert args.max_seq_len is None and longest <= engine["build_config"]["max_seq_len"]
    tensorrt_llm.check_windows(options.get("kv_cache_config", {}).get("max_attention_window"), engine)
call = vars(args) | {"model_path": str(args.model_path)}
tensorrt_llm.record("trtllm-bench", **call, requests=requests, options=options)
tensorrt_llm.act_out_fault()


def percentiles(median):
    spread = {"minimum": 0.5, "p50": 1, "average": 1.1, "p90": 1.5, "p95": 1.7, "p99": 2, "maximum": 3}
    return {name: median * factor for name, factor in spread.items()}


report = {"performance": {"system_output_throughput_tok_s": 100.0 * args.concurrency}}
report["performance"]["system_total_throughput_tok_s"] = 1e6
if args.streaming:
    report["streaming_metrics"] = {
        "ttft_percentiles": percentiles(len(requests[0]["input_ids"])),
        "tpot_percentiles": percentiles(5 + args.concurrency),
    }
Path(args.report_json).write_text(json.dumps(report))
