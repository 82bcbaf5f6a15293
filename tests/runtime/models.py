"""Ways to run tiny models, and to plant faults in their exports."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from trtllm_export.runtime.interface import Probe
from trtllm_export.runtime.opening import open_model

CPU = torch.device("cpu")


def load_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def layered_logits(path, *inputs):
    """The logits of a model that is run a layer at a time. T5 takes two inputs."""
    memory = None
    for stack, ids in zip(open_model(path, {}, "float32").backend.stacks(CPU).values(), inputs, strict=True):
        hidden, step = stack.begin(ids, memory)
        for index in range(stack.sizes.layers):
            hidden = stack.layer(index)(hidden, step, Probe())
        memory = stack.final_norm(hidden)
    return stack.logits(memory.flatten(0, 1), range(stack.sizes.vocab)).view(*ids.shape, -1)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change, pattern="*.safetensors"):
    """`change` alters the dictionary of each matching file's tensors."""
    for path in sorted(folder.glob(pattern)):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors)
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def edit_tensor(folder, name, change, pattern="*.safetensors"):
    edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors[name])}), pattern)
