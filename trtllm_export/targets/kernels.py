"""`choose_recipe`: what the options ask to be quantised, unless TensorRT-LLM could not run the result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.base.options import TargetOptions, method_of
from trtllm_export.model.facts import facts_at
from trtllm_export.model.nemo_names import NEMO_FIELDS
from trtllm_export.model.sites import Site, sites_of
from trtllm_export.model.split import Split
from trtllm_export.model.split_sizes import weight_only_problem
from trtllm_export.model.stacks import Model, Stack
from trtllm_export.model.tables.matching import TARGETS, can_express, require_expressible
from trtllm_export.model.tables.slots import Entry, Slot, entries
from trtllm_export.quant.schemes import Fp8, Fp8Block, Int4, Nvfp4, Scheme
from trtllm_export.targets.plan import Plan
from trtllm_export.targets.pytorch_backend import KV_CACHE_AT_RUN_TIME, lacks_class
from trtllm_export.targets.recipe import Recipe

# The first whose blocks fit the model is taken. INT8 has none: `trtllm-build` rounds those weights itself.
_SCHEMES: dict[str | None, list[Scheme | None]] = {
    "fp8": [Fp8()],
    "fp8-block": [Fp8Block()],
    "nvfp4": [Nvfp4()],
    "int4": [Int4((1, 128)), Int4((1, 64))],
    "int8": [None],
    None: [None],
}
_EXPERTS_ONLY = "GptOssForCausalLM"  # its loader takes NVFP4 experts beside 16-bit attention, and nothing else of ours
# By class and mode, the sites whose tensors the PyTorch backend cuts up as if each row had its own bytes and scales.
_CUT_BY_ROWS: dict[tuple[str, str | None], tuple[str, ...]] = {
    ("Phi3ForCausalLM", "int4"): ("qkv", "fc"),
    ("Phi3ForCausalLM", "fp8-block"): ("qkv", "fc"),
    ("NemotronHForCausalLM", "int4"): ("mixer_in",),
}


def choose_recipe(model: Model, plan: Plan, split: Split, options: TargetOptions, store: Path) -> Recipe:
    stack, mode = model.last_stack, options.get("quantize")
    if options.get("method") == "gptq" and mode in ("int8", "fp8-block"):
        raise ExportError(f"--quantize {mode} is only ever rounded", "Leave out --method.")
    option = f"--quantize {mode}" if mode else "--kv-cache fp8"
    if plan.format != "nemo":
        require_expressible(stack.architecture, plan.format, stack.spec, model, model.suspects)
    if cause := _format_problem(model, plan, options):
        raise ExportError(f"{model} cannot be exported with {option}", cause)
    linears = _Linears(stack, plan.format, split, _not_kept(stack, plan.format, options.get("keep") or ()))
    if mode and not linears.sites:
        raise ExportError(f"--keep leaves nothing of {model} to quantise", "Give it a narrower pattern.")
    if cause := linears.problem(mode):
        others = [f"--quantize {other}" for other in _SCHEMES if other and not linears.problem(other)]
        advice = f"With these options, {listing(others)} would work." if others else "Export it in 16 bits."
        smaller = " Or try a smaller --tp." if split.tp > 1 else ""
        raise ExportError(f"{model} cannot be exported with {option}", cause, advice + smaller)
    scheme = next(scheme for scheme in _SCHEMES[mode] if not scheme or not linears.size_problem(scheme))
    compensated = method_of(options) == "gptq"
    sites = [site for site in linears.sites if mode and _takes(scheme, site, stack)]
    kv_cache = bool(options.get("kv_cache"))
    recipe = Recipe(stack, plan.format, plan.dtype, store, scheme, compensated, kv_cache, sites, linears.stacked)
    if options.get("keep") and (cause := _stage_problem(recipe, split) or _bias_problem(recipe, split)):
        raise ExportError(f"{model} cannot be exported with this --keep", cause)
    if options.get("calibration") and not recipe.needs_inputs and not kv_cache:
        raise ExportError("--calibration would have no effect", f"{option} with --method round runs no text.")
    plan.notes += _notes(recipe)
    return recipe


def _takes(scheme: Scheme | None, site: Site, stack: Stack) -> bool:
    """Whether TensorRT-LLM loads the site in that scheme. Only latent attention has sites that it may not."""
    roles = {slot.role for slot in site.slots}
    if "latent.kv_down" in roles:  # its loader drops any other scales without a word
        return isinstance(scheme, Fp8Block) or (isinstance(scheme, Nvfp4) and "latent.q_down" in roles)
    if site.name != "kv_up":
        return True
    # The kernels multiply by pieces of it, which must be whole blocks.
    facts = facts_at(stack.spec, site.layer)
    return isinstance(scheme, Fp8Block) and not any(facts[it] % scheme.block[0] for it in ("nope_size", "value_size"))


def _class_of(stack: Stack) -> str:
    return str(stack.architecture.hf.config["architectures"][0]) if stack.architecture.hf else ""


def _has_format(stack: Stack, format: str) -> bool:
    return can_express(stack.architecture, format, stack.spec)


def _needs_engine(stack: Stack) -> bool:
    """Whether TensorRT-LLM runs it as an engine, but has no class for its folder."""
    name = _class_of(stack)
    return bool(name) and _has_format(stack, "trtllm") and lacks_class({"architectures": [name]}, None)


def _use_format(stack: Stack, *formats: str) -> str:
    """A sentence to append, which names only those in which this model can be quantised."""
    able = [it for it in formats if _has_format(stack, it) and not (it == "hf" and _needs_engine(stack))]
    return f" Use --format {listing(able)}." if able else ""


def _format_problem(model: Model, plan: Plan, options: TargetOptions) -> str | None:
    stack, mode, kv_cache = model.last_stack, options.get("quantize"), options.get("kv_cache")
    if model.spec.stack != "causal":
        return "TensorRT-LLM's encoder-decoder classes load no quantised checkpoint. Export it in 16 bits."
    if plan.format == "nemo":
        return f"--format nemo has no such form.{_use_format(stack, *TARGETS)}"
    if plan.dtype == "float32":
        return "TensorRT-LLM's quantised kernels compute in 16 bits. Pass --dtype bfloat16 or float16."
    if mode == "fp8-block" and plan.dtype != "bfloat16":
        return "Its kernels compute in bfloat16. Pass --dtype bfloat16."
    if kv_cache and (mode == "fp8-block" or model.spec.facts["mixer"] != "attention"):
        return f"Such a folder has no place for the cache's scales. Leave out --kv-cache. {KV_CACHE_AT_RUN_TIME}"
    if plan.format == "hf" and not mode:
        or_engine = ", use --format trtllm," if _has_format(stack, "trtllm") else ""
        return (
            "TensorRT-LLM loads no folder in which only the cache is quantised. "
            f"Add --quantize fp8{or_engine} or leave out --kv-cache. {KV_CACHE_AT_RUN_TIME}"
        )
    if plan.format == "hf" and _needs_engine(stack):
        other_mode = " with --quantize fp8" if mode == "fp8-block" else ""
        return f"TensorRT-LLM 1.3's PyTorch backend has no {_class_of(stack)}. Use --format trtllm{other_mode}."
    return None


def _not_kept(stack: Stack, format: str, patterns: Sequence[str]) -> list[Site]:
    """A pattern spares all that loaders fuse with what it names: a whole site, or all of a layer's experts."""

    def unit(slot: Slot) -> tuple[int | None, str | None]:
        return slot.layer, stack.architecture.roles[slot.role].site if slot.expert is None else "all experts"

    formats = {format, *(["hf"] if _has_format(stack, "hf") else [])}
    every = [entry for naming in formats if patterns for entry in entries(stack.architecture, stack.spec, naming)]
    kept = set()
    for pattern in patterns:
        if not (named := [entry for entry in every if fnmatchcase(f".{entry.name}.", f"*.{pattern}.*")]):
            raise ExportError(
                f"--keep {pattern} names no tensor",
                "Give whole parts of a name, such as down_proj or 'layers.0.*_attn'.",
            )
        kept |= {unit(entry.slots[0]) for entry in named if entry.slots[0].parameter == "weight"}
    sites = [site for site in sites_of(stack) if unit(site.slots[0]) not in kept]
    return [site for site in sites if site.expert is not None] if _class_of(stack) == _EXPERTS_ONLY else sites


def _stage_problem(recipe: Recipe, split: Split) -> str | None:
    """Pipeline stages share one list of what stays 16-bit, but each numbers its layers from 0."""
    quantised: dict[int, set[str]] = defaultdict(set)
    for site in recipe.sites:
        quantised[site.layer].add(site.name)
    for stage in range(1, split.pp):
        for place, layer in enumerate(split.layers_of(stage, recipe.stack.spec.layers)):
            if quantised[place] != quantised[layer]:
                return (
                    f"It treats layers {place} and {layer} differently, but they have the same name in their pipeline "
                    "stages. Spare the same in both, or leave out --pp."
                )
    return None


def _bias_problem(recipe: Recipe, split: Split) -> str | None:
    """INT4's loader leaves a row-parallel bias on the first rank only, but a 16-bit linear needs it on each."""
    stack = recipe.stack
    for slot in stack.views if isinstance(recipe.scheme, Int4) and split.tp > 1 else ():
        is_row_bias = slot.parameter == "bias" and stack.architecture.roles[slot.role].split == "columns"
        if is_row_bias and slot._replace(parameter="weight") not in recipe.site_of:
            return (
                f"It spares layer {slot.layer}'s {slot.role}, whose bias an INT4 engine would lose on all ranks but "
                "the first. Quantise that too, or leave out --tp."
            )
    return None


class _Linears:
    """Those that are to be quantised, as one format stores them."""

    def __init__(self, stack: Stack, format: str, split: Split, sites: list[Site]) -> None:
        self.stack, self.format, self.split, self.sites = stack, format, split, sites
        first_slots = {slot: site for site in sites if not site.expert for slot in site.slots}
        self.entries: dict[Site, list[Entry]] = defaultdict(list)  # the first expert stands for the rest
        for entry in entries(stack.architecture, stack.spec, format):
            if site := first_slots.get(entry.slots[0]):
                self.entries[site].append(entry)
        self.stacked = frozenset(site.name for site, it in self.entries.items() if it[0].stacked and format == "hf")

    def problem(self, mode: str | None) -> str | None:
        has_experts = any(site.expert is not None for site in self.entries)
        if (mode, self.format) == ("int8", "hf"):
            return "--format hf has no such form." + _use_format(self.stack, "trtllm")
        if (mode, self.format) == ("fp8-block", "trtllm"):
            return "No engine loads it." + _use_format(self.stack, "hf")
        if self.format == "hf" and _class_of(self.stack) == _EXPERTS_ONLY and mode != "nvfp4":
            return f"TensorRT-LLM's {_EXPERTS_ONLY} has no such form."
        if has_experts and mode == "int4":
            return "TensorRT-LLM's fused experts have no W4A16_AWQ form. --keep experts would spare them."
        if has_experts and (mode, self.format) == ("nvfp4", "trtllm"):
            return "An engine's loader takes no NVFP4 experts." + _use_format(self.stack, "hf")
        if self.stacked and mode == "fp8-block":
            return "Its experts are stored in one tensor, which no loader takes with blocks of scales."
        cut = _CUT_BY_ROWS.get((_class_of(self.stack), mode), ()) if self.format == "hf" else ()
        if name := next((stored[0].name for site, stored in self.entries.items() if site.name in cut), None):
            return f"TensorRT-LLM's loader cannot take {name} apart in that form. --keep would spare it."
        if mode == "int8":
            return self._int8_problem()
        problems = [self.size_problem(scheme) if scheme else None for scheme in _SCHEMES[mode]]
        return problems[-1] if all(problems) else None

    def _int8_problem(self) -> str | None:
        spec, tp = self.stack.spec, self.split.tp
        sizes = {NEMO_FIELDS[name]: getattr(spec, name) for name in ("hidden", "q_size", "ffn")}
        sizes["the fused QKV's output size"] = spec.q_size + 2 * max(spec.kv_heads, tp) * spec.head_size
        return weight_only_problem(sizes, tp)

    def size_problem(self, scheme: Scheme) -> str | None:
        for site, stored in self.entries.items():
            for entry in stored if _takes(scheme, site, self.stack) else ():
                for side, size, multiple in self._demands(scheme, site, entry):
                    if size % multiple:
                        where = f" at TP {self.split.tp}" if self.split.tp > 1 else ""
                        return (
                            f"{entry.name} has {size:,} {side}, but its kernels{where} need a multiple of {multiple}."
                        )
        return None

    def _demands(self, scheme: Scheme, site: Site, entry: Entry) -> Iterator[tuple[str, int, int]]:
        """Sizes over all ranks, each with what must divide it."""
        roles, views, tp = self.stack.architecture.roles, self.stack.views, self.split.tp
        shares = [self.split.shard(views[it], roles[it.role], it, 0, entry.facts["kv_heads"]) for it in entry.slots]
        down, across = (1, tp) if roles[entry.slots[0].role].split == "columns" else (tp, 1)
        outputs, group = down * sum(share.height for share in shares), scheme.block[1]
        if isinstance(scheme, Nvfp4):
            yield "inputs", site.width, across * (32 if site.expert is None else 64)
            yield "outputs", outputs, down * 32
        elif isinstance(scheme, Int4):  # an engine's layer pads itself to this, and its loader does not
            yield "inputs", site.width, group * tp
            yield "outputs", outputs, group * tp if self.format == "trtllm" else 16
        elif isinstance(scheme, Fp8Block):
            yield "inputs", site.width, group
            if entry is not self.entries[site][-1]:  # loaders put the next one's blocks below its own
                yield "outputs", outputs, group


def _notes(recipe: Recipe) -> Iterator[str]:
    if recipe.sites and not recipe.scheme:
        yield "The files stay 16-bit: trtllm-build packs them to int8 for the GPU that it runs on."
    if recipe.format == "hf" and not isinstance(recipe.scheme, Fp8Block):
        yield "transformers does not know ModelOpt's formats, and fails or gives wrong output. `generate` runs it."
    if recipe.format == "hf" and recipe.kv_cache:
        yield "The KV cache's scales are for other loaders: TensorRT-LLM's PyTorch backend uses 1."
    if _class_of(recipe.stack) == _EXPERTS_ONLY:
        yield "Only the experts are quantised, since TensorRT-LLM loads this family's attention in 16 bits."
