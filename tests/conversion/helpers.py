import json
import shutil
import tarfile
from contextlib import contextmanager

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from benchmarks.synthetic import Model, write_torch_dist
from trtllm_export import convert
from trtllm_export.cli import cli

TINY = Model()


def make(folder, model=TINY, tensors=None, config=None, **options):
    """A torch_dist checkpoint without a tokenizer."""
    return write_torch_dist(folder, model.config(**config or {}), tensors or model.random_tensors(), **options)


def export(source, out, **options):
    return convert(source, out, no_tokenizer=True, **options)


def invoke(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


@contextmanager
def cluster():
    """The address of a real Ray cluster of one node, on loopback."""
    ray = pytest.importorskip("ray")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # has Ray bind to loopback
        # Even without a dashboard, this process would ask the cloud providers' metadata services where it runs.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        context = ray.init(
            "local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1"
        )
        try:
            yield context.address_info["address"]
        finally:
            ray.shutdown()


def unpacked(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder


def packed(folder, archive, top=".", mode="w"):
    with tarfile.open(archive, mode) as tar:
        tar.add(folder, arcname=top)
    return archive


def copied(source, place):
    return shutil.copytree(source, place) if source.is_dir() else shutil.copy(source, place)


def contents(folder, without=()):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in without)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def rank(folder, number=0):
    return load_file(folder / f"rank{number}.safetensors")


def load_model(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def assert_logits(model, expected_file):
    expected = load_file(expected_file)
    with torch.no_grad():
        torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=2e-4, rtol=0)


def assert_refused(source, out, *words, options=("--no-tokenizer",)):
    """Exit 1, a message with each of `words`, and nothing left behind."""
    before = sorted(out.parent.iterdir())
    result = invoke("convert", source, "-o", out, *options)
    assert result.exit_code == 1, result.output
    if missing := [word for word in words if word not in result.stderr]:
        pytest.fail(f"{missing} not in: {result.stderr}")
    assert sorted(out.parent.iterdir()) == before
