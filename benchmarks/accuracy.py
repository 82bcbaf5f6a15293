"""Measure what each quantisation mode costs in accuracy, and print the tables of docs/accuracy.md."""

import argparse
import tempfile
from pathlib import Path

import torch

from trtllm_export import ExportError, convert, verify
from trtllm_export.base.options import ConvertOptions
from trtllm_export.runtime.interface import Probe, Stack
from trtllm_export.runtime.opening import open_model
from trtllm_export.runtime.rounding import FP8_MAX, round_to_fp8
from trtllm_export.runtime.text.codec import Codec
from trtllm_export.runtime.text.prompts import read_texts, shipped_texts
from trtllm_export.verification.metrics import LogitComparison
from trtllm_export.verification.token_checks import sample_tokens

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


class Rounding(Probe):
    """Rounds the inputs of some linears only: with the export's scales, or with the best scale for each token."""

    def __init__(self, *sites: str, per_token: bool = False) -> None:
        self.sites, self.per_token = sites, per_token

    def site(self, name: str, values: torch.Tensor, scale: float | None) -> torch.Tensor:
        if name not in self.sites or scale is None:
            return values
        return round_to_fp8(values, values.abs().amax(-1, keepdim=True) / FP8_MAX if self.per_token else scale)


SITES = ("qkv", "dense", "fc", "proj")
CAUSES = {
    "weights only": Rounding(),
    **{f"weights and the input of `{site}`": Rounding(site) for site in SITES},
    "everything": Rounding(*SITES),
    "everything, with a scale for each token": Rounding(*SITES, per_token=True),
}


def all_logits(stack: Stack, ids: torch.Tensor, probe: Probe) -> torch.Tensor:
    hidden, step = stack.begin(ids)
    for index in range(stack.spec.layers):
        hidden = stack.layer(index)(hidden, step, probe)
    return stack.logits(stack.final_norm(hidden).flatten(0, 1), slice(0, stack.spec.vocab))


@torch.inference_mode()
def print_causes(model: str, arguments: argparse.Namespace) -> None:
    print_header(["Rounded to FP8", "Change", "KL"])
    with tempfile.TemporaryDirectory() as scratch:
        export = Path(scratch) / "export"
        convert(model, export, dtype="bfloat16", quantize="fp8", device=arguments.device)
        sides = [open_model(path, {}, "float32") for path in (model, export)]
        original, quantised = (side.backend.stacks(torch.device(arguments.device))[""] for side in sides)
        assert sides[1].tokenizer  # calibration has used it
        texts = read_texts(arguments.text) if arguments.text else shipped_texts("evaluation")
        codec, spec = Codec(sides[1].tokenizer, model), original.spec
        sample = sample_tokens(codec, texts, arguments.tokens, spec.vocab, spec.context)
        ids = torch.tensor(sample.rows)
        expected = all_logits(original, ids, Probe())
        for name, probe in CAUSES.items():
            comparison = LogitComparison(torch.tensor(sample.targets()).flatten())
            for blocks in zip(all_logits(quantised, ids, probe).split(1024, 1), expected.split(1024, 1), strict=True):
                comparison.add(*blocks)
            result = comparison.result()
            print_row([name, f"{result.perplexity_change:+.2%}", f"{result.kl:.4f}"])


def print_header(columns: list[str]) -> None:
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names, Hugging Face folders or NeMo checkpoints")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--text", help="text or JSON Lines; by default, verify's built-in text")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--causes", action="store_true", help="split FP8's loss by what is rounded")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for model in arguments.models:
        print(f"\n### {model}\n")
        if arguments.causes:
            print_causes(model, arguments)
            continue
        print_header(COLUMNS)
        for mode in arguments.modes:
            print_row(measure(model, mode, arguments))


if __name__ == "__main__":
    main()
