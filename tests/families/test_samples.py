"""Checkpoints that Megatron-Bridge and NeMo wrote, against the logits of the models that they imported."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.conversion.helpers import config_of
from tests.support import SAMPLES
from trtllm_export import convert


@pytest.mark.parametrize("path", ["nemotron_h_moe/bridge", "deepseek_v3/nemo2", "gpt_oss/bridge-tp2ep2"])
def test_the_logits_are_the_originals(path, tmp_path):
    source = SAMPLES / path
    out = convert(source, tmp_path / "out", format="hf").out
    if transformers.__version__.startswith("4.") and config_of(out)["model_type"] != "deepseek_v3":
        pytest.skip("transformers 4 lacks Nemotron-H, and ignores this GPT-OSS's swiglu_limit")
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32, attn_implementation="eager")
    expected = load_file(source.parent / "logits.safetensors")
    with torch.no_grad():
        torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=5e-4, rtol=0)
