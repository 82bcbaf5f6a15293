"""Refuse a Hugging Face folder that the PyTorch backend would run wrongly, or find up to what length it is right."""

from pathlib import Path
from typing import NamedTuple

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.deploy.serving.llm_options import LlmOptions
from trtllm_export.quant.declared import Quantization
from trtllm_export.sources.hf.weights import weight_files
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import DiskFolder
from trtllm_export.targets.pytorch_backend import KV_CACHE_AT_RUN_TIME, check_split, lacks_class, shortfalls


class Cap(NamedTuple):
    tokens: int
    reason: str

    @property
    def note(self) -> str:
        return f"Sequences are limited to {self.tokens:,} tokens. {self.reason}"


def check_folder(path: Path, version: str | None, tp: int, pp: int, options: LlmOptions) -> Cap | None:
    """The model is judged as the user's options change it. A version of None stands for any release."""
    folder = DiskFolder(path)
    file = folder.require("config.json")
    config = read_json(file) | options.section("model_kwargs")
    brings_own_class = options.get("custom_module_dirs") and lacks_class(config, version)
    if brings_own_class or options.get("backend") not in (None, "pytorch"):
        return None
    backend = f"The PyTorch backend of TensorRT-LLM {version}" if version else "TensorRT-LLM's PyTorch backend"
    found = shortfalls(config, version, file)
    if faults := [it for it in found if it.right_up_to is None]:
        advice = dict.fromkeys(it.advice for it in faults)
        raise ExportError(f"{path} would not run rightly", *(it.sentence(backend) for it in faults), *advice)
    _check_quantization(folder)
    _check_weight_files(folder, path)
    check_split(
        config,
        path,
        options.count("tensor_parallel_size") or tp,
        options.count("pipeline_parallel_size") or pp,
        options.count("moe_expert_parallel_size") or 1,
        split_attention=not options.file.get("enable_attention_dp"),
    )
    return min((Cap(it.right_up_to, it.sentence(backend)) for it in found if it.right_up_to), default=None)


def _check_quantization(folder: DiskFolder) -> None:
    file = folder.file("hf_quant_config.json")
    if file and typed(read_json(file).get("quantization"), Quantization, f"{file} cannot be used").quant_algo is None:
        raise ExportError(
            f"{file} has no quant_algo, so TensorRT-LLM would refuse it",
            f"If only the KV cache is quantised, delete that file. {KV_CACHE_AT_RUN_TIME}",
        )


def _check_weight_files(folder: DiskFolder, path: Path) -> None:
    """The backend reads every safetensors file and no index, where transformers does the opposite."""
    if folder.file("adapter_config.json"):
        raise ExportError(
            f"{path} holds an adapter, which the PyTorch backend would ignore",
            "Merge it into the weights, or move adapter_config.json and its weights to a folder of their own.",
        )
    named = {Path(str(file)).name for file in weight_files(folder)}
    if not any(name.endswith(".safetensors") for name in named):
        return
    present = {file.name for file in path.glob("[!.]*.safetensors") if "consolidated" not in file.name}
    if stray := sorted(present - named):
        raise ExportError(
            f"{path} holds {listing(stray, 'and')} beside the model's own weights",
            "The PyTorch backend would load them together. Move what is not the model's elsewhere.",
        )
