"""Run folders as trainers leave them."""

import os
import shutil

import pytest
import torch
import yaml

from benchmarks.synthetic import write_rank_files
from tests.conversion.helpers import TINY, copied
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2
from trtllm_export import ExportError, convert, inspect


def chosen(source):
    return os.path.basename(inspect(source, no_tokenizer=True).source)


@pytest.fixture
def nemo_run(tmp_path):
    checkpoints = tmp_path / "run/llama/2025-01-01/checkpoints"
    for name in ("llama--val_loss=1.10-step=90", "llama--val_loss=1.20-step=100-last"):
        copied(LLAMA_NEMO2, checkpoints / name)
    return checkpoints


@pytest.fixture
def trainer_run(tmp_path):
    model = convert(LLAMA_NEMO1, tmp_path / "model", format="hf").out
    for step in (500, 1000):
        folder = shutil.copytree(model, tmp_path / f"run/checkpoint-{step}", ignore=shutil.ignore_patterns("export.*"))
        for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin", "trainer_state.json"):
            (folder / name).write_text("{}")
    (tmp_path / "run/runs/Jan01_host").mkdir(parents=True)
    return tmp_path / "run"


def test_links_and_extra_files_do_not_hide_the_latest(nemo_run, tmp_path):
    run, latest = tmp_path / "run", "llama--val_loss=1.20-step=100-last"
    copied(LLAMA_NEMO2, nemo_run / f"{latest}-EMA")
    copied(LLAMA_NEMO2, nemo_run / "llama--step=110")
    (nemo_run / "llama--step=110-unfinished").touch()
    (nemo_run / "last.ckpt").symlink_to(f"{latest}.ckpt")
    (nemo_run / "step=999.ckpt").symlink_to("deleted.ckpt")
    (nemo_run / "loop").symlink_to("loop")
    (nemo_run / "up").symlink_to(tmp_path)
    (run / "best").symlink_to(nemo_run / "llama--val_loss=1.10-step=90")
    (run / "step-110").symlink_to(nemo_run / "llama--step=110")
    (run / "llama/latest").symlink_to("2025-01-01")
    (run / "config.json").write_text('{"learning_rate": 0.1}')
    copied(LLAMA_NEMO2, run / "wandb/run-1/files/step=200")
    convert(LLAMA_NEMO1, run / "export-step100", format="hf")
    convert(LLAMA_NEMO1, run / "export-step101.nemo", format="nemo")
    assert chosen(run) == chosen(nemo_run) == chosen(nemo_run / "last.ckpt") == latest
    assert chosen(nemo_run / f"{latest}.ckpt") == latest
    with pytest.raises(ExportError, match=r"is a link to deleted\.ckpt"):
        inspect(nemo_run / "step=999.ckpt")


def test_a_link_to_the_only_checkpoint_is_no_second_one(tmp_path):
    copied(LLAMA_NEMO1, tmp_path / "model.nemo")
    (tmp_path / "latest.nemo").symlink_to("model.nemo")
    assert chosen(tmp_path) == "model.nemo"


@pytest.mark.parametrize("other", ["../../2025-02-02/checkpoints/llama--step=5", "gemma--step=500"])
def test_several_runs_are_not_guessed_between(nemo_run, tmp_path, other):
    copied(LLAMA_NEMO2, (nemo_run / other).resolve())
    with pytest.raises(ExportError, match="several runs"):
        inspect(tmp_path / "run")


@pytest.mark.parametrize(("step", "expected"), [(7, "last.ckpt"), (3, "epoch=0-step=5.ckpt")])
def test_lightnings_last_checkpoint_has_its_step_inside(tmp_path, step, expected):
    weights = torch.load(write_rank_files(tmp_path / "a", TINY.config(), TINY.random_tensors()) / "model_weights.ckpt")
    (folder := tmp_path / "run/lightning_logs/version_0/checkpoints").mkdir(parents=True)
    for name, at in (("epoch=0-step=5.ckpt", 5), ("last.ckpt", step)):
        torch.save({"state_dict": weights, "hyper_parameters": TINY.config(), "global_step": at}, folder / name)
    assert chosen(tmp_path / "run") == expected


def test_bridges_tracker_is_found_below_the_run(tmp_path):
    config = yaml.safe_load((LLAMA_NEMO2 / "context/model.yaml").read_text())["config"]
    for iteration in (10, 20):
        folder = copied(LLAMA_NEMO2 / "weights", tmp_path / f"checkpoints/iter_{iteration:07}")
        (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": config}))
    copied(folder / "run_config.yaml", tmp_path)
    (tmp_path / "checkpoints/latest_checkpointed_iteration.txt").write_text("10\n")
    assert chosen(tmp_path) == "iter_0000010"


def test_the_trainers_latest_finished_checkpoint(trainer_run):
    (trainer_run / "best").symlink_to("checkpoint-500")
    (trainer_run / "latest").write_text("global_step1000")
    copied(trainer_run / "checkpoint-500/config.json", trainer_run)
    (copied(trainer_run / "checkpoint-500", trainer_run / "checkpoint-1500") / "trainer_state.json").unlink()
    assert chosen(trainer_run) == "checkpoint-1000"


@pytest.mark.parametrize(("place", "expected"), [(".", "run"), ("final_model", "final_model")])
def test_the_trainers_final_model_wins(trainer_run, place, expected):
    shutil.copytree(trainer_run / "checkpoint-500", trainer_run / place, dirs_exist_ok=True)
    assert chosen(trainer_run) == expected


def test_a_model_without_a_step_may_be_the_latest(trainer_run):
    copied(trainer_run / "checkpoint-500", trainer_run / "merged")
    with pytest.raises(ExportError, match="merged has no step"):
        inspect(trainer_run)


def test_a_model_that_lost_its_weights_is_told_so(trainer_run):
    (trainer_run / "checkpoint-500/model.safetensors").unlink()
    with pytest.raises(ExportError, match="safetensors"):
        inspect(trainer_run / "checkpoint-500")
