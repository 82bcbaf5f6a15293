"""`export` knows finished steps by content, and an engine or a repository is replaced only while it is ours."""

import json
import os
import shutil

import pytest

from tests.changes import failing_rename, once, retrain, zero_a_block
from tests.conversion.helpers import contents
from tests.engine.test_triton import templates as templates
from tests.support import LLAMA_NEMO1, SAMPLES
from trtllm_export import ExportError, build, convert, export, triton

ALL = ["convert", "verify", "build"]


@pytest.fixture
def source(tmp_path):
    folder = convert(LLAMA_NEMO1, tmp_path / "source", format="hf", dtype="float32").out
    (folder / "export.json").unlink()  # or `verify` would take any change for damage
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def edit(path, **fields):
    document = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({name: value for name, value in document.items() if value is not None}))


def test_an_engine_is_in_16_bits_unless_asked(machine, source, out, tmp_path):
    def dtype_of(result):
        return json.loads((result.checkpoint / "config.json").read_text())["dtype"]

    result = export(source, out)
    assert (result.steps, dtype_of(result)) == (ALL, "bfloat16")
    assert dtype_of(export(source, tmp_path / "wide", dtype="float32", no_verify=True)) == "float32"


def test_new_weights_of_the_same_size_and_time_are_another_source(machine, source, out):
    export(source, out)
    retrain(source)
    with pytest.raises(ExportError, match="--overwrite"):
        export(source, out)
    assert export(source, out, overwrite=True).steps == ALL


@pytest.mark.parametrize("kind", ["against", "lora", "calibration", "adapters"])
def test_copies_of_every_input_are_the_same_inputs(kind, machine, source, converted, out, tmp_path):
    def run(pod, change=lambda pod: None, **options):
        pod = tmp_path / pod
        model = shutil.copytree(source, pod / "model", copy_function=shutil.copy)
        (pod / "text.txt").write_text("Some words to calibrate on, and then a few more of them.")
        inputs = {
            "against": {"against": shutil.copytree(source, pod / "original"), "tokenizer": model},
            "lora": {"lora": shutil.copy(SAMPLES / "llama2/lora.nemo", pod)},
            "calibration": {"kv_cache": "fp8", "calibration": pod / "text.txt", "no_verify": True},
            "adapters": {"adapters": [shutil.copytree(converted("adapter"), pod / "adapter")]},
        }
        change(pod)
        try:
            return export(model, out, **inputs[kind], **options).steps
        finally:
            shutil.rmtree(pod)

    assert "build" in run("first") and run("second") == []
    if kind == "against":
        assert run("third", lambda pod: edit(pod / "original/config.json", use_cache=False)) == ["verify"]
    elif kind == "adapters":
        change = lambda pod: zero_a_block(pod / "adapter/adapter_model.safetensors")  # noqa: E731
        assert run("third", change, overwrite=True) == ["build"]
    else:
        assert "convert" in run("third", lambda pod: retrain(pod / "model"), overwrite=True)


@pytest.mark.parametrize("name", ["checkpoint/rank0.safetensors", "checkpoint/config.json", "engine/rank0.engine"])
def test_a_damaged_result_is_neither_up_to_date_nor_replaced(name, machine, source, out):
    export(source, out, no_verify=True)
    zero_a_block(out / name)
    for overwrite in (False, True):
        with pytest.raises(ExportError, match=rf"(?s){name.partition('/')[2]} has the CRC-32.*delete"):
            export(source, out, no_verify=True, overwrite=overwrite)
    (out / name).unlink()
    assert export(source, out, no_verify=True, overwrite=True).steps == ["build" if "engine" in name else "convert"]


@pytest.mark.parametrize("empty", [b"", b"{}\n"])
def test_empty_records_block_no_rerun(machine, source, out, empty):
    export(source, out)
    (out / "engine/build.log").write_text("")
    for name, steps in (("steps.json", ["verify"]), ("checkpoint/export.json", ["convert"])):
        (out / name).write_bytes(empty)
        assert export(source, out).steps == steps
    (out / "engine/engine.json").write_bytes(empty)
    assert export(source, out, overwrite=True).steps == ["build"]


def test_the_records_of_0_1_0_still_serve(machine, source, out):
    export(source, out)
    edit(out / "steps.json", converted="0" * 32, checkpoint="1" * 32, verified="2" * 32)
    edit(out / "checkpoint/export.json", fingerprint="1" * 32, model_map_text=None)
    edit(out / "engine/engine.json", fingerprint="3" * 32, files=None)
    assert export(source, out, overwrite=True).steps == ["verify", "build"]


def test_a_ready_checkpoint_is_known_by_its_content(machine, edited, out, tmp_path):
    checkpoint = edited("llama")
    export(checkpoint, out)
    assert export(shutil.copytree(checkpoint, tmp_path / "copy", copy_function=shutil.copy), out).steps == []
    zero_a_block(checkpoint / "rank0.safetensors")
    assert export(checkpoint, out, overwrite=True).steps == ["build"]


def test_a_checkpoint_that_changes_during_the_build_gives_no_engine(machine, edited, out):
    checkpoint = edited("llama")
    with pytest.raises(ExportError, match="changed while it was being read"):
        build(checkpoint, out, status=once(lambda: zero_a_block(checkpoint / "rank0.safetensors")))
    assert not out.exists()


@pytest.mark.parametrize("name", ["rank0.engine", "tokenizer/mine.txt"])
def test_an_engine_with_the_users_work_in_it_is_kept(name, engine):
    folder = engine("llama")
    (folder / name).write_text("mine")
    before = contents(folder)
    with pytest.raises(ExportError, match=name):
        engine("llama", overwrite=True)
    assert contents(folder) == before


def test_an_empty_record_does_not_make_a_strangers_engine_ours(engine, out):
    out.mkdir()
    (out / "engine.json").touch()
    (out / "rank0.engine").write_text("mine")
    with pytest.raises(ExportError, match=r"rank0\.engine"):
        engine("llama", "out", overwrite=True)
    assert sorted(os.listdir(out)) == ["engine.json", "rank0.engine"]


def test_a_repository_that_was_edited_is_kept(engine, templates, out):
    folder = engine("llama")
    triton(folder, out, templates=templates)
    (out / "repository.json").write_bytes(b"")
    triton(folder, out, templates=templates, overwrite=True)
    (out / "ensemble/config.pbtxt").write_text("mine")
    with pytest.raises(ExportError, match=r"ensemble/config\.pbtxt"):
        triton(folder, out, templates=templates, overwrite=True)
    assert (out / "ensemble/config.pbtxt").read_text() == "mine"


@pytest.mark.parametrize("renames", [2, 3])
def test_an_engine_whose_replacement_failed_is_not_replaced_later(renames, engine):
    folder = engine("llama")
    before = contents(folder)
    with failing_rename(renames), pytest.raises(OSError, match="Input/output"):
        engine("tp2", overwrite=True)
    with pytest.raises(ExportError, match="already exists"):
        engine("tp2")
    assert contents(folder) == before
