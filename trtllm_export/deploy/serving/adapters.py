"""PEFT adapters for the PyTorch backend, which loads one from the folder that a request names."""

from collections.abc import Iterable, Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.deploy.building.adapters import ATTENTION, LLAMA, MERGE, PHI, adapted_modules, check_output_width
from trtllm_export.sources.hf.peft_folder import PeftConfig, read_peft
from trtllm_export.storage.files import DiskFolder

# From the source of 1.3.0rc3. Its Mistral passes over an adapter's MLP, and its Qwen fails at the first request.
_MODULES = {
    "LlamaForCausalLM": LLAMA,
    "Gemma3ForCausalLM": LLAMA,
    "MistralForCausalLM": ATTENTION,
    "Phi3ForCausalLM": PHI,
}


def adapter_folder(number: int) -> str:
    """Within a model's folder, as within an engine's."""
    return f"lora/{number}"


def backend_modules(label: object, config: PeftConfig, tensors: Iterable[str], model: Mapping[str, Any]) -> set[str]:
    """The backend's names for what an adapter adapts. `model` is the base's config.json."""
    architecture = (model.get("architectures") or ["a model of no class"])[0]
    if (names := _MODULES.get(architecture)) is None:
        raise ExportError(
            f"the PyTorch backend cannot attach an adapter to {architecture}",
            f"It can to {listing(_MODULES, 'and')}.",
            MERGE,
        )
    modules = adapted_modules(label, config, tensors, architecture, names)
    if model.get("head_dim"):
        check_output_width(label, modules, model["num_attention_heads"] * model["head_dim"], model["hidden_size"])
    return modules


def attached_adapters(path: Path) -> list[Path]:
    return list(takewhile(Path.is_dir, (path / adapter_folder(number) for number in count())))


def lora_config(adapters: list[Path], model: Mapping[str, Any]) -> dict[str, Any]:
    """The backend's option that makes room for all of them at once."""
    modules, rank = set(), 0
    for path in adapters:
        adapter = read_peft(DiskFolder(path))
        modules |= backend_modules(path, adapter.config, adapter.weights.tensors, model)
        rank = max(rank, adapter.config.r)
    room = {"max_loras": len(adapters), "max_cpu_loras": len(adapters)}
    return {"lora_target_modules": sorted(modules), "max_lora_rank": rank, **room}
