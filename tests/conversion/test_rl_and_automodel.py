"""The run folders of NeMo-RL and NeMo Automodel."""

import json
import shutil

import pytest
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import save_file
from torch.testing import assert_close

from tests.conversion.helpers import assert_refused, config_of, load_model
from tests.support import SAMPLES
from tests.zoo import TOKENIZER, random_model
from trtllm_export import convert, inspect

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def write_shards(folder, model, ranks=3):
    """FSDP cuts rows, unevenly; tensor parallelism cuts the columns of some."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder / ".hf_metadata")
    for rank in range(ranks):
        parts, places = {}, {}
        for name, tensor in model.state_dict().items():
            axis = int(name.endswith("down_proj.weight"))
            pieces = tensor.chunk(ranks, axis)
            offsets = [0] * tensor.ndim
            offsets[axis] = rank * pieces[0].shape[axis]
            parts[name], places[name] = pieces[rank].contiguous(), {"saved_offsets": offsets}
        file = folder / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(parts, file, {"DCP_SHARDING_INFO": json.dumps(places), "DCP_VERSION": "1.0", "format": "pt"})


def rl_step(run, name, **policy):
    shutil.copytree(TOKENIZER, run / name / "policy/tokenizer")
    (run / name / "training_info.json").write_text("{}")
    (run / name / "config.yaml").write_text(yaml.safe_dump({"policy": {"model_name": "org/base", **policy}}))
    return run / name


def assert_exports(source, model, out):
    assert_close(load_model(convert(source, out, format="hf").out).state_dict(), model.state_dict(), atol=0, rtol=0)


def test_automodel(tmp_path):
    run, models = tmp_path / "run", {step: random_model("mistral", step) for step in (9, 19, 29)}
    for step, model in models.items():
        write_shards(run / f"epoch_0_step_{step}/model", model)
        shutil.copytree(TOKENIZER, run / f"epoch_0_step_{step}/model/.hf_metadata", dirs_exist_ok=True)
        dcp.save({"optim": {"step": 1}}, checkpoint_id=run / f"epoch_0_step_{step}/optim")
    models[9].save_pretrained(run / "epoch_0_step_19/model/consolidated")  # stands for an unfinished copy
    (run / "epoch_0_step_29/.incomplete").touch()
    (run / "LATEST").symlink_to("epoch_0_step_19")
    (run / "LOWEST_VAL").symlink_to("epoch_0_step_9")
    assert inspect(run).format == "automodel"
    assert_exports(run, models[19], tmp_path / "latest")
    assert_exports(run / "LOWEST_VAL", models[9], tmp_path / "best")


@pytest.mark.parametrize(("lost", "words"), [(2, "gap"), (3, "disagrees with its tensors")])
def test_a_lost_shard_is_noticed(lost, words, tmp_path):
    write_shards(tmp_path / "model", random_model("llama"))
    (tmp_path / f"model/shard-{lost:05}-model-00001-of-00001.safetensors").unlink()
    assert_refused(tmp_path / "model", tmp_path / "out", words)


def test_automodels_adapter_is_refused_by_name(tmp_path):
    (tmp_path / "step_9/model").mkdir(parents=True)
    (tmp_path / "step_9/model/automodel_peft_config.json").write_text("{}")
    assert_refused(tmp_path / "step_9", tmp_path / "out", "NeMo Automodel adapter")


def test_rl_with_automodels_shards(tmp_path):
    run, model = tmp_path / "run", random_model("llama")
    for name in ("step_2", "step_10", "tmp_step_20"):
        write_shards(
            rl_step(run, name) / "policy/weights/model", model if name == "step_10" else random_model("llama", 1)
        )
    assert inspect(run).format == inspect(run / "step_2/policy/weights").format == "nemo-rl"
    assert_exports(run, model, tmp_path / "out")


def test_rl_with_dtensors_needs_the_base_models_config(tmp_path):
    model = random_model("wide")
    step = rl_step(tmp_path / "run", "step_10", hf_overrides={"max_position_embeddings": 999})
    dcp.save({"model": model.state_dict()}, checkpoint_id=step / "policy/weights")
    assert_refused(tmp_path / "run", tmp_path / "out", f"config.json of org/base into {step}")
    model.config.save_pretrained(step)
    assert_exports(tmp_path / "run", model, tmp_path / "out")
    assert config_of(tmp_path / "out")["max_position_embeddings"] == 999


def test_rl_with_megatron(tmp_path):
    for name in ("step_2", "step_10", "tmp_step_20"):
        for role in ("policy", "value"):
            weights = tmp_path / name / role / "weights"
            shutil.copytree(SAMPLES / "llama31/megatron-v0.21/iter_0000010", weights / "iter_0000000")
            (weights / "latest_checkpointed_iteration.txt").write_text("0")
    for source in (tmp_path, tmp_path / "step_10", tmp_path / "step_10/policy/weights"):
        assert inspect(source).source.endswith("step_10/policy/weights/iter_0000000")
