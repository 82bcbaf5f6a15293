"""Adapters that TensorRT-LLM's runtime would size wrongly, or pass over."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from trtllm_export import ExportError, build


@pytest.fixture
def attach(edited, tmp_path):
    def build_command(module, settings=None, **fields):
        adapter = tmp_path / "adapter"
        adapter.mkdir()
        config = {"r": 2, "lora_alpha": 2, "target_modules": [module]} | (settings or {})
        (adapter / "adapter_config.json").write_text(json.dumps(config))
        weights = {f"base_model.model.model.layers.0.block.{module}.lora_A.weight": np.zeros((2, 64), np.float32)}
        save_file(weights, adapter / "adapter_model.safetensors")
        return build(edited("llama", **fields), tmp_path / "engine", adapters=[adapter], dry_run=True).commands[0]

    return build_command


@pytest.mark.parametrize(
    ("module", "fields"), [("o_proj", {"head_size": 128}), ("gate_up_proj", {"architecture": "Phi3ForCausalLM"})]
)
def test_a_module_of_another_width_than_the_runtime_assumes_is_refused(attach, module, fields):
    with pytest.raises(ExportError, match=f"(?s)adapts {module}.*convert --lora"):
        attach(module, **fields)


@pytest.mark.parametrize(
    ("module", "fields", "built_for"),
    [
        ("o_proj", {}, {"attn_dense"}),
        ("q_proj", {"head_size": 128}, {"attn_q"}),
        ("up_proj", {}, {"mlp_gate", "mlp_h_to_4h"}),
    ],
)
def test_the_engine_is_built_for_the_modules_that_it_needs(attach, module, fields, built_for):
    assert built_for <= set(attach(module, **fields))


@pytest.mark.parametrize("targets", [r".*\.q_proj", "all-linear", ["q_proj", "query_key_value"]])
def test_the_modules_are_those_that_the_tensors_show(attach, targets):
    assert {word for word in attach("q_proj", {"target_modules": targets}) if word.startswith("attn_")} == {"attn_q"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("init_lora_weights", "pissa"),
        ("lora_bias", True),
        ("trainable_token_indices", [3]),
        ("alora_invocation_tokens", [3]),
        ("layer_replication", [[0, 2], [1, 2]]),
    ],
)
def test_a_setting_that_the_runtime_would_ignore_is_refused(attach, name, value):
    with pytest.raises(ExportError, match=name):
        attach("q_proj", {name: value})


def test_a_module_that_no_engine_adapts_is_refused(attach):
    with pytest.raises(ExportError, match="adapts lm_head"):
        attach("lm_head")
