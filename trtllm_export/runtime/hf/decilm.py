"""Llama-Nemotron, for which transformers has no class: its own Llama modules, chosen and sized for each layer."""

from copy import copy
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaForCausalLM, LlamaMLP

from trtllm_export.model.flattening import in_layers
from trtllm_export.model.tables.values.block_configs import read_block_configs


class DeciLMConfig(LlamaConfig):
    model_type = "nemotron-nas"


def decilm_config(fields: dict[str, Any]) -> DeciLMConfig:
    """The sizes that `block_configs` gives for each layer are null at the top."""
    return DeciLMConfig(**{key: value for key, value in fields.items() if value is not None and key != "model_type"})


class _LinearAttention(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.linear_attn = nn.Linear(hidden, hidden, bias=False)

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        return self.linear_attn(hidden_states), None


class _NoAttention(nn.Module):
    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        return torch.zeros_like(hidden_states), None


class _NoMlp(nn.Module):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return torch.zeros_like(hidden_states)


class DeciLMForCausalLM(LlamaForCausalLM):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        hidden, layers = config.hidden_size, config.num_hidden_layers
        sizes = {"layers": layers, "hidden": hidden, "heads": config.num_attention_heads}
        blocks = {name: in_layers(it, layers) for name, it in read_block_configs(config.block_configs, sizes).items()}
        places_in_cache = count()  # without gaps, since the first place tells how long the text is
        for index, layer in enumerate(self.model.layers):
            own = copy(config)
            own.num_key_value_heads = blocks["kv_heads"][index]
            own.intermediate_size = blocks["ffn"][index] or config.intermediate_size
            match blocks["mixer"][index]:
                case "attention":
                    layer.self_attn = LlamaAttention(own, next(places_in_cache))
                case "linear_mixer":
                    layer.self_attn = _LinearAttention(hidden)
                case None:
                    layer.input_layernorm, layer.self_attn = nn.Identity(), _NoAttention()
            match blocks["feed_forward"][index]:
                case "mlp":
                    layer.mlp = LlamaMLP(own)
                case "linear_feed_forward":
                    layer.mlp = nn.Sequential()
                    layer.mlp.add_module("linear_mlp", nn.Linear(hidden, hidden, bias=False))
                case None:
                    layer.post_attention_layernorm, layer.mlp = nn.Identity(), _NoMlp()
