"""PEFT adapters that stay separate from the weights, so that each request can choose one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.sources.hf.peft_folder import PeftAdapter, PeftConfig, read_peft
from trtllm_export.sources.trtllm.config import ModelConfig
from trtllm_export.storage.files import DiskFolder

_IGNORED_SETTINGS = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "trainable_token_indices")
_FILES = ("adapter_config.json", "adapter_model.safetensors")
MERGE = "Merge it into the weights instead, with `convert --lora`."

# PEFT's name for each module that TensorRT-LLM can adapt, and its own.
ATTENTION = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_dense"}
LLAMA = ATTENTION | {"gate_proj": "mlp_h_to_4h", "up_proj": "mlp_gate", "down_proj": "mlp_4h_to_h"}
_GPT = ATTENTION | {"c_fc": "mlp_h_to_4h", "c_proj": "mlp_4h_to_h"}
# Not gate_up_proj: the runtime takes it to be as wide as one of its two branches.
PHI = {"qkv_proj": "attn_qkv", "o_proj": "attn_dense", "down_proj": "mlp_4h_to_h"}
_BRANCHES = {"mlp_h_to_4h", "mlp_gate"}
MODULES = {  # by how the architecture's name begins; the first that matches counts
    ("Mixtral", "Qwen3Moe"): ATTENTION,
    ("Llama", "Mistral", "Qwen", "Gemma"): LLAMA,
    ("GPT", "Starcoder", "Nemotron"): _GPT,
    ("Phi3",): PHI,
}


def adapter_flags(adapters: Sequence[Path], model: ModelConfig) -> list[str]:
    if not adapters:
        return []
    names = next((names for starts, names in MODULES.items() if model.architecture.startswith(starts)), None)
    if names is None:
        raise ExportError(f"an adapter cannot be attached to {model.architecture}", MERGE)
    modules, rank = set(), 0
    for path in adapters:
        adapter = _read_adapter(path)
        modules |= adapted_modules(path, adapter.config, adapter.weights.tensors, model.architecture, names)
        check_output_width(path, modules, model.num_attention_heads * model.head_width, model.hidden_size)
        _check_tensors(adapter, model)
        rank = max(rank, adapter.config.r)
    if names is LLAMA and modules & _BRANCHES:
        modules |= _BRANCHES  # a fused MLP adapts neither branch unless the engine is built for both
    return [
        *("--lora_plugin", "auto", "--lora_ckpt_source", "hf", "--lora_dir", *map(str, adapters)),
        *("--lora_target_modules", *sorted(modules), "--max_lora_rank", str(rank)),
    ]


def adapted_modules(
    label: object, config: PeftConfig, tensors: Iterable[str], architecture: str, names: Mapping[str, str]
) -> set[str]:
    """TensorRT-LLM's names for what an adapter adapts, if it is plain LoRA on some of `names`."""
    if fields := [name for name in _IGNORED_SETTINGS if getattr(config, name)]:
        raise ExportError(f"{label} sets {listing(fields, 'and')}", "Only plain LoRA can be attached.", MERGE)
    modules = set()
    for name in tensors:
        match = re.search(r"(\w+)\.lora_[AB]\.weight$", name)
        if not match or match[1] not in names:
            raise ExportError(
                f"{label} adapts {match[1] if match else name}, which TensorRT-LLM cannot attach",
                f"For {architecture} it takes LoRA on {listing(names, 'and')}.",
                MERGE,
            )
        modules.add(names[match[1]])
    return modules


def check_output_width(adapter: object, modules: set[str], width: int, hidden: int) -> None:
    if ATTENTION["o_proj"] in modules and width != hidden:
        raise ExportError(
            f"{adapter} adapts o_proj, which TensorRT-LLM cannot attach to this model",
            f"It takes o_proj's input to be the hidden size, {hidden}, but the heads make it {width}.",
            MERGE,
        )


def _read_adapter(path: Path) -> PeftAdapter:
    advice = "Expected a PEFT adapter's folder. `convert ADAPTER --format hf` makes one from a NeMo adapter."
    for name in _FILES:
        DiskFolder(path).require(name, advice)
    return read_peft(DiskFolder(path))


def _check_tensors(adapter: PeftAdapter, model: ModelConfig) -> None:
    """Upstream would build the engine, and find this out at the first request."""
    path = adapter.folder
    for name, tensor in adapter.weights.tensors.items():
        if not (match := re.search(r"\.(\d+)\..*\b(\w+)\.lora_([AB])\.weight$", name)):
            continue
        if ".attn.c_proj." in name:  # upstream knows a module by its last name, and would take this for the MLP's
            raise ExportError(f"{path} adapts attn.c_proj, which TensorRT-LLM cannot attach", MERGE)
        # Of each pair, one matrix touches the hidden state.
        side, axis = ("B", 0) if match[2] in ("o_proj", "down_proj", "c_proj") else ("A", -1)
        if int(match[1]) >= model.num_hidden_layers or (match[3] == side and tensor.shape[axis] != model.hidden_size):
            raise ExportError(
                f"{path} was made for another model",
                f"Its {name} is {list(tensor.shape)}, but this model has {model.num_hidden_layers} layers "
                f"of hidden size {model.hidden_size}.",
            )
