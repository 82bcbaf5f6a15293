"""Tiny models with random weights, and ways to plant faults in their exports."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import LLAMA_NEMO2
from trtllm_export.runtime.interface import Probe
from trtllm_export.runtime.opening import open_model

TOKENIZER = LLAMA_NEMO2 / "context/nemo_tokenizer"
CPU = torch.device("cpu")
_SHARED = {"vocab_size": 384, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_GPT = _SHARED | {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 160}
_BASE = _SHARED | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA = _BASE | {"head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 24}
_EXPERTS = {"num_experts_per_tok": 2}
CONFIGS = {
    "llama": ("llama", _BASE | {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 64}}),
    "wide": ("llama", _BASE | {"hidden_size": 128, "tie_word_embeddings": True}),  # weight-only needs 64 per rank
    "mistral": ("mistral", _BASE | {"head_dim": 32, "sliding_window": 8}),
    "long_window": ("mistral", _BASE | {"sliding_window": 4096, "max_position_embeddings": 32768}),
    "mixtral": ("mixtral", _BASE | _EXPERTS | {"num_local_experts": 4}),
    "qwen2": ("qwen2", _BASE),
    "qwen3": ("qwen3", _BASE | {"head_dim": 16, "num_key_value_heads": 4}),
    "qwen3_moe": ("qwen3_moe", _BASE | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32, "head_dim": 16}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"sliding_window_pattern": 2}),
    "gpt2": ("gpt2", _GPT),
    "starcoder": ("gpt_bigcode", _GPT),
    "nemotron": ("nemotron", _BASE),
    "stablelm": ("stablelm", _BASE | {"partial_rotary_factor": 0.5}),
    "phi3": ("phi3", _BASE | {"original_max_position_embeddings": 160}),
    "glm": ("glm", _BASE | {"head_dim": 16}),
}


def save_random_model(name, folder, dtype):
    kind, fields = CONFIGS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **fields))
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn_like(parameter)
            parameter.copy_(parameter + 0.25 * noise if parameter.ndim == 1 else 0.12 * noise)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    shutil.copytree(TOKENIZER, folder, dirs_exist_ok=True)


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
