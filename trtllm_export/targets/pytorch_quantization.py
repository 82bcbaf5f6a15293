"""What the PyTorch backend needs of a quantised folder, beyond what it needs of any."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trtllm_export.quant.declared import Quantization
from trtllm_export.storage.tensors import Shape
from trtllm_export.targets.pytorch_backend import class_name

# By class, the environment variable that stops ranks from rounding an MLP's input while they sum it.
_FUSION_SWITCHES = {
    "LlamaForCausalLM": "TRTLLM_LLAMA_EAGER_FUSION_DISABLED",
    "DeepseekV3ForCausalLM": "TRTLLM_DEEPSEEK_EAGER_FUSION_DISABLED",
    "Glm4MoeForCausalLM": "TRTLLM_GLM_EAGER_FUSION_DISABLED",
}
_LARGEST_UNFUSED_LLAMA = 4096  # its hidden size
_FIT_THEIR_MLPS = ("DeepseekV3ForCausalLM", "Glm4MoeForCausalLM")  # to as many ranks as their blocks allow
_WITH_BLOCKS = ("FP8_BLOCK_SCALES", "NVFP4", "W4A16_AWQ", "W4A8_AWQ")
_SCALES = re.compile(r"(.*\.(\w+))\.weight_scale(?:_inv)?")
_SPLIT_BY_INPUTS = ("o_proj", "out_proj", "down_proj", "c_proj", "w2")
_SPLIT_BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "q_b_proj", "gate_proj", "up_proj", "c_fc", "w1", "w3")


@dataclass(frozen=True)
class QuantizedFolder:
    config: Mapping[str, Any]
    quantization: Quantization

    def kept_mlp_problem(self, tp: int) -> str | None:
        """Some classes ask an MLP for its input's scale if the model is quantised, and a 16-bit MLP has none."""
        name, algorithm = class_name(self.config), self.quantization.quant_algo
        if name not in _FUSION_SWITCHES or algorithm not in ("FP8", "NVFP4"):
            return None
        layers = [f"model.layers.{layer}" for layer in range(self.config["num_hidden_layers"])]
        is_fused = tp > 1 and os.environ.get(_FUSION_SWITCHES[name], "0") == "0"
        if name == "LlamaForCausalLM":
            asks = algorithm == "NVFP4" or (is_fused and self.config["hidden_size"] > _LARGEST_UNFUSED_LLAMA)
        else:  # these two see that a whole layer is 16-bit
            asks = algorithm == "NVFP4" and is_fused
            layers = [it for it in layers[: self.config.get("first_k_dense_replace", 0)] if not self._is_kept(it)]
        modules = (f"{layer}.mlp.{linear}" for layer in layers for linear in ("gate_proj", "up_proj", "gate_up_proj"))
        if not (asks and (kept := next(filter(self._is_kept, modules), None))):
            return None
        problem = f"{kept} is 16-bit, and the PyTorch backend's {name} fails on that in an {algorithm} model"
        if name == "LlamaForCausalLM" and algorithm == "NVFP4":
            return f"{problem}."
        return f"{problem} on several ranks, unless {_FUSION_SWITCHES[name]}=1 is set."

    def _is_kept(self, module: str) -> bool:
        return self.quantization.of(module).quant_algo is None

    def block_problem(self, shapes: Mapping[str, Shape], tp: int, expert_tp: int) -> str | None:
        """Ranks share out a matrix's scales as they do its values, so each must get whole blocks."""
        if self.quantization.quant_algo not in _WITH_BLOCKS:
            return None
        for name, shape in shapes.items():
            if len(shape) != 2 or not (match := _SCALES.fullmatch(name)):
                continue
            module, linear = match.groups()
            ranks = expert_tp if ".experts." in module else self._ranks(module, linear, tp)
            if linear in _SPLIT_BY_INPUTS and shape[1] % ranks:
                side, blocks = "inputs", shape[1]
            elif linear in _SPLIT_BY_OUTPUTS and shape[0] % ranks:
                side, blocks = "outputs", shape[0]
            else:
                continue
            return f"{module} is quantised in blocks, and {ranks} ranks cannot share the {blocks} along its {side}."
        return None

    def _ranks(self, module: str, linear: str, tp: int) -> int:
        """Into how many different pieces a linear outside the routed experts is cut."""
        if ".mlp." in module and class_name(self.config) in _FIT_THEIR_MLPS:
            return 1
        return min(tp, self.config.get("num_key_value_heads") or tp) if linear in ("k_proj", "v_proj") else tp
