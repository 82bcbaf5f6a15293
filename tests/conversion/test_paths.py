"""What people really pass as SOURCE."""

import errno
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.synthetic import LAYERS, write_rank_files
from tests.conversion.helpers import TINY, assert_refused, contents, copied, export, make, packed, unpacked
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2
from trtllm_export import ExportError, convert, inspect


def converted(source, out):
    return contents(convert(source, out).out, without=["export.json"])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return {
        source: converted(source, tmp_path_factory.mktemp("clean") / "out") for source in (LLAMA_NEMO1, LLAMA_NEMO2)
    }


@pytest.mark.parametrize("part", ["weights", "weights/", "context", "context/model.yaml", "weights/../context/.."])
def test_a_part_stands_for_the_whole(part, clean, tmp_path):
    assert converted(f"{LLAMA_NEMO2}/{part}", tmp_path / "out") == clean[LLAMA_NEMO2]


@pytest.mark.parametrize(("cwd", "path"), [("weights", "."), ("weights", ".."), (".", "."), ("..", LLAMA_NEMO2.name)])
def test_relative_paths(cwd, path, clean, tmp_path, monkeypatch):
    monkeypatch.chdir(LLAMA_NEMO2 / cwd)
    assert converted(path, tmp_path / "out") == clean[LLAMA_NEMO2]


@pytest.mark.parametrize("top", [".", "my model", "results/run/model"])
@pytest.mark.parametrize("source", [LLAMA_NEMO1, LLAMA_NEMO2])
def test_repacked_archives(source, top, clean, tmp_path):
    folder = source if source.is_dir() else unpacked(source, tmp_path / "folder")
    assert converted(packed(folder, tmp_path / "a.nemo", top), tmp_path / "out") == clean[source]


def test_a_folder_of_symbolic_links(clean, tmp_path):
    links = shutil.copytree(LLAMA_NEMO2, tmp_path / "links", copy_function=lambda to, at: Path(at).symlink_to(to))
    assert converted(links, tmp_path / "out") == clean[LLAMA_NEMO2]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("1.0e-05", "1e-5").encode(),
        lambda text: text.replace("1.0e-05", "'0.00001'").encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(
            "ffn_hidden_size: 128", "ffn_hidden_size: ${multiply:${model.hidden_size},2}"
        ).encode(),
        lambda text: text.replace(
            "max_position_embeddings: 256", "max_position_embeddings: ${.encoder_seq_length}"
        ).encode(),
        lambda text: text.replace("kv_channels: null", "kv_channels: ???").encode(),
        lambda text: (text + "note: !!python/object/apply:os.abort []\n").encode(),
    ],
)
def test_edited_configs(edit, clean, tmp_path):
    config = unpacked(LLAMA_NEMO1, tmp_path / "folder") / "model_config.yaml"
    edited = edit(config.read_text())
    assert edited != config.read_bytes()
    config.write_bytes(edited)
    assert converted(config.parent, tmp_path / "out") == clean[LLAMA_NEMO1]


def test_a_runs_folder_gives_its_latest_finished_checkpoint(tmp_path):
    checkpoints = tmp_path / "run/default/2025-01-01/checkpoints"
    for step in (900, 1000, 1100):
        copied(LLAMA_NEMO2, checkpoints / f"model--val_loss=1.20-step={step}-consumed_samples=64.0")
    (checkpoints / "model--val_loss=1.20-step=1100-consumed_samples=64.0-unfinished").touch()
    report = inspect(tmp_path / "run")
    assert "step=1000" in report.source and "step=1000" in report.notes[0]


def test_a_bridge_folder_follows_its_tracker(tmp_path):
    import yaml

    config = yaml.safe_load((LLAMA_NEMO2 / "context/model.yaml").read_text())["config"]
    for iteration in (10, 20, 30):
        folder = copied(LLAMA_NEMO2 / "weights", tmp_path / f"run/iter_{iteration:07}")
        (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": config}))
        copied(LLAMA_NEMO2 / "context/nemo_tokenizer", folder / "tokenizer")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("20")
    report = inspect(tmp_path / "run")
    assert (report.format, report.source[-12:], report.tokenizer["size"]) == ("bridge", "iter_0000020", 384)


def test_unrelated_checkpoints_are_not_guessed_between(tmp_path):
    (tmp_path / "models").mkdir()
    copied(LLAMA_NEMO1, tmp_path / "models/a.nemo")
    assert inspect(tmp_path / "models").source.endswith("a.nemo")
    copied(LLAMA_NEMO1, tmp_path / "models/b.nemo")
    assert_refused(tmp_path / "models", tmp_path / "out", "2 checkpoints", "a.nemo or b.nemo")


@pytest.mark.parametrize("tp", [1, 2])
def test_a_lightning_checkpoint_holds_its_config(tp, tmp_path):
    tensors = TINY.random_tensors()
    folder = write_rank_files(tmp_path / "run", TINY.config(), tensors, tp=tp)
    (folder / "model_config.yaml").unlink()
    config = TINY.config(tensor_model_parallel_size=tp, ffn_hidden_size="${multiply:2,${.hidden_size}}")
    for file in sorted(folder.rglob("model_weights.ckpt")):
        state = {"state_dict": torch.load(file), "hyper_parameters": {"cfg": config}, "callbacks": {"a": Path("b")}}
        torch.save(state, last := file.with_name("gpt--step=5-last.ckpt"))
        file.unlink()
    expected = export(make(tmp_path / "plain", tensors=tensors), tmp_path / "expected").out
    for index, source in enumerate((folder, last)):
        assert contents(export(source, tmp_path / f"out{index}").out, ["export.json"]) == contents(
            expected, ["export.json"]
        )


def test_wrapped_names_and_optimizer_state(tmp_path):
    tensors = TINY.random_tensors()
    wrapped = {name.replace("model.", "model.module.", 1): tensor for name, tensor in tensors.items()}
    wrapped[f"optimizer.state.exp_avg.{LAYERS}mlp.linear_fc2.weight"] = torch.full((7,), torch.nan)
    cuts = {name: [[0, size] for size in tensor.shape] for name, tensor in wrapped.items()}
    source = make(tmp_path / "wrapped", tensors=wrapped, cuts=cuts)
    assert inspect(source).ignored_tensors == {"optimizer state": 1}
    expected = export(make(tmp_path / "plain", tensors=tensors), tmp_path / "expected").out
    assert contents(export(source, tmp_path / "out").out, ["export.json"]) == contents(expected, ["export.json"])


def test_a_nemo_file_on_the_hub(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names, **_: asked.append(names) or str(LLAMA_NEMO1))
    out = convert("hf://org/name/sub/model.nemo", tmp_path / "out").out
    assert asked == [("org/name", "sub/model.nemo")]
    assert '"source": "hf://org/name/sub/model.nemo"' in (out / "export.json").read_text()


def test_a_mistyped_path_is_not_sent_to_the_hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for path in ("models/lama", "nowhere/model.nemo", "model"):
        with pytest.raises(ExportError, match="does not exist"):
            inspect(path)
    with pytest.raises(ExportError, match="could not be fetched"):
        inspect("example-org/absent")


def test_a_place_where_no_folder_can_be_made_is_not_blamed_on_another_job(tmp_path, monkeypatch):
    def vanished(path, *_, **__):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))

    monkeypatch.setattr(Path, "mkdir", vanished)
    assert_refused(LLAMA_NEMO1, tmp_path / "out", "cannot be written", "No such file")
