import shutil
from functools import cache

import pytest
import torch

from tests.zoo import TOKENIZER, random_model
from trtllm_export import convert

_EXPERTS = {"moe_intermediate_size": 64}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_LATENT = _EXPERTS | {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "v_head_dim": 16}
_MAMBA = {"mamba_num_heads": 32, "mamba_head_dim": 4, "moe_shared_expert_intermediate_size": 64, "moe_latent_size": 64}
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
# What each of the zoo's models needs for its sizes to suit the kernels.
CHANGES = {
    "llama with biases": _WIDE,
    "qwen3": _WIDE | {"head_dim": 64},
    "phi3": _WIDE,
    "qwen3_moe": _EXPERTS,
    "qwen2_moe": _SHARED,
    "qwen3_next": _SHARED | {"linear_value_head_dim": 16},
    "deepseek_v3": _LATENT,
    "deepseek_v3 with no query rank": _LATENT | {"q_lora_rank": None},
    "nemotron_h with experts": _EXPERTS | _MAMBA,
    "llama4": {"intermediate_size": 64},
}
TEXT = "The ferry leaves at seven, and 2,048 people wait for it. Who are you? What does the river carry? " * 4


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(TEXT + "".join(map(chr, range(33, 127))))
    return path


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A tiny model's folder. Its norms are uneven, as trained ones are, so that smoothing has something to do."""

    @cache
    def make(name, **changes):
        folder, model = tmp_path_factory.mktemp("original"), random_model(name, **CHANGES.get(name, {}) | changes)
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                if key.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight")):
                    parameter.mul_(torch.randn_like(parameter).exp() / 3)
        model.bfloat16().save_pretrained(folder)
        return shutil.copytree(TOKENIZER, folder, dirs_exist_ok=True)

    return make


@pytest.fixture(scope="session")
def exported(original, text, tmp_path_factory):
    @cache
    def make(name, quantize, **options):
        runs_text = quantize != "fp8-block" and (quantize, options.get("method")) != ("int4", "round")
        out, calibration = tmp_path_factory.mktemp("export") / "out", text if runs_text else None
        return convert(original(name), out, quantize=quantize, calibration=calibration, **options).out

    return make


@pytest.fixture
def foreign(exported, tmp_path):
    """A copy to tamper with, without the export.json whose checksums would give that away."""

    def make(*arguments, **options):
        ignore = shutil.ignore_patterns("export.json")
        return shutil.copytree(exported(*arguments, **options), tmp_path / "copy", ignore=ignore)

    return make
