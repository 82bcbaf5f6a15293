"""What quantisation changes in a plan. Scales multiply on the way back: real = stored * scale."""

import math
from dataclasses import dataclass, field
from typing import Any

from trtllm_export.base.dtypes import FP8, FP8_MAX
from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import TargetOptions
from trtllm_export.base.version import __version__
from trtllm_export.model.nemo_names import NEMO_FIELDS
from trtllm_export.model.split_sizes import weight_only_problem
from trtllm_export.model.stacks import Model, Stack
from trtllm_export.model.tables.slots import Entry, LinearKey, Slot, entries
from trtllm_export.model.views import View
from trtllm_export.targets.plan import Plan, PlannedTensor
from trtllm_export.targets.splitting import Split

_ALGORITHMS = {"fp8": "FP8", "int8": "W8A16", "int4": "W4A16", None: None}
KV_CACHE_AT_RUN_TIME = (
    "A 16-bit folder gets an FP8 cache when it is served, from `kv_cache_config: {dtype: fp8}` in the file of "
    "--extra_llm_api_options."
)


@dataclass
class Scales:
    weights: dict[LinearKey, float] = field(default_factory=dict)
    inputs: dict[tuple[int, str], float] = field(default_factory=dict)  # by layer and site
    kv: dict[int, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def linear_of(slot: Slot, stack: Stack) -> LinearKey | None:
    """The embedding, the head, routers, norms and biases stay as they are."""
    role, parameter, layer, expert = slot
    site = stack.architecture.roles[role].site
    return (layer, site, expert) if site and parameter == "weight" and layer is not None else None


def _constant(shape: tuple[int, ...], *values: float) -> PlannedTensor:
    return PlannedTensor(shape, "float32", values)


class Quantizer:
    def __init__(self, mode: str | None, kv_cache: str | None, scales: Scales | None) -> None:
        self.fp8 = mode == "fp8"
        self.kv_cache = kv_cache
        self.active = bool(mode or kv_cache)
        self._algorithms = {"quant_algo": _ALGORITHMS[mode], "kv_cache_quant_algo": _ALGORITHMS[kv_cache]}
        self._scales = scales

    def _scale(self, kind: str, key: object) -> float:
        return float(getattr(self._scales, kind)[key]) if self._scales else math.nan

    def dtype_of(self, entry: Entry, stack: Stack, dtype: str) -> str:
        return FP8 if self.fp8 and linear_of(entry.slots[0], stack) else dtype

    def divide(self, view: View, entry: Entry, stack: Stack) -> View:
        linear = self.fp8 and linear_of(entry.slots[0], stack)
        return view.compute(divisor=self._scale("weights", linear)) if linear else view

    def trtllm_config(self) -> dict[str, Any]:
        return {"quantization": self._algorithms} if self.active else {}

    def trtllm_scales(self, experts: list[Entry], stack: Stack) -> dict[str, PlannedTensor]:
        """`experts` are the entries stacked in one tensor, or a dense linear's one."""
        if not self.active or (linear := linear_of(experts[0].slots[0], stack)) is None:
            return {}
        (layer, site, expert), module = linear, experts[0].name.removesuffix("weight")
        tensors = {}
        if self.fp8:
            weights = [self._scale("weights", linear_of(entry.slots[0], stack)) for entry in experts]
            tensors[f"{module}weights_scaling_factor"] = _constant(
                (1,) if expert is None else (len(weights), 1), *weights
            )
            tensors[f"{module}activation_scaling_factor"] = _constant((1,), self._scale("inputs", (layer, site)))
        if self.kv_cache and site == "qkv":
            scale = max(self._scale("kv", layer), 1.0)  # ModelOpt's floor, which it has in this format only
            tensors[f"{module.removesuffix('qkv.')}kv_cache_scaling_factor"] = _constant((1,), scale)
        return tensors

    def hf_documents(self, config: dict[str, Any], model: Model) -> dict[str, dict[str, Any]]:
        """TensorRT-LLM reads hf_quant_config.json. Other loaders read the same from config.json, in ModelOpt's form."""
        if not self.active:
            return {"config.json": config}
        self._check_unscaled_cache(model)
        stack = model.last_stack
        routers = (it.name for it in entries(stack.architecture, stack.spec, "hf") if it.slots[0].role == "moe.router")
        excluded = ["lm_head", *(name.removesuffix(".weight") for name in routers)]
        producer = {"name": "trtllm-export", "version": __version__}
        static_fp8 = {"dynamic": False, "num_bits": 8, "type": "float"}
        inline: dict[str, Any] = {
            "config_groups": {
                "group_0": {"input_activations": static_fp8, "weights": static_fp8, "targets": ["Linear"]}
            },
            "ignore": excluded,
            "quant_algo": self._algorithms["quant_algo"],
            "producer": producer,
            "quant_method": "modelopt",
        }
        if self.kv_cache:
            inline["kv_cache_scheme"] = static_fp8
        return {
            "config.json": config | {"quantization_config": inline},
            "hf_quant_config.json": {
                "producer": producer,
                "quantization": self._algorithms | {"exclude_modules": excluded},
            },
        }

    def _check_unscaled_cache(self, model: Model) -> None:
        for layer, scale in self._scales.kv.items() if self._scales else ():
            if scale > 1:
                raise ExportError(
                    f"{model} cannot be exported as hf with --kv-cache fp8",
                    f"Keys or values of layer {layer} reach {scale * FP8_MAX:,.0f}. The PyTorch backend applies no "
                    f"scale to an FP8 cache, and would clip them at {FP8_MAX:.0f}.",
                    "Leave out --kv-cache, or use --format trtllm.",
                )

    def hf_scales(self, entry: Entry, stack: Stack) -> dict[str, PlannedTensor]:
        if not self.active or (linear := linear_of(entry.slots[0], stack)) is None:
            return {}
        scales = {}
        if self.fp8:
            scales = {"weight_scale": self._scale("weights", linear), "input_scale": self._scale("inputs", linear[:2])}
        if self.kv_cache:
            cached = (slot.role[-1] for slot in entry.slots if slot.role in ("attn.k", "attn.v"))
            scales |= {f"{letter}_scale": self._scale("kv", linear[0]) for letter in cached}
        return {entry.name.removesuffix("weight") + name: _constant((), scale) for name, scale in scales.items()}


def check_quantization(model: Model, plan: Plan, split: Split, options: TargetOptions) -> None:
    mode, kv_cache = options.get("quantize"), options.get("kv_cache")
    if options.get("calibration") and mode != "fp8" and not kv_cache:
        raise ExportError("--calibration would have no effect", "It goes with --quantize fp8 or --kv-cache fp8.")
    if not mode and not kv_cache:
        return
    weight_only = mode in ("int8", "int4")
    if plan.format == "nemo" or (weight_only and plan.format == "hf"):
        cause = f"--format {plan.format} has no such form. Use --format trtllm."
    elif model.spec.stack != "causal":
        cause = "TensorRT-LLM's encoder-decoder classes load no quantised checkpoint. Export it in 16 bits."
    elif plan.dtype == "float32":
        cause = "TensorRT-LLM's quantised kernels compute in 16 bits. Pass --dtype bfloat16 or float16."
    elif plan.format == "hf" and not mode:
        cause = (
            "TensorRT-LLM loads no folder in which only the cache is quantised. "
            f"Add --quantize fp8, use --format trtllm, or leave out --kv-cache. {KV_CACHE_AT_RUN_TIME}"
        )
    elif not (cause := _size_problem(model.last_stack, split) if weight_only else ""):
        if weight_only:
            plan.notes.append(f"The files stay 16-bit: trtllm-build packs them to {mode} for the GPU that it runs on.")
        if plan.format == "hf":
            plan.notes.append(
                "transformers drops the scales of an FP8 folder, and gives wrong output. `generate` runs it."
            )
        if plan.format == "hf" and kv_cache:
            plan.notes.append("The KV cache's scales are for other loaders: TensorRT-LLM's PyTorch backend uses 1.")
        return
    option = f"--quantize {mode}" if mode else f"--kv-cache {kv_cache}"
    raise ExportError(f"{model} cannot be exported with {option}", cause)


def _size_problem(stack: Stack, split: Split) -> str:
    spec = stack.spec
    sizes = {NEMO_FIELDS[name]: getattr(spec, name) for name in ("hidden", "q_size", "ffn")}
    sizes["the fused QKV's output size"] = spec.q_size + 2 * max(spec.kv_heads, split.tp) * spec.head_size
    problem = weight_only_problem(sizes, split.tp)
    advice = "Use a smaller --tp, or --quantize fp8." if split.tp > 1 else "Use --quantize fp8."
    return f"{problem} {advice}" if problem else ""
