"""Checkpoints as ModelOpt and NeMo's quantiser leave them."""

import json
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.support import LLAMA_NEMO1, LLAMA_NEMO2
from trtllm_export import ExportError, build, export
from trtllm_export.sources.tokenizers import open_tokenizer
from trtllm_export.sources.trtllm.checkpoint import open_trtllm_checkpoint

MODELOPT = {
    "producer": {"name": "modelopt", "version": "0.27.1"},
    "mapping": {"world_size": 2, "tp_size": 2, "pp_size": 1, "auto_parallel": False},
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
}


def pack(folder):
    with tarfile.open(folder.with_suffix(".qnemo"), "w") as archive:
        archive.add(folder, arcname=".")
    return folder.with_suffix(".qnemo")


def ids(tokenizer):
    return open_tokenizer(tokenizer).load().encode("The quick brown fox, 42.").ids


@pytest.fixture
def qnemo(edited):
    """With a NeMo 1 tokenizer."""
    folder = edited("tp2", **MODELOPT)
    shutil.rmtree(folder / "tokenizer")
    with tarfile.open(LLAMA_NEMO1) as archive:
        member = next(name for name in archive.getnames() if name.endswith(".model"))
        (folder / "tokenizer.model").write_bytes(archive.extractfile(member).read())
    (folder / "tokenizer_config.yaml").write_text("library: sentencepiece\ntype: null\nmodel: tokenizer.model\n")
    return folder


def test_recognised_as_folder_or_archive(qnemo, converted):
    for path in (qnemo, pack(qnemo)):
        checkpoint = open_trtllm_checkpoint(path)
        assert (checkpoint.format, checkpoint.tp, checkpoint.pp, checkpoint.quantization) == ("qnemo", 2, 1, "FP8")
        assert checkpoint.rank_bytes == [(qnemo / f"rank{rank}.safetensors").stat().st_size for rank in (0, 1)]
        assert checkpoint.tokenizer_origin == "tokenizer_config.yaml"
    assert open_trtllm_checkpoint(converted("t5")).format == "trtllm"
    for other in (LLAMA_NEMO1, LLAMA_NEMO2, converted("hf"), qnemo / "tokenizer.model", "org/name"):
        assert open_trtllm_checkpoint(other) is None


def test_inspect_takes_an_archive(qnemo, command):
    result = command("inspect", pack(qnemo))
    assert result.exit_code == 0 and "FP8" in result.stdout


def test_recognising_needs_no_numpy():
    code = "import sys, trtllm_export.sources.trtllm.checkpoint; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_archive_is_built_as_it_is(machine, qnemo, converted, tmp_path):
    engine = build(pack(qnemo), tmp_path / "engine").path
    assert (engine / "rank1.engine").read_bytes() == (qnemo / "rank1.safetensors").read_bytes()
    assert machine.calls("trtllm-build")[0]["gemm_plugin"] is None
    assert ids(engine) == ids(converted("llama"))
    assert not list(engine.rglob("*.safetensors"))


@pytest.mark.parametrize("place", ["nemo_context", "huggingface_tokenizer", "."])
def test_nemo2_and_hugging_face_tokenizers(machine, edited, converted, tmp_path, place):
    folder = edited("chat", quantization={"quant_algo": "MIXED_PRECISION"}, producer=MODELOPT["producer"])
    (folder / "quant_cfg.json").write_text("{}")
    shutil.rmtree(folder / "tokenizer")
    stored = LLAMA_NEMO2 / ("context" if place == "nemo_context" else "context/nemo_tokenizer")
    shutil.copytree(stored, folder / place, dirs_exist_ok=True)
    engine = build(pack(folder), tmp_path / "engine").path
    assert ids(engine) == ids(converted("chat"))
    assert (engine / "tokenizer/chat_template.jinja").exists()


def test_a_missing_tokenizer_is_refused_until_one_is_named(machine, qnemo, converted, tmp_path):
    (qnemo / "tokenizer_config.yaml").unlink()
    with pytest.raises(ExportError, match=r"--tokenizer.*--no-tokenizer"):
        build(qnemo, tmp_path / "engine")
    assert ids(build(qnemo, tmp_path / "a", tokenizer=qnemo / "tokenizer.model").path) == ids(converted("llama"))
    assert not (build(qnemo, tmp_path / "b", no_tokenizer=True).path / "tokenizer").exists()


def test_export_builds_once_and_refuses_what_is_fixed(machine, qnemo, tmp_path, command):
    archive, out = pack(qnemo), tmp_path / "out"
    for _ in range(2):
        assert command("export", archive, "-o", out).exit_code == 0
    assert len(machine.calls("trtllm-build")) == 1
    assert json.loads((out / "engine/engine.json").read_text())["checkpoint"] == str(archive)
    assert "TP 2 and PP 1" in command("export", archive, "-o", out, "--tp", 1).stderr
    for options, message in (
        ({"pp": 2}, "--pp 2"),
        ({"dtype": "float16"}, "--dtype"),
        ({"no_engine": True}, "nothing"),
    ):
        with pytest.raises(ExportError, match=message):
            export(archive, tmp_path / "other", **options)
    assert not (tmp_path / "other").exists()
