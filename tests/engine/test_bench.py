import errno
import json
from itertools import chain

import pytest
import torch

from tests.engine.standins import H100
from tests.support import LLAMA_NEMO1, run_cli
from trtllm_export import ExportError, bench
from trtllm_export.deploy.bench.results import Latency
from trtllm_export.deploy.upstream.gpus import MemoryWatch
from trtllm_export.runtime.timing import Timer

SMALL = {"batch_sizes": [2], "input_lengths": [8], "output_lengths": [4]}
SMALL_FLAGS = ["--batch-sizes", "1,2", "--input-lengths", "8", "--output-lengths", "4"]


def test_an_engine_is_swept_through_trtllm_bench(machine, engine):
    run = bench(engine("windowed"), batch_sizes=[1, 4], input_lengths=[8, 16], output_lengths=[4])
    assert (run.runtime, run.hardware) == ("TensorRT-LLM 1.2.1 engine", f"1 x {H100['name']}")
    assert [(point.input_length, point.batch_size) for point in run.points] == [(8, 1), (8, 4), (16, 1), (16, 4)]
    last, call = run.points[-1], machine.calls("trtllm-bench")[-1]
    assert (last.first_token, last.per_token, last.tokens_per_second) == (Latency(16, 32), Latency(9, 18), 400)
    assert len({tuple(request["input_ids"]) for request in call["requests"]}) == last.requests == 16
    assert call["options"]["kv_cache_config"]["max_attention_window"] == [4]


def test_a_hugging_face_folder_uses_trtllm_bench_where_there_is_one(machine, converted):
    machine.set(version="1.3.0")
    assert bench(converted("hf"), tp=2, **SMALL).runtime == "TensorRT-LLM 1.3.0 PyTorch backend"
    assert machine.calls("trtllm-bench")[0]["tp"] == 2
    assert "not TensorRT-LLM" in bench(converted("hf"), reference=True, **SMALL).runtime
    machine.remove("trtllm-bench")
    assert "not TensorRT-LLM" in bench(converted("hf"), **SMALL).runtime


def test_the_references_figures_follow_from_its_times(machine, converted, monkeypatch):
    monkeypatch.setattr(Timer, "token_times", lambda self, prompts, count: [0.1, 0.11, 0.12, 0.2][:count])
    (point,) = bench(converted("llama"), **SMALL).points
    assert (point.first_token.median_ms, point.tokens_per_second) == pytest.approx((100, 2 * 4 / 0.2))
    assert (point.per_token.median_ms, point.per_token.p99_ms) == pytest.approx((10, 80))


def test_no_memory_is_carried_into_the_next_figure(machine, converted, command, monkeypatch):
    sizes = iter([200 << 20] * 6 + [40 << 20] * 18)  # a point is two warm-ups and four batches

    def token_times(self, prompts, count):
        torch.ones(next(sizes), dtype=torch.uint8)
        return [0.1, 0.2, 0.3, 0.4][:count]

    monkeypatch.setattr(Timer, "token_times", token_times)
    result = command("bench", converted("llama"), converted("tp2"), *SMALL_FLAGS, "--json")
    first, *later = (point["peak_memory"] for run in json.loads(result.stdout)["runs"] for point in run["points"])
    assert first > 190 << 20
    assert len(later) == 3 and all(30 << 20 < peak < 100 << 20 for peak in later)


def test_the_first_model_is_not_charged_for_the_libraries(converted):
    result = run_cli("bench", converted("hf"), converted("hf"), "--reference", *SMALL_FLAGS, "--json")
    first, second = ([point["peak_memory"] for point in run["points"]] for run in json.loads(result.stdout)["runs"])
    assert first == pytest.approx(second, abs=1 << 20) and min(second) > 0


def test_gpu_memory_is_the_largest_gain(machine):
    machine.set(gpus=[H100 | {"memory.used": "500"}, H100])
    watch = MemoryWatch()
    assert watch.sample() is None
    for used in ("700", "600"):
        machine.set(gpus=[H100 | {"memory.used": used}, H100 | {"memory.used": "100"}])
        assert watch.sample() == 200 << 20


def test_prompts_from_a_file(machine, engine, tmp_path):
    prompts, folder = tmp_path / "prompts.jsonl", engine("chat")
    lines = [
        {"input_ids": [5, 6, 7]},
        {"prompt": "Some text, here."},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ]
    prompts.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)), "utf-8")
    bench(folder, prompts=prompts, batch_sizes=[1], output_lengths=[2], requests=3)
    bench(folder, prompts=prompts, batch_sizes=[1], output_lengths=[2], requests=2, input_lengths=[4])
    whole, cut = ([request["input_ids"] for request in call["requests"]] for call in machine.calls("trtllm-bench"))
    assert whole[0] == [5, 6, 7] and cut == [whole[1][:4], whole[2][:4]]
    assert bench(LLAMA_NEMO1, prompts=prompts.write_text('"Hello"') and prompts, batch_sizes=[1], output_lengths=[2])
    prompts.write_text('{"input_ids": [1]}\n{"input_ids": [999999]}')
    with pytest.raises(ExportError, match="line 2 has token 999999"):
        bench(folder, prompts=prompts)


def test_a_sweep_that_cannot_finish_never_starts(machine, engine, converted, edited):
    folder = engine("llama", max_batch_size=4, max_seq_len=32)
    for model, options, message in (
        (folder, {"batch_sizes": [1, 8]}, "engine's limit of 4"),
        (folder, {"input_lengths": [8, 30], "output_lengths": [4]}, "up to 32 tokens, not 34"),
        (folder, {"output_lengths": [1]}, "2 or more"),
        (converted("llama"), {"batch_sizes": [1 << 24]}, "too many"),
        (folder, {"reference": True}, "Pass its checkpoint"),
        (engine("t5", "t5"), {}, "encoder-decoder"),
        (converted("llama"), {"tp": 2}, "for trtllm-bench"),
        (edited("hf", auto_map={"AutoConfig": "code.Config"}), {}, "would run that code"),
    ):
        with pytest.raises(ExportError, match=message):
            bench(model, **options)
    assert not machine.calls("trtllm-bench")
    assert [(point.batch_size, point.input_length) for point in bench(folder).points] == [(1, 16), (4, 16)]


@pytest.mark.parametrize(
    ("state", "message"),
    [({"fault": "oom"}, "out of memory"), ({"fault": "nothing"}, "no report"), ({"version": "1.1.0"}, "built by")],
)
def test_failures(machine, engine, state, message):
    folder = engine("llama")
    machine.set(**state)
    with pytest.raises(ExportError, match=message):
        bench(folder, **SMALL)


def test_saved_runs_are_compared_and_plotted(machine, engine, converted, tmp_path, command):
    saved, plot = tmp_path / "engine.json", tmp_path / "plot.svg"
    first = command("bench", engine("llama"), *SMALL_FLAGS, "--label", r"_$\cost$ <b>", "--json", "-o", saved)
    assert json.loads(first.stdout) == json.loads(saved.read_text())
    assert json.loads(first.stdout)["format_version"] == 1

    table = command("bench", saved, converted("llama"), *SMALL_FLAGS, "--plot", plot).stdout.splitlines()
    assert "1.2.1 engine" in table[0] and "reference runtime" in table[1]
    assert [row.split()[:2] for row in table[4:]] == [["1", "1"], ["2", "1"], ["1", "2"], ["2", "2"]]
    assert table[4].split()[4:10] == ["8.00", "16.00", "6.00", "12.00", "100.0", "1.00x"]
    assert r"_$\cost$ &lt;b&gt;" in plot.read_text()

    for flags, message in ((["-o", plot], "holds no benchmark results"), (["--plot", saved], "not the name of a")):
        assert message in command("bench", saved, *flags).stderr
    assert command("bench", saved, "--batch-sizes", "1,x").exit_code == 2


def test_earlier_results_are_replaced_only_on_request(machine, engine, tmp_path, command):
    folder, saved = engine("llama"), tmp_path / "results.json"

    def runs_after(*words):
        code = command("bench", *words, *SMALL_FLAGS, "-o", saved).exit_code
        return code, [run["label"] for run in json.loads(saved.read_text())["runs"]]

    assert runs_after(folder, "--label", "a") == (0, ["a"])
    assert runs_after(folder, "--label", "b") == (1, ["a"])
    assert runs_after(folder, saved, "--label", "b") == (0, ["b", "a"])
    assert runs_after(folder, "--label", "c", "--overwrite") == (0, ["c"])


def test_a_full_disk_leaves_the_earlier_files_whole(machine, engine, tmp_path, command, monkeypatch):
    folder, files = engine("llama"), {"-o": tmp_path / "out/results.json", "--plot": tmp_path / "out/plot.svg"}
    (tmp_path / "out").mkdir()
    command("bench", folder, *SMALL_FLAGS, *chain(*files.items()))
    before = {path: path.read_bytes() for path in files.values()}

    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    for option, path in files.items():
        result = command("bench", folder, *SMALL_FLAGS, "--label", "new", "--overwrite", option, path)
        assert result.exit_code == 1 and f"{path}: No space left" in result.stderr
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_places_that_would_lose_the_results_are_refused_first(machine, engine, tmp_path, command):
    folder, both = engine("llama"), tmp_path / "both.png"
    assert "both name" in command("bench", folder, "-o", both, "--plot", both).stderr
    assert "cannot be written" in command("bench", folder, "-o", folder / "config.json/results.json").stderr
    assert not machine.calls("trtllm-bench")


def test_absurd_sweeps_are_refused_before_their_requests_are_made(machine, converted, command):
    for name, flags, message in (
        ("llama", "--batch-sizes 1,100000", "reference runtime's limit of 4,096"),
        ("llama", "--requests 500000 --input-lengths 8,240 --output-lengths 2", "500,000 prompts of 240 tokens"),
        ("hf", "--batch-sizes 1,125000 --input-lengths 240 --output-lengths 2", "500,000 prompts of 240 tokens"),
    ):
        result = command("bench", converted(name), *flags.split())
        assert result.exit_code == 1 and message in result.stderr and "1 of" not in result.stderr


def test_a_batch_that_torch_cannot_allocate(machine, converted, command, monkeypatch):
    monkeypatch.setattr(Timer, "token_times", lambda *_: torch.empty(1 << 60))
    result = command("bench", converted("llama"), *SMALL_FLAGS)
    assert result.exit_code == 1 and "lower --batch-sizes" in result.stderr
