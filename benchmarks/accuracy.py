"""Measure what each quantisation mode costs in accuracy, and print the table of docs/accuracy.md."""

import argparse
import tempfile
from pathlib import Path

from trtllm_export import ExportError, convert, verify
from trtllm_export.options import ConvertOptions

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
MODES: dict[str, ConvertOptions] = {
    "bfloat16": {},
    "fp8": {"quantize": "fp8"},
    "fp8-hf": {"quantize": "fp8", "format": "hf"},
    "fp8-kv": {"quantize": "fp8", "kv_cache": "fp8"},
    "kv": {"kv_cache": "fp8"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
}
COLUMNS = ["Options", "Perplexity", "Change", "KL", "Top-1 agreement", "Layers that lose most", "Verdict"]


def measure(model: str, mode: str, arguments: argparse.Namespace) -> list[str]:
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in MODES[mode].items())
    label = f"`{flags}`" if flags else "none (bfloat16)"
    with tempfile.TemporaryDirectory() as scratch:
        export = Path(scratch) / "export"
        try:
            convert(model, export, **{"dtype": "bfloat16", "device": arguments.device, **MODES[mode]})
        except ExportError as error:
            return [label, *[""] * (len(COLUMNS) - 2), f"refused: {error.summary}"]
        result = verify(export, model, text=arguments.text, tokens=arguments.tokens, device=arguments.device)
    if not result.passed or result.logits is None:
        return [label, *[""] * (len(COLUMNS) - 2), f"fails: {result.failures[0]}"]
    logits = result.logits
    return [
        label,
        f"{logits.model_perplexity:,.2f}",
        f"{logits.perplexity_change:+.2%}",
        f"{logits.kl:.4f}",
        f"{logits.top1_agreement:.1%}",
        ", ".join(f"{layer.name.split()[-1]} ({layer.quantization_loss:.1%})" for layer in result.lossiest_layers),
        "passes",
    ]


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names, Hugging Face folders or NeMo checkpoints")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--text", help="text or JSON Lines; by default, verify's built-in text")
    parser.add_argument("--tokens", type=int, default=1536)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for model in arguments.models:
        print(f"\n### {model}\n")
        print_row(COLUMNS)
        print_row(["---"] * len(COLUMNS))
        for mode in arguments.modes:
            print_row(measure(model, mode, arguments))


if __name__ == "__main__":
    main()
