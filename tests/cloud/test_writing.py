"""Exports to a bucket: the same bytes as on disk, whole or not at all, and never over a stranger's objects."""

import json
import re
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.s3 import Answer
from benchmarks.synthetic import LAYERS, Model
from tests.conversion.helpers import TINY, contents, export, invoke, make
from tests.support import COMMAND, LLAMA_NEMO1, SAMPLES
from trtllm_export import ExportError, convert
from trtllm_export.storage.buckets import part_bytes
from trtllm_export.stream import windows
from trtllm_export.stream.sinks import Sink

MANIFEST = ["export.json"]
STAGES = {"tp": 2, "pp": 2}
DENIED = Answer(403, {}, b"<Error><Code>AccessDenied</Code></Error>")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Each rank's file needs a multipart upload."""
    return make(tmp_path_factory.mktemp("large") / "source", Model(vocab=9_000_000 // (2 * TINY.hidden)))


@pytest.fixture
def retrained(tmp_path):
    """Two sources with the same config, which differ only in the last layer."""
    tensors = TINY.random_tensors()
    first = make(tmp_path / "first", tensors=tensors)
    tensors[f"{LAYERS}mlp.linear_fc2.weight"][-1] += 1
    return first, make(tmp_path / "second", tensors=tensors)


def changes(store):
    """The keys that were written or deleted outside the journal, in order."""
    writes = (it for it in store.proxy.log if it.method in ("PUT", "DELETE") and ".partial" not in it.path)
    return [request.path.partition(f"{store.top}/")[2] for request in writes]


def fail_from(store, count):
    """Nothing more can be changed after that many writes, which leaves what a kill would."""
    writes = iter(range(1 << 20))
    store.proxy.fault = lambda request, forward: (
        DENIED if request.method not in ("GET", "HEAD") and next(writes) >= count else forward(request)
    )


@pytest.mark.parametrize(
    ("sample", "options"),
    [
        ("llama2/nemo1.nemo", STAGES | {"lora": SAMPLES / "llama2/lora.nemo"}),
        ("llama2/lora.nemo", {"format": "hf"}),
        ("llama31/nemo2-fp8-pickle", {"quantize": "fp8", "format": "hf"}),
        ("t5/relative-tp2.nemo", {"tp": 2}),
    ],
)
def test_the_same_bytes_with_the_config_last(sample, options, store, tmp_path):
    result = convert(SAMPLES / sample, store.url("out/"), **options)
    assert result.out == store.url("out")
    assert store.contents("out") == contents(convert(SAMPLES / sample, tmp_path / "out", **options).out)
    assert changes(store)[-1].rpartition("/")[2] in ("config.json", "adapter_config.json")


def test_a_nemo_archive(store, tmp_path):
    url, local = store.url("out.nemo"), convert(LLAMA_NEMO1, tmp_path / "out.nemo", format="nemo").out
    convert(LLAMA_NEMO1, url, format="nemo")
    with pytest.raises(ExportError, match="--overwrite"):
        convert(LLAMA_NEMO1, url, format="nemo")
    convert(LLAMA_NEMO1, url, format="nemo", overwrite=True)
    assert store.get("out.nemo") == local.read_bytes()
    for theirs in (store.upload(LLAMA_NEMO1), store.put("empty.nemo", b"")):
        with pytest.raises(ExportError, match="not this command's output"):
            convert(LLAMA_NEMO1, theirs, format="nemo", overwrite=True)


def test_from_bucket_to_bucket_in_parts_that_each_fail_once(large, store, tmp_path):
    url, tries = store.upload(large), Counter()

    def fail_first(request, forward):
        tries[key := (request.method, request.path)] += 1
        if tries[key] > 1 or request.method == "GET":
            return forward(request)
        if "partNumber=1" in request.path or request.path.endswith("config.json"):
            forward(request)  # it arrives, and its answer is lost
            return None
        return Answer(503, {}, b"<Error><Code>SlowDown</Code></Error>")

    store.proxy.fault = fail_first
    export(url, store.url("out"), tp=2)
    assert store.contents("out", MANIFEST) == contents(export(large, tmp_path / "out", tp=2).out, MANIFEST)
    assert any("partNumber=2" in path for _, path in tries) and not store.unfinished_uploads()


def test_ranks_of_200_gb_stay_within_the_limits(tmp_path):
    size, files = 200 * 10**9, export(make(tmp_path / "source"), tmp_path / "out", tp=4, dry_run=True).files
    assert size / part_bytes(size) <= 10_000 and part_bytes(1) >= 5 << 20
    for file_size, groups in ((size, [[0, 1, 2, 3]]), (2 * size, [[0, 1], [2, 3]])):
        sink = Sink()
        sink.least_memory = 2 * part_bytes(file_size)
        assert list(windows.written_together(files, [sink] * 4)) == groups


def test_a_strangers_objects_are_never_replaced(store):
    def refused(name, words):
        before = store.contents(name)
        with pytest.raises(ExportError, match=words):
            convert(LLAMA_NEMO1, store.url(name), overwrite=True, dtype="float16")
        assert store.contents(name) == before

    store.put("theirs/rank0.safetensors", b"mine")
    refused("theirs", "not this command's output")
    store.put("single", b"mine")
    refused("single", "not this command's output")
    convert(LLAMA_NEMO1, store.url("out"))
    store.put("out/notes.txt", b"mine")
    refused("out", "not ours to replace: notes.txt")
    store.delete("out/notes.txt")
    store.put("out/rank0.safetensors", store.get("out/rank0.safetensors")[:-1] + b"!")
    refused("out", "rank0.safetensors has the CRC-32")
    with pytest.raises(ExportError, match="overlaps the source"):
        convert(store.upload(SAMPLES / "llama31/nemo2-fp8-pickle", "source"), store.url("source/out"))


@pytest.mark.parametrize("name", ["rank0.safetensors", "config.json"])
@pytest.mark.parametrize("has_export", [False, True])
def test_nor_are_those_that_appear_meanwhile(name, has_export, store):
    if has_export:
        convert(LLAMA_NEMO1, store.url("out"), dtype="float16")
    with pytest.raises(ExportError, match=name):
        convert(LLAMA_NEMO1, store.url("out"), overwrite=True, progress=lambda *_: store.put(f"out/{name}", b"mine"))
    assert store.get(f"out/{name}") == b"mine"


def test_an_earlier_export_survives_a_source_that_is_refused(store, tmp_path):
    export(make(tmp_path / "source"), store.url("out"))
    before, model = store.contents("out"), Model(vocab=18_000_000 // (2 * TINY.hidden))
    tensors = model.random_tensors()
    tensors[f"{LAYERS}mlp.linear_fc2.weight"][-1, -1, -1] = torch.nan
    with pytest.raises(ExportError, match="holds NaN"):
        export(make(tmp_path / "diverged", model, tensors), store.url("out"), overwrite=True)
    assert any("uploads" in request.path for request in store.proxy.log)
    assert store.contents("out") == before and not store.unfinished_uploads()


def test_a_replacement_that_stops_at_any_write_is_never_taken_for_whole(retrained, store, tmp_path):
    first, second = retrained
    old, new = contents(export(first, tmp_path / "old", tp=2).out), contents(export(second, tmp_path / "new").out)
    for count in range(100):
        url = store.upload(tmp_path / "old", name := f"out{count}")
        fail_from(store, count)
        try:
            export(second, url, overwrite=True)
            break
        except ExportError as error:
            assert "AccessDenied" in str(error)
        store.proxy.reset()
        left = {path: data for path, data in store.contents(name).items() if ".partial" not in path}
        assert "config.json" not in left or left in (old, new)
        if left == old:
            with pytest.raises(ExportError, match="--overwrite"):
                export(second, url)
        export(second, url, overwrite=True)
        assert store.contents(name) == new
    assert 6 < count < 99 and store.contents(name) == new


def test_a_delete_that_is_denied_inside_a_batch_is_named(store):
    def deny(request, forward):
        if "?delete" not in request.path:
            return forward(request)
        error = re.search("<Key>.*</Key>", request.body.decode())[0] + "<Code>AccessDenied</Code><Message>No</Message>"
        return Answer(200, {}, f"<DeleteResult><Error>{error}</Error></DeleteResult>".encode())

    store.proxy.fault = deny
    with pytest.raises(ExportError, match="do not allow this"):
        convert(LLAMA_NEMO1, store.url("out"))


def test_a_first_export_that_stops_while_it_publishes_is_resumed(store, tmp_path):
    store.proxy.fault = lambda it, forward: DENIED if it.path.endswith("out/config.json") else forward(it)
    with pytest.raises(ExportError, match="AccessDenied"):
        convert(LLAMA_NEMO1, store.url("out"))
    store.proxy.reset()
    assert convert(LLAMA_NEMO1, store.url("out")).kept == 1
    assert store.contents("out") == contents(convert(LLAMA_NEMO1, tmp_path / "out").out)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_job_resumes_and_its_upload_is_aborted(number, large, store, tmp_path):
    def kill_in_the_second_stage(request, forward):
        if "rank1" in request.path and "partNumber=1" in request.path:
            job.send_signal(number)
        return forward(request)

    store.proxy.fault = kill_in_the_second_stage
    job = subprocess.Popen([*COMMAND, "convert", large, "-o", store.url("out"), "--no-tokenizer", "--pp", "2"])
    assert job.wait(120) != 0 and "config.json" not in store.contents("out")
    assert number == signal.SIGTERM or store.unfinished_uploads()
    store.proxy.reset()
    assert export(large, store.url("out"), pp=2).kept >= 1
    assert store.contents("out") == contents(export(large, tmp_path / "out", pp=2).out)
    assert not store.unfinished_uploads()


def test_a_resumed_job_drops_what_its_source_no_longer_gives(retrained, store, tmp_path):
    first, second = retrained
    store.proxy.fault = lambda it, forward: DENIED if it.path.endswith("export.json") else forward(it)
    with pytest.raises(ExportError, match="AccessDenied"):
        export(first, store.url("out"), pp=2)
    store.proxy.reset()
    assert export(second, store.url("out"), pp=2).kept == 1
    assert store.contents("out") == contents(export(second, tmp_path / "out", pp=2).out)


def test_rank_jobs_at_once_then_replacing_then_repeated(store, tmp_path):
    source, url = store.upload(LLAMA_NEMO1), store.url("out")
    for options in ({"dtype": "float16", "tp": 4}, STAGES):
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(convert, source, url, ranks=[rank], overwrite=True, **options) for rank in range(4)]
        assert [] in [job.result().missing_ranks for job in jobs]
        expected = contents(convert(source, tmp_path / "out", overwrite=True, **options).out)
        assert store.contents("out") == expected
    assert convert(source, url, ranks=[1], **STAGES).was_up_to_date
    for lost in ("rank2.safetensors", "tokenizer/tokenizer.json", "export.json"):
        store.delete(f"out/{lost}")
        assert not convert(source, url, ranks=[1], **STAGES).was_up_to_date
        assert store.contents("out") == expected


def test_rank_jobs_that_disagree_are_refused(retrained, store):
    (first, second), url = retrained, store.url("out")
    assert export(first, url, ranks=[1], pp=2).missing_ranks == [0]
    for source, options in ((first, {"dtype": "float16"}), (second, {})):
        with pytest.raises(ExportError, match="another source or with other options"):
            export(source, url, ranks=[0], pp=2, **options)
    assert "config.json" not in store.contents("out")


def test_export_up_to_the_engine(store):
    source, url = store.upload(LLAMA_NEMO1), store.url("out")

    def steps(*options):
        result = invoke("export", source, "-o", url, "--no-engine", "--json", *options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)["steps"]

    assert "--no-engine" in invoke("export", source, "-o", url).stderr
    assert steps("--dry-run") == ["convert", "verify"] and not store.contents("out")
    assert (steps(), steps()) == (["convert", "verify"], [])
    assert {"steps.json", "checkpoint/config.json"} <= store.contents("out").keys()


def test_gptq_from_a_bucket_to_a_bucket_and_back_to_16_bits(store, tmp_path):
    options = {"quantize": "nvfp4", "format": "hf", "keep": "self_attn"}
    local, url = convert(LLAMA_NEMO1, tmp_path / "local", **options).out, store.url("out")
    convert(store.upload(LLAMA_NEMO1), url, **options)
    assert store.contents("out", ["export.json"]) == contents(local, ["export.json"])
    backs = (convert(source, tmp_path / name).out for source, name in ((url, "first"), (local, "second")))
    assert contents(next(backs), ["export.json"]) == contents(next(backs), ["export.json"])
