"""Refuse a Hugging Face folder that the PyTorch backend would run wrongly, or find up to what length it is right."""

from pathlib import Path
from typing import Any, NamedTuple

from trtllm_export.base.errors import ExportError, listing
from trtllm_export.deploy.serving.llm_options import LlmOptions
from trtllm_export.model.tables.loading import built_in_architectures
from trtllm_export.model.tables.matching import can_express
from trtllm_export.quant.declared import Quantization
from trtllm_export.sources.fields import Fields
from trtllm_export.sources.hf.config import describe_hf
from trtllm_export.sources.hf.quantization import read_quantization
from trtllm_export.sources.hf.weights import read_hf_weights, weight_files
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import DiskFolder
from trtllm_export.targets.pytorch_backend import KV_CACHE_AT_RUN_TIME, check_split, lacks_class, shortfalls
from trtllm_export.targets.pytorch_quantization import QuantizedFolder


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
        advice = dict.fromkeys(it.advice(_has_engine(config, file)) for it in faults)
        raise ExportError(f"{path} would not run rightly", *(it.sentence(backend) for it in faults), *advice)
    _check_quantization(folder)
    _check_weight_files(folder, path)
    tp, pp = options.count("tensor_parallel_size") or tp, options.count("pipeline_parallel_size") or pp
    ep, split_attention = options.count("moe_expert_parallel_size") or 1, not options.file.get("enable_attention_dp")
    quantized = QuantizedFolder(config, _declared(folder, config))
    if cause := quantized.kept_mlp_problem(tp=1):
        raise ExportError(f"{path} would not run", cause, "Quantise the model again, with those linears.")
    tensors = read_hf_weights(folder).tensors if tp > 1 and quantized.quantization.quant_algo else {}
    shapes = {name: tensor.shape for name, tensor in tensors.items()}

    def weights_problem(size: int) -> str | None:
        outside_experts = size if split_attention else 1
        problem = quantized.kept_mlp_problem(outside_experts)
        return problem or quantized.block_problem(shapes, outside_experts, max(size // ep, 1))

    check_split(config, path, tp, pp, ep, split_attention, weights_problem)
    return min((Cap(it.right_up_to, it.sentence(backend)) for it in found if it.right_up_to), default=None)


def _has_engine(config: dict[str, Any], label: object) -> bool:
    try:
        description = describe_hf(Fields(config, label), built_in_architectures())
    except ExportError:  # nor could `convert` read it
        return False
    assert description.architecture is not None
    return can_express(description.architecture, "trtllm", description.specs[""])


def _declared(folder: DiskFolder, config: dict[str, Any]) -> Quantization:
    try:
        return read_quantization(folder, config.get("quantization_config"))
    except ExportError:  # the backend knows more formats than this package does, and speaks for those itself
        return Quantization()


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
