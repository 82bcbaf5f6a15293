"""`doctor`, shell completion, and what is said of a missing extra."""

import json
import os
import shlex
import subprocess
import sys
from importlib import metadata

import pytest
from click.testing import CliRunner

from tests.engine.standins import H100
from tests.support import COMMAND, LLAMA_NEMO1
from trtllm_export import doctor
from trtllm_export.cli import cli


@pytest.mark.parametrize(
    ("version", "format", "advice"),
    [("1.2.1", "trtllm", "-o out\n"), ("1.3.0rc3", "hf", "-o out --format hf\n"), ("0.17.0", "trtllm", "--docker\n")],
)
def test_the_release_decides_the_format(machine, command, version, format, advice):
    machine.set(version=version)
    report = json.loads(command("doctor", "--json").stdout)
    assert (report["tensorrt_llm"], report["format"], report["problems"]) == (version, format, {})
    text = command("doctor").stdout
    assert advice in text and f"2 x {H100['name']}" in text


def test_a_bare_machine_is_told_both_ways(machine, command):
    machine.remove("nvidia-smi", "trtllm-serve", "docker")
    result = command("doctor")
    assert result.exit_code == 0 and doctor().format is None
    for words in ("nvidia-smi was not found", "trtllm-serve was not found", "--format hf", "--no-engine"):
        assert words in result.stdout


def test_an_installation_that_does_not_start_is_quoted(machine, command):
    machine.remove("docker")
    (machine.bin / "trtllm-serve").write_text("#!/bin/sh\necho 'ImportError: libcuda.so.1' >&2; exit 1\n")
    assert "libcuda.so.1" in command("doctor").stdout
    assert doctor().format is None


@pytest.mark.parametrize(
    ("capability", "modes"), [("7.5", set()), ("8.0", {"int8", "int4"}), ("8.9", {"fp8", "int8", "int4"})]
)
def test_the_gpu_decides_the_quantisation(machine, capability, modes):
    machine.set(gpus=[H100 | {"compute_cap": capability}])
    diagnosis = doctor()
    assert set(diagnosis.quantize) == modes
    assert diagnosis.format == ("trtllm" if modes else None)


def test_a_missing_extra_comes_with_a_command_that_needs_no_clone(machine, command, monkeypatch, tmp_path):
    listed = ["click>=8.1", "absent-package>=2,<3; extra == 'runtime'", 'numpy>=1.26; extra == "plot"']
    monkeypatch.setattr(metadata, "requires", lambda name: listed)
    install = shlex.join([sys.executable, "-m", "pip", "install", "absent-package>=2,<3"])
    text = command("doctor").stdout
    assert install in text and "--no-verify" in text and f"numpy {metadata.version('numpy')}" in text
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert f"Run: {install}\n" in command("generate", LLAMA_NEMO1, "Hello").stderr


def test_an_extra_that_does_not_load_is_quoted(command, monkeypatch, tmp_path):
    (tmp_path / "transformers.py").write_text("raise ImportError('tokenizers<0.24 is required, but found 1.0.1')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    result = command("generate", LLAMA_NEMO1, "Hello")
    assert result.exit_code == 1 and "found 1.0.1" in result.stderr and "-m pip install" in result.stderr


def offered(line):
    words = f"trtllm-export {line}".split(" ")
    asking = {"_TRTLLM_EXPORT_COMPLETE": "bash_complete", "COMP_WORDS": " ".join(words)}
    result = CliRunner().invoke(cli, env=asking | {"COMP_CWORD": str(len(words) - 1)}, prog_name="trtllm-export")
    return result.stdout.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("co", ["plain,convert", "plain,completion"]),
        ("convert mod", ["file,mod"]),
        ("convert model.nemo -o ou", ["file,ou"]),
        ("export model.nemo --format ", ["plain,trtllm", "plain,hf"]),
        ("export model.nemo --set a=1 --no-e", ["plain,--no-engine"]),
        ("verify out --against mod", ["file,mod"]),
        ("bench a.json b", ["file,b"]),
        ("generate out Hel", []),
    ],
)
def test_what_tab_offers(line, expected):
    assert offered(line) == expected


def test_bash_completes_with_the_printed_script(tmp_path):
    program = tmp_path / "trtllm-export"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    program.chmod(0o755)
    script = """
        eval "$(trtllm-export completion bash)"
        COMP_WORDS=(trtllm-export doc) COMP_CWORD=1
        _trtllm_export_completion trtllm-export
        echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    assert subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True).stdout == "doctor\n"
