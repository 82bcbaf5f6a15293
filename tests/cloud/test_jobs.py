"""The examples for schedulers, with each task run as its scheduler would run it; --json; and --ray."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.conversion.helpers import cluster, contents, invoke
from tests.support import COMMAND, LLAMA_NEMO1
from trtllm_export import convert

EXAMPLES = Path(__file__).parents[2] / "examples"


def kubernetes_tasks(source, out):
    job = yaml.safe_load((EXAMPLES / "kubernetes-job.yaml").read_text())["spec"]
    (container,) = job["template"]["spec"]["containers"]
    variables = {it["name"]: it["value"] for it in container["env"]} | {"SOURCE": source, "OUT": out}
    for index in range(job["completions"]):
        yield [*container["command"], *container["args"]], variables | {"JOB_COMPLETION_INDEX": str(index)}


def slurm_tasks(source, out):
    for index in range(2):
        yield [EXAMPLES / "slurm-array.sh", source, out, "2", "2"], {"SLURM_ARRAY_TASK_ID": str(index)}


@pytest.mark.parametrize("tasks", [kubernetes_tasks, slurm_tasks])
def test_an_example(tasks, store, tmp_path):
    (tool := tmp_path / "trtllm-export").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    tool.chmod(0o755)
    source, environment = store.upload(LLAMA_NEMO1), os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    running = [
        subprocess.Popen(command, env=environment | variables, stdout=subprocess.PIPE)
        for command, variables in tasks(source, store.url("out"))
    ]
    reports = [json.loads(task.communicate(timeout=120)[0]) for task in running]
    assert [[file["rank"] for file in report["files"]] for report in reports] == [[0, 1], [2, 3]]
    assert any(report["complete"] for report in reports)
    assert store.contents("out") == contents(convert(source, tmp_path / "out", tp=2, pp=2).out)


def test_ray_workers_upload_their_own_files(store, tmp_path):
    source = store.upload(LLAMA_NEMO1)
    with cluster() as address:  # whose workers inherit the settings
        convert(source, store.url("out"), tp=2, ray=address)
    assert store.contents("out") == contents(convert(source, tmp_path / "out", tp=2).out)


def test_json_and_dry_runs_on_a_disk(tmp_path):
    def report(*arguments):
        return json.loads(invoke(*arguments, LLAMA_NEMO1, "-o", tmp_path / "out", "--tp", 2, "--json").stdout)

    planned, whole = report("convert", "--dry-run"), report("export", "--dry-run")
    assert (planned["ranks"], planned["complete"], whole["steps"]) == (2, False, ["convert", "verify", "build"])
    assert whole["plan"]["files"] == planned["files"] and not list(tmp_path.iterdir())
    assert report("convert", "--ranks", 1)["missing_ranks"] == [0] and report("convert", "--ranks", 0)["complete"]
    assert [(tmp_path / "out" / it["path"]).stat().st_size for it in planned["files"]] == [
        it["bytes"] for it in planned["files"]
    ]
