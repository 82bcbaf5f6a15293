"""`export --format hf --adapter`: adapters that are written beside the model, each in a folder of its own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.deploy.serving.adapters import adapter_folder, backend_modules
from trtllm_export.model.views import View
from trtllm_export.sources.adapters.lora import differences, refuse_differences
from trtllm_export.sources.adapters.peft_merge import merge_peft
from trtllm_export.sources.checkpoint import Checkpoint, open_checkpoint
from trtllm_export.sources.hf.peft_folder import CONFIG_NAME, Peft, PeftConfig, read_peft
from trtllm_export.sources.locate import locate
from trtllm_export.storage.documents import read_json, typed
from trtllm_export.storage.files import Folder
from trtllm_export.targets.peft import plan_peft
from trtllm_export.targets.plan import Plan, PlannedTensor, WeightFile


def attach_adapters(adapters: Sequence[PathArg], base: Checkpoint, plan: Plan, scratch: Path | None) -> None:
    """Add them to the base's plan. Their files come to count as the base's source."""
    for number, path in enumerate(adapters):
        folder = locate(path, scratch).folder
        own = _copy_peft(folder, base) if Peft.detect(folder) else _convert_megatron(path, base, scratch)
        (file,), document = own.files, own.documents[CONFIG_NAME]
        config = typed({name: it for name, it in document.items() if it is not None}, PeftConfig, str(path))
        backend_modules(path, config, file.tensors, plan.documents["config.json"])
        plan.files.append(WeightFile(f"{adapter_folder(number)}/{file.path}", file.tensors))
        plan.documents[f"{adapter_folder(number)}/{CONFIG_NAME}"] = document
        plan.notes.append(f"{path} is attached as {adapter_folder(number)}, for `serve`. It is not verified.")


def _copy_peft(folder: Folder, base: Checkpoint) -> Plan:
    adapter, stack = read_peft(folder), base.last_stack
    merge_peft(adapter, [replace(stack, views=dict(stack.views))], base)  # into a copy, to see that it fits
    base.weights.files += adapter.weights.files
    tensors = {name: PlannedTensor(it.shape, it.dtype, View.of(it)) for name, it in adapter.weights.tensors.items()}
    documents = {CONFIG_NAME: read_json(folder.require(CONFIG_NAME))}
    return Plan("hf", adapter.weights.main_dtype, [WeightFile("adapter_model.safetensors", tensors)], documents)


def _convert_megatron(path: PathArg, base: Checkpoint, scratch: Path | None) -> Plan:
    opened = open_checkpoint(path, scratch=scratch, no_tokenizer=True)
    if opened.adapter is None:
        raise ExportError(f"{opened} is a whole model", "--adapter takes a PEFT, NeMo or Bridge adapter.")
    refuse_differences(opened.adapter, opened.spec, base.spec, differences(opened.spec, base.spec), base)
    base.weights.files += opened.weights.files
    return plan_peft(replace(opened, stacks=base.stacks), opened.adapter, {"format": "hf"})
