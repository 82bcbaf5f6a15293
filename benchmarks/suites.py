"""Each suite prints a Markdown table of medians with their ranges, and of ratios within one run."""

import re
import shlex
import statistics
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from itertools import product

from benchmarks.timing import TOOL, Run, alternate, remove, size_of, table

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The history of the bicycle begins"
TARGETS = {"trtllm, TP 4": ["--tp", 4], "hf": ["--format", "hf"], "nemo": ["--format", "nemo"]}
SOURCES = {  # the form of the NeMo archive, and the flags that make the source out of it
    "torch_dist": ("", None),
    "zarr": ("zarr", None),
    "rank files": ("rank-files", None),
    "16 experts": ("moe", None),
    "Hugging Face": ("", ["--format", "hf"]),
    "TensorRT-LLM, TP 2": ("", ["--tp", 2]),
    "GPT, torch_dist": ("gpt", None),
    "GPT, Hugging Face": ("gpt", ["--format", "hf"]),
}
TRANSFORMERS = """
import sys, time, torch, transformers
name, dtype, prompt = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
ids = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
started = time.perf_counter()
new = model.generate(**ids, max_new_tokens=128, do_sample=False).shape[1] - ids.input_ids.shape[1]
print(f"{new / (time.perf_counter() - started):.1f} tokens/s")
"""


class Suites:
    def __init__(self, options):
        self.options = options
        self.out = options.work / "out"

    @contextmanager
    def made(self, name):
        path = self.options.work / f"{name.replace('/', '-')}.input"
        subprocess.run([sys.executable, "-m", "benchmarks.inputs", name, path], check=True)
        try:
            yield path
        finally:
            remove(path)

    @contextmanager
    def exported(self, source, *flags, name="kept"):
        path = self.options.work / name
        Run([*TOOL, "convert", source, "-o", path, *flags]).once()
        try:
            yield path
        finally:
            remove(path)

    def converting(self, source, *flags):
        return [*TOOL, "convert", source, "-o", self.out, "--no-tokenizer", *flags]

    def race(self, *commands, rounds=None, **options):
        return alternate(commands, rounds or self.options.rounds, self.out, **options)

    def copying(self, path):
        return ["cp", "-r", "--reflink=never", path, self.out]

    def beside_cp(self, source, *flags, others=(), cold=False, rounds=None):
        """Ours, `cp -r` of the same output, and any others."""
        with self.exported(source, "--no-tokenizer", *flags) as kept:
            commands = self.converting(source, *flags), self.copying(kept), *others
            state = {"cold": [source, kept]} if cold else {"writes": size_of(kept)}
            return self.race(*commands, rounds=rounds, warm_up=False, **state)  # making `kept` was that

    def convert(self):
        """Each --source at each --tp and --dtype, beside cp and the --peer."""
        row = table("convert", "Source", "TP", "dtype", "Ours", "Peak", "cp", "Ours / cp", "Peer", "Peer / ours")
        options = self.options

        def measure(source):
            for tp, dtype in product(options.tp, options.dtype):
                flags = ["--tp", tp, "--dtype", dtype]
                peer = [[*shlex.split(options.peer), source, self.out, *flags]] if options.peer else []
                ours, cp, *peers = self.beside_cp(source, *flags, others=peer)
                versus = [f"{seconds(it)}, {it.peak} MiB | {ratio(it, ours)}" for it in peers] or [" | "]
                row(source.name, tp, dtype, *against(ours, cp), *versus)

        for source in options.source:
            measure(source)
        if not options.source:
            with self.made("1b") as source:
                measure(source)

    def paths(self):
        """Every form of source to every format, and the casts and merges, at 3 GB and 5 GB."""
        for size in ("small", "large"):
            row = table(f"paths, {size}: time over cp's, and peak", "Source", *TARGETS)
            for name, (form, flags) in SOURCES.items():
                with self.made(f"{size}/{form}") as archive:
                    made = self.exported(archive, "--no-tokenizer", *flags, name="source") if flags else None
                    with made or nullcontext(archive) as source:
                        row(name, *(brief(*self.beside_cp(source, *target)) for target in TARGETS.values()))
            with self.made(f"{size}/") as source, self.made(f"{size}/lora") as adapter:
                for name, flags in (("To float16", ["--dtype", "float16"]), ("LoRA, rank 16", ["--lora", adapter])):
                    row(name, *(brief(*self.beside_cp(source, *target, *flags)) for target in TARGETS.values()))
            with self.made(f"{size}/float32") as source:
                for dtype in ("bfloat16", "float16"):
                    commands = (self.converting(source, *target, "--dtype", dtype) for target in TARGETS.values())
                    *runs, cp = self.race(*commands, self.copying(source), writes=size_of(source))
                    row(f"float32 to {dtype}, over cp of the input", *(brief(run, cp) for run in runs))
        row = table("paths, others", "Case", "Ours", "Peak", "Baseline", "Ours / baseline", "The baseline is")
        with self.made("small/gzip") as source:
            gunzip = ["sh", "-c", 'gzip -dc "$0" > /dev/null', source]
            row("gzip", *against(*self.race(self.converting(source), gunzip, warm_up=False)), "gzip -dc")
        with self.made("1b/fp8") as source:
            plain = self.converting(source, "--format", "hf")
            commands = ([*plain, "--quantize", mode] for mode in ("fp8", "fp8-block"))
            *runs, baseline = self.race(*commands, plain, writes=size_of(source))
            for name, run in zip(("fp8, from stored scales", "fp8-block"), runs, strict=True):
                row(name, *against(run, baseline), "the plain export")

    def quantize(self):
        """The modes that calibrate, on a trained model and at 3 GB, beside the --quantize-peer."""
        row = table("quantize", "Model", "Mode", "Ours", "Peak", "Peer", "Peer's peak", "Ours / peer")

        def measure(name, source, modes, group, rounds):
            for mode in modes:
                ours = [*TOOL, "convert", source, "-o", self.out, "--format", "hf", "--quantize", mode]
                words = shlex.split(self.options.quantize_peer or "")
                peer = [[*words, source, self.out, mode, "--group", group]] if words else []
                run, *peers = self.race(ours, *peer, rounds=rounds, warm_up=False)
                row(name, mode, *cost(run), *([*cost(peers[0]), ratio(run, peers[0])] if peers else ["", "", ""]))

        with self.exported(TRAINED, "--format", "hf") as source:
            measure(TRAINED, source, ("fp8", "nvfp4", "int4"), group=64, rounds=2)  # 128 does not divide it
        with self.made("1b") as archive, self.exported(archive, "--format", "hf", "--tokenizer", TRAINED) as source:
            measure("1b", source, ("fp8", "int4"), group=128, rounds=1)

    def families(self):
        """A hybrid, 256 experts with latent attention, and GPT-OSS, at 3 GB; and verify on one layer of 6 GB."""
        row = table("families", "Case", "Ours", "Peak", "cp", "Ours / cp")
        for name in ("hybrid", "latent", "latent-expert-tp2", "gpt-oss", "gpt-oss-2048", "wide-experts"):
            with self.made(name) as source:
                row(name, *against(*self.beside_cp(source, "--format", "hf", rounds=2 * self.options.rounds + 1)))
        with self.made("one-wide-layer") as source, self.exported(source, "--no-tokenizer", "--format", "hf") as kept:
            (run,) = self.race([*TOOL, "verify", kept, "--against", source], rounds=2, warm_up=False)
            row("verify, one layer of 256 experts", *cost(run), "", "")

    def scale(self):
        """16 GB, from a cold cache."""
        row = table("scale", "Case", "Ours", "Peak", "cp", "Ours / cp")
        with self.made("8b") as source:
            row("8b, cold", *against(*self.beside_cp(source, "--tp", 2, cold=True)))

    def planning(self):
        """inspect and --dry-run, and a large tokenizer."""
        row = table("planning", "Case", "Time", "Peak")
        for name, flags in (("1b", ["--tp", 8]), ("405b", ["--tp", 8, "--pp", 16]), ("100k-chunks", ["--tp", 8])):
            with self.made(name) as source:
                runs = self.race([*TOOL, "inspect", source], self.converting(source, "--dry-run", *flags))
                for command, run in zip(("inspect", "--dry-run"), runs, strict=True):
                    row(f"{name}: {command}", *cost(run))
        with self.made("kimi-k2") as source:
            (run,) = self.race(self.converting(source, "--dry-run", "--format", "hf"))
            row("Kimi K2 with optimizer state: --dry-run", *cost(run))
        with (
            self.made("wide-vocabulary") as source,
            self.made("sentencepiece") as pieces,
            self.exported(source, "--tokenizer", pieces) as kept,
        ):
            cases = {"none": ["--no-tokenizer"], "converted": ["--tokenizer", pieces]}
            for name, flags in (cases | {"ready": ["--tokenizer", kept / "tokenizer"]}).items():
                runs = self.race([*TOOL, "inspect", source, *flags], [*TOOL, "convert", source, "-o", self.out, *flags])
                for command, run in zip(("inspect", "convert"), runs, strict=True):
                    row(f"250,000 pieces, {name}: {command}", *cost(run))

    def verify(self):
        """3 GB, and four times the layers."""
        row = table("verify", "Case", "Time", "Peak")
        for name, flags in (("1b", ["--tp", 2]), ("1b", ["--format", "hf"]), ("64-layers", ["--tp", 2])):
            with self.made(name) as source, self.exported(source, "--no-tokenizer", *flags) as kept:
                (run,) = self.race([*TOOL, "verify", kept, "--against", source], rounds=2, warm_up=False)
                row(f"{name}, {' '.join(map(str, flags))}", *cost(run))

    def generate(self):
        """Tokens a second on a trained model, beside transformers' own generate."""
        row = table("generate", "Form", "dtype", "Ours", "transformers", "Ours / transformers")
        forms = {"hf": ["--format", "hf"], "trtllm, TP 3": ["--tp", 3]}
        for (form, flags), dtype in product(forms.items(), ("bfloat16", "float32")):
            with self.exported(TRAINED, *flags) as model:
                ours = Run([*TOOL, "generate", model, PROMPT, "--greedy", "--max-new-tokens", 128, "--dtype", dtype])
                theirs = Run([sys.executable, "-c", TRANSFORMERS, TRAINED, dtype, PROMPT])
                speeds = [[speed(run) for run in (ours, theirs)] for _ in range(self.options.rounds)]
                a, b = zip(*speeds, strict=True)
                row(form, dtype, spread(a), spread(b), spread([x / y for x, y in speeds]))

    def interfaces(self):
        """Each command beside its Python function, on a tiny model and a trained one."""
        row = table("interfaces", "Model", "Command", "Command line", "Peak", "Python", "Command line / Python")
        with self.exported(TRAINED, "--format", "nemo", name="trained.nemo") as trained:
            for source in (self.options.sample, trained):
                with self.exported(source) as kept:
                    for command, flags, call in self._calls(str(source), str(kept), str(self.out)):
                        script = f"import trtllm_export as t; t.{command}({call})"
                        runs = self.race([*TOOL, command, *flags], [sys.executable, "-c", script])
                        row(source.name, command, *against(*runs))

    @staticmethod
    def _calls(source, kept, out):
        return [
            ("inspect", [source], f"{source!r}"),
            ("convert", [source, "-o", out], f"{source!r}, {out!r}"),
            ("verify", [kept, "--against", source], f"{kept!r}, {source!r}"),
            (
                "generate",
                [kept, "Hi", "--greedy", "--max-new-tokens", 16],
                f"{kept!r}, 'Hi', greedy=True, max_new_tokens=16",
            ),
            ("export", [source, "-o", out, "--no-engine"], f"{source!r}, {out!r}, no_engine=True"),
            ("build", [kept, "-o", out, "--dry-run"], f"{kept!r}, {out!r}, dry_run=True"),
        ]


def spread(values):
    """The median and the range."""
    ends = f" ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{ends}"


def seconds(run):
    return f"{spread(run.seconds)} s"


def cost(run):
    return seconds(run), f"{run.peak} MiB"


def ratio(a, b):
    """Taken round by round, since the machine's speed drifts."""
    return spread([x / y for x, y in zip(a.seconds, b.seconds, strict=True)])


def brief(ours, baseline):
    return f"{ratio(ours, baseline)}, {ours.peak} MiB"


def against(ours, baseline):
    return *cost(ours), seconds(baseline), ratio(ours, baseline)


def speed(run):
    run.once()
    return float(re.search(r"([\d.]+) tokens/s", run.output)[1])
