"""PEFT adapters that stay separate from the weights, so that each request can choose one."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.model.spec import Size
from trtllm_export.sources.trtllm.config import ModelConfig
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import DiskFolder, File
from trtllm_export.storage.safetensors import read_safetensors

FILES = ("adapter_config.json", "adapter_model.safetensors")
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


class _PeftConfig(Struct):
    r: Size
    lora_alpha: float
    target_modules: list[str]
    peft_type: str = "LORA"
    # TensorRT-LLM would ignore these, and give wrong output.
    use_dora: bool = False
    bias: str = "none"
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: list[str] | None = None


def adapter_flags(adapters: Sequence[Path], model: ModelConfig) -> list[str]:
    if not adapters:
        return []
    names = next((names for starts, names in MODULES.items() if model.architecture.startswith(starts)), None)
    if names is None:
        raise ExportError(f"an adapter cannot be attached to {model.architecture}", MERGE)
    configs = [_read_adapter(adapter) for adapter in adapters]
    modules = set()
    for adapter, config in zip(adapters, configs, strict=True):
        targets = {target.rpartition(".")[2] for target in config.target_modules}
        if unknown := targets - set(names):
            raise ExportError(
                f"{adapter} adapts {listing(sorted(unknown), 'and')}, which TensorRT-LLM cannot attach",
                f"For {model.architecture} it knows {listing(names, 'and')}.",
                MERGE,
            )
        if "o_proj" in targets:
            check_output_width(adapter, model.num_attention_heads * model.head_width, model.hidden_size)
        _check_tensors(adapter, model)
        modules |= {names[target] for target in targets}
    if names is LLAMA and modules & _BRANCHES:
        modules |= _BRANCHES  # a fused MLP adapts neither branch unless the engine is built for both
    return [
        *("--lora_plugin", "auto", "--lora_ckpt_source", "hf", "--lora_dir", *map(str, adapters)),
        *("--lora_target_modules", *sorted(modules), "--max_lora_rank", str(max(config.r for config in configs))),
    ]


def check_output_width(adapter: object, width: int, hidden: int) -> None:
    if width != hidden:
        raise ExportError(
            f"{adapter} adapts o_proj, which TensorRT-LLM cannot attach to this model",
            f"It takes o_proj's input to be the hidden size, {hidden}, but the heads make it {width}.",
            MERGE,
        )


def _read_adapter(path: Path) -> _PeftConfig:
    advice = "Expected a PEFT adapter's folder. `convert ADAPTER --format hf` makes one from a NeMo adapter."
    file, _ = (DiskFolder(path).require(name, advice) for name in FILES)
    config = typed(read_json(file), _PeftConfig, f"{file} cannot be used")
    unsupported = {
        "peft_type": config.peft_type != "LORA",
        "bias": config.bias != "none",
        **{name: getattr(config, name) for name in ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save")},
    }
    if fields := [name for name, present in unsupported.items() if present]:
        raise ExportError(f"{file} sets {listing(fields, 'and')}", "Only plain LoRA can be attached.", MERGE)
    return config


def _check_tensors(path: Path, model: ModelConfig) -> None:
    """Upstream would build the engine, and find this out at the first request."""
    for name, tensor in read_safetensors(File.at(path / FILES[1])).items():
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
