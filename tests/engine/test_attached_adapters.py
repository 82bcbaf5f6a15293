"""Adapters that `export --format hf` writes beside a model, and that `serve` hands to the PyTorch backend."""

import json
import shutil

import pytest
from peft import PeftModel

from tests.conversion.helpers import assert_logits, load_model
from tests.conversion.test_peft_adapters import train
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2, SAMPLES
from tests.zoo import save_random_model
from trtllm_export import ExportError, convert, export, serve

ADAPTER = SAMPLES / "llama31/nemo2-lora"


def test_adapters_are_exported_and_served(machine, command, tmp_path):
    peft, out = convert(ADAPTER, tmp_path / "peft", format="hf").out, tmp_path / "out"
    arguments = ("export", LLAMA_NEMO2, "-o", out, "--format", "hf", "--adapter", ADAPTER, "--adapter", peft)
    result = command(*arguments)
    assert result.exit_code == 0, result.output
    folder = out / "checkpoint"
    for number in "01":
        adapted = PeftModel.from_pretrained(load_model(folder), folder / "lora" / number)
        assert_logits(adapted, SAMPLES / "llama31/nemo2-lora.logits.safetensors")
    assert "up to date" in command(*arguments).stderr

    machine.set(version="1.3.0rc29")
    assert str(folder / "lora/1") in command("serve", folder).stderr
    (call,) = machine.calls("trtllm-serve")
    options = call["options"]["lora_config"]
    assert (options["max_lora_rank"], options["max_loras"]) == (8, 2) and "attn_q" in options["lora_target_modules"]

    export(LLAMA_NEMO2, out, format="hf", no_verify=True, overwrite=True)
    assert not (folder / "lora").exists()


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("mistral", {"target_modules": ["up_proj"]}, "up_proj.*cannot attach"),
        ("qwen3", {"target_modules": ["q_proj"]}, "to Qwen3ForCausalLM"),
        ("llama", {"target_modules": ["q_proj"], "use_dora": True}, "use_dora"),
    ],
)
def test_what_the_backend_would_get_wrong_is_refused(name, settings, words, tmp_path):
    train(save_random_model(name, tmp_path / "base"), tmp_path / "lora", **settings)
    with pytest.raises(ExportError, match=words):
        export(tmp_path / "base", tmp_path / "out", format="hf", adapters=[tmp_path / "lora"])
    assert not (tmp_path / "out").exists()


def test_an_adapter_of_another_model_is_refused(tmp_path):
    with pytest.raises(ExportError, match="does not fit"):
        export(LLAMA_NEMO1, tmp_path / "out", format="hf", adapters=[ADAPTER])


def test_serve_checks_an_adapter_that_was_put_there_by_hand(machine, converted, tmp_path):
    folder = shutil.copytree(converted("hf"), tmp_path / "model")
    config = convert(ADAPTER, folder / "lora/0", format="hf").out / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"alpha_pattern": {"q_proj": 1}}))
    with pytest.raises(ExportError, match="alpha_pattern"):
        serve(folder)
