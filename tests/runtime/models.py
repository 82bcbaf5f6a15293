"""Ways to run tiny models, and to plant faults in their exports."""

import json

import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from trtllm_export.cli import cli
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


def nudge(tensor):
    """Moves the element in the middle to the next value of its dtype. The last one could be padding."""
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).view(-1)
    bits[len(bits) // 2] ^= 1
    return tensor


def nudge_every_tensor(folder, pattern="*.safetensors"):
    """Returns their names."""
    names = set()
    edit_tensors(
        folder, lambda tensors: names.update(name for name in tensors if nudge(tensors[name]).numel()), pattern
    )
    return names


def run_verify(model, against, *flags):
    return CliRunner().invoke(cli, ["verify", str(model), "--against", str(against), *map(str, flags)])


def verify_report(model, against, *flags):
    """What `verify --json` prints, having run only a few tokens."""
    run = run_verify(model, against, "--json", "--tokens", 8, *flags)
    assert run.stdout, run.stderr or run.exception
    report = json.loads(run.stdout)
    assert run.exit_code == (0 if report["passed"] else 1)
    return report


def wrong_tensors(report):
    return {fault["tensor"] for fault in report["wrong_weights"]}
