"""An export is made of one version of its source, and knows that source by its content."""

import os
import shutil

import pytest

from tests.changes import once, retrain, zero_a_block
from tests.conversion.helpers import contents, copied, invoke, unpacked
from tests.support import LLAMA_NEMO1, SAMPLES
from trtllm_export import ExportError, convert
from trtllm_export.sources.hf import folder as hf_folder

CHANGED = "changed while it was being read"
STAGES = {"tp": 2, "pp": 2}


@pytest.fixture
def source(tmp_path):
    return convert(LLAMA_NEMO1, tmp_path / "source", format="hf").out


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def replace(path):
    os.replace(shutil.copy2(path, path.with_name("next")), path)


def weights(folder):
    return contents(folder, without=["export.json"])


@pytest.mark.parametrize("format", ["trtllm", "hf", "nemo"])
@pytest.mark.parametrize("change", [replace, zero_a_block, os.unlink])
def test_weights_that_change_midway_are_refused(change, format, source, out):
    with pytest.raises(ExportError, match=rf"model\.safetensors {CHANGED}"):
        convert(source, out, format=format, progress=once(lambda: change(source / "model.safetensors")))
    assert os.listdir(out.parent) == ["source"]


def test_so_are_an_archive_an_adapter_and_one_chunk_of_many(tmp_path, out):
    archive, adapter = tmp_path / "model.nemo", tmp_path / "lora.nemo"
    copied(LLAMA_NEMO1, archive)
    copied(SAMPLES / "llama2/lora.nemo", adapter)
    zarr = unpacked(SAMPLES / "llama2/zarr.nemo", tmp_path / "zarr")
    chunk = max(zarr.rglob("*linear_fc2.weight/[0-9]*"))
    for model, victim in ((archive, archive), (archive, adapter), (zarr, chunk)):
        with pytest.raises(ExportError, match=f"{victim.name} {CHANGED}"):
            convert(model, out, lora=adapter, progress=once(lambda victim=victim: replace(victim)))


def test_a_folder_swapped_between_its_config_and_its_weights(source, out, monkeypatch):
    other, read = copied(source, source.with_name("other")), hf_folder.read_hf_weights

    def swap_first(*arguments):
        source.rename(source.with_name("earlier"))
        other.rename(source)
        return read(*arguments)

    monkeypatch.setattr(hf_folder, "read_hf_weights", swap_first)
    with pytest.raises(ExportError, match=CHANGED):
        convert(source, out)


@pytest.mark.parametrize("call", ["preadv", "pread", "pwrite"])
def test_an_error_of_the_system_names_its_file(call, source, out, monkeypatch):
    def fail(*_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, call, fail)
    result = invoke("convert", source, "-o", out)
    assert result.exit_code == 1 and ("rank0.safetensors" if call == "pwrite" else str(source)) in result.stderr


def test_each_rank_job_may_have_its_own_copy(source, out, tmp_path):
    for rank in (0, 1, 2, 3, 1):
        folder = tmp_path / f"pod{rank}"
        shutil.rmtree(folder, ignore_errors=True)
        own = shutil.copytree(source, folder / "model", copy_function=shutil.copy)
        adapter = copied(SAMPLES / "llama2/lora.nemo", folder / "lora.nemo")
        last = convert(own, out, ranks=[rank], lora=adapter, tokenizer=own, **STAGES)
    assert last.was_up_to_date
    assert weights(out) == weights(convert(source, tmp_path / "whole", lora=adapter, **STAGES).out)


@pytest.mark.parametrize("earlier", [[2], [0, 1, 2]])
def test_ranks_of_other_weights_are_never_published_together(earlier, source, out):
    convert(source, out, ranks=earlier, **STAGES)
    retrain(source)  # which only rank 2 holds
    with pytest.raises(ExportError, match=r"(?s)another source.*rank2\.safetensors"):
        convert(source, out, ranks=[3], **STAGES)
    assert not (out / "config.json").exists()


def test_rank_jobs_replace_an_export_of_which_only_one_rank_differs(source, out, tmp_path):
    convert(source, out, **STAGES)
    retrain(source)
    with pytest.raises(ExportError, match="--overwrite"):
        convert(source, out, ranks=[0], **STAGES)
    for rank in range(4):
        convert(source, out, ranks=[rank], overwrite=True, **STAGES)
    assert contents(out) == contents(convert(source, tmp_path / "whole", **STAGES).out)


@pytest.mark.parametrize(("name", "kept"), [(None, 1), ("model.layers.0.mlp.down_proj.weight", 0)])
def test_resuming_goes_by_content(name, kept, source, out, tmp_path):
    def stop_after_a_stage(done, total):
        if any(tmp_path.rglob("finished/*.json")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, out, pp=2, progress=stop_after_a_stage)
    if name:
        retrain(source, name)
    else:
        source = copied(source, tmp_path / "copy")
    assert convert(source, out, pp=2).kept == kept
    assert contents(out) == contents(convert(source, tmp_path / "whole", pp=2).out)
