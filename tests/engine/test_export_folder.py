"""What `export -o OUT` wrote is taken as OUT by every command, and an output's name says what it is."""

import json
import shutil
import tarfile

import pytest

from tests.support import LLAMA_NEMO1, LLAMA_NEMO2, SAMPLES
from trtllm_export import ExportError, bench, convert, export, generate, inspect, serve

SMALL = {"batch_sizes": [1], "input_lengths": [8], "output_lengths": [4]}


def test_its_engine_is_served_and_measured(machine, command, tmp_path):
    export(LLAMA_NEMO1, out := tmp_path / "out", no_verify=True)
    assert command("serve", out).exit_code == 0
    assert machine.calls("trtllm-serve")[0]["backend"] == "tensorrt"
    run = bench(out, **SMALL)
    assert (run.runtime, run.label) == ("TensorRT-LLM 1.2.1 engine", str(out))
    assert "not TensorRT-LLM" in bench(out, reference=True, **SMALL).runtime


def test_its_folder_is_served_even_beside_an_earlier_engine(machine, command, tmp_path):
    export(LLAMA_NEMO2, out := tmp_path / "out", no_verify=True)
    export(LLAMA_NEMO2, out, format="hf", no_verify=True, overwrite=True)
    machine.set(version="1.3.0rc29")
    assert command("serve", out).exit_code == 0
    assert machine.calls("trtllm-serve")[0]["backend"] == "pytorch"


def test_an_engine_of_an_earlier_checkpoint_is_served_only_by_name(machine, tmp_path):
    export(LLAMA_NEMO1, out := tmp_path / "out", no_verify=True)
    export(LLAMA_NEMO1, out, dtype="float16", no_verify=True, no_engine=True, overwrite=True)
    with pytest.raises(ExportError, match="was not built from the present"):
        serve(out)
    serve(out / "engine")
    assert len(machine.calls("trtllm-serve")) == 1


def test_its_checkpoint_is_inspected_verified_run_and_built(machine, command, tmp_path):
    export(LLAMA_NEMO1, out := tmp_path / "out", tp=2, no_verify=True, no_engine=True)
    assert command("inspect", out).output == command("inspect", out / "checkpoint").output
    assert command("verify", out, "--against", LLAMA_NEMO1).exit_code == 0
    assert generate(out, "Hello", max_new_tokens=2).completions[0].prompt_tokens
    assert "has yet to make an engine" in command("serve", out).stderr
    assert command("build", out, "-o", out / "engine").exit_code == 0
    assert command("serve", out).exit_code == 0


def test_other_exports_may_lie_beside_its_own(machine, command, tmp_path):
    export(LLAMA_NEMO1, out := tmp_path / "out", no_verify=True)
    convert(SAMPLES / "llama2/lora.nemo", out / "adapters/0", format="hf")
    assert command("convert", out, "-o", out / "folder", "--format", "hf").exit_code == 0
    assert command("serve", out).exit_code == 0
    assert machine.calls("trtllm-serve")[0]["backend"] == "tensorrt"


def test_a_run_folder_that_holds_an_export_still_stands_for_the_run(tmp_path):
    shutil.copy(LLAMA_NEMO1, tmp_path / "model.nemo")
    export(tmp_path / "model.nemo", tmp_path, no_verify=True, no_engine=True)
    assert inspect(tmp_path).format == inspect(LLAMA_NEMO1).format


@pytest.mark.parametrize("name", ["model.nemo", "MODEL.NEMO"])
def test_a_name_that_ends_in_nemo_is_an_archive(command, tmp_path, name):
    assert command("convert", LLAMA_NEMO2, "-o", tmp_path / name).exit_code == 0
    with tarfile.open(tmp_path / name) as archive:
        assert any(member.endswith("model_config.yaml") for member in archive.getnames())
    assert convert(LLAMA_NEMO2, tmp_path / "other.nemo", dry_run=True).plan.format == "nemo"


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors", "model.engine", "model.tar.gz"])
@pytest.mark.parametrize("verb", ["convert", "export"])
def test_another_files_name_is_refused(command, tmp_path, verb, name):
    result = command(verb, LLAMA_NEMO1, "-o", tmp_path / name)
    assert result.exit_code == 1 and "is named like a" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_stated_format_wins_over_the_name(command, tmp_path):
    assert "Use `convert`" in command("export", LLAMA_NEMO1, "-o", tmp_path / "a.nemo").stderr
    for name in ("a.nemo", "a.engine"):
        result = command("convert", LLAMA_NEMO1, "-o", tmp_path / name, "--format", "trtllm", "--json")
        assert json.loads(result.stdout)["format"] == "trtllm" and (tmp_path / name).is_dir()
    assert convert(LLAMA_NEMO1, tmp_path / "llama-3.1", dry_run=True).plan.format == "trtllm"
