"""python -m benchmarks.accuracy: what each quantisation loses, as the table of docs/accuracy.md."""

import argparse
import math
import tempfile
from pathlib import Path

from benchmarks.timing import table
from trtllm_export import convert, verify

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
MODES = {
    "nvfp4": {"quantize": "nvfp4", "format": "hf"},
    "nvfp4-round": {"quantize": "nvfp4", "method": "round", "format": "hf"},
    "int4": {"quantize": "int4", "format": "hf"},
    "int4-round": {"quantize": "int4", "method": "round", "format": "hf"},
    "fp8-gptq": {"quantize": "fp8", "method": "gptq", "format": "hf"},
    "fp8": {"quantize": "fp8", "format": "hf"},
    "fp8-kv": {"quantize": "fp8", "kv_cache": "fp8"},
    "int8": {"quantize": "int8"},
}


def loss(export, model, arguments):
    result = verify(export, model, text=arguments.text, max_kl=math.inf, device=arguments.device)
    if not result.passed:
        return f"fails: {result.failures[0]}"
    return f"{result.logits.kl:.3g}, {result.logits.perplexity_change:+.1%}, {result.logits.top1_agreement:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--text", help="by default, verify's own")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    row = table("KL, change in perplexity, top-1 agreement", "Mode", *arguments.models)
    with tempfile.TemporaryDirectory() as scratch:
        for mode in arguments.modes:
            options = MODES[mode] | {"device": arguments.device, "overwrite": True}
            exports = ((convert(model, Path(scratch, "out"), **options).out, model) for model in arguments.models)
            row(mode, *(loss(export, model, arguments) for export, model in exports))


if __name__ == "__main__":
    main()
