"""Sources in a bucket give what local ones do."""

import json
import traceback
from collections import Counter
from dataclasses import replace
from threading import Barrier, Event

import pytest
import torch

from benchmarks import s3
from benchmarks.s3 import Answer
from benchmarks.synthetic import LAYERS, Model, write_zarr
from tests.conversion.helpers import TINY, contents, export, invoke, make, packed, unpacked
from tests.conversion.test_peft_adapters import saved_base, train
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2, SAMPLES
from trtllm_export import ExportError, convert, generate, inspect, verify
from trtllm_export.storage import remote

MANIFEST = ["export.json"]


def assert_same(url, path, tmp_path, **options):
    ours = convert(url, tmp_path / "remote", **options).out
    assert contents(ours, MANIFEST) == contents(convert(path, tmp_path / "local", **options).out, MANIFEST)
    return json.loads((ours / "export.json").read_text())


@pytest.mark.parametrize(
    ("sample", "options"),
    [
        ("llama2/nemo1.nemo", {"tp": 2, "pp": 2}),
        ("llama2/zarr.nemo", {"format": "hf", "dtype": "float16"}),
        ("llama2/legacy-fast-swiglu-tp2pp2.nemo", {"tp": 2}),
        ("llama31/nemo2-fp8-pickle", {"quantize": "fp8", "tp": 2}),
        ("t5/relative-tp2.nemo", {"tp": 2}),
        ("gpt2b/legacy-tp2.nemo", {}),
    ],
)
def test_every_storage(sample, options, store, tmp_path):
    url = store.upload(SAMPLES / sample)
    assert assert_same(url, SAMPLES / sample, tmp_path, **options)["source"] == url


def test_windows_far_smaller_than_the_tensors(store, tmp_path, monkeypatch):
    monkeypatch.setattr("trtllm_export.stream.windows.WINDOW_BYTES", 3000)
    for module in ("storage.tensors", "storage.torch_dist", "stream.windows"):
        monkeypatch.setattr(f"trtllm_export.{module}.SMALL_CHUNK", 0)
    source = make(tmp_path / "source", Model(experts=2), tp=2)
    assert_same(store.upload(source), source, tmp_path, tp=4, ep=2, no_tokenizer=True)


def test_gzip_a_part_of_a_checkpoint_and_a_run_folder(store, tmp_path):
    archive = packed(unpacked(LLAMA_NEMO1, tmp_path / "unpacked"), tmp_path / "packed.nemo", mode="w:gz")
    assert_same(store.upload(archive), archive, tmp_path)
    for step in (9, 10):
        url = store.upload(LLAMA_NEMO2, f"run/checkpoints/llama--val_loss=1.5 step={step}")
    assert inspect(store.url("run/")).source == inspect(f"{url}/weights").source == url


def test_an_adapter_and_a_tokenizer(store, tmp_path):
    lora, tokenizer = SAMPLES / "llama31/nemo2-lora", LLAMA_NEMO2 / "context/nemo_tokenizer"
    local = convert(LLAMA_NEMO2, tmp_path / "local", lora=lora, tokenizer=tokenizer).out
    urls = {"lora": store.upload(lora), "tokenizer": store.upload(tokenizer) + "/tokenizer.json"}
    ours = convert(LLAMA_NEMO2, tmp_path / "remote", **urls).out
    assert contents(ours, MANIFEST) == contents(local, MANIFEST)
    store.proxy.reset()
    with pytest.raises(ExportError, match="never followed"):
        verify(ours, LLAMA_NEMO2)
    assert not store.proxy.log
    assert verify(ours, LLAMA_NEMO2, lora=urls["lora"]).passed


def test_dora_from_peft(store, tmp_path):
    base, lora = tmp_path / "base", tmp_path / "lora"
    train(saved_base(base, "gpt2"), lora, use_dora=True, target_modules="all-linear")
    ours = convert(store.upload(base), tmp_path / "remote", lora=store.upload(lora), tp=2).out
    assert contents(ours, MANIFEST) == contents(convert(base, tmp_path / "local", lora=lora, tp=2).out, MANIFEST)


@pytest.mark.parametrize("format", ["trtllm", "hf"])
def test_verify_and_generate(format, store, tmp_path):
    local = convert(LLAMA_NEMO1, tmp_path / "out", format=format).out
    url = store.upload(local)
    result = verify(url, store.upload(LLAMA_NEMO1))
    assert result.passed and "match export.json" in result.checks["checksums"]
    ours, theirs = (generate(model, "Hello", max_new_tokens=3, greedy=True).completions[0] for model in (url, local))
    assert ours.text == theirs.text


def test_chunks_are_coalesced_and_optimizer_state_is_never_fetched(store, tmp_path):
    model, marker = Model(layers=20, experts=8), torch.full((8192,), 7.0)
    tensors = {}
    for number, (name, tensor) in enumerate(model.random_tensors().items()):
        tensors |= {name: tensor, f"optimizer.state.exp_avg.{number}": marker}
    source = make(tmp_path / "source", model, tensors)
    archive = packed(source, tmp_path / "model.nemo")
    export(store.upload(archive), tmp_path / "out")
    data, ranges = archive.read_bytes(), store.ranges_read("model.nemo")
    assert not any(marker[:600].numpy().tobytes() in data[it.start : it.stop] for it in ranges)
    assert len(ranges) < 60 < data.count(b"data.pkl") / 10


def test_the_headers_of_equal_chunks_in_an_archive_are_asked_for_together(store, tmp_path, monkeypatch):
    tensors = (model := Model(vocab=6400)).random_tensors()
    cuts = {name: [list(range(0, 6401, 64)), [0, model.hidden]] for name in tensors if "word_embeddings" in name}
    archive = packed(write_zarr(tmp_path / "source", model.config(), tensors, cuts=cuts), tmp_path / "model.nemo")
    rounds, fetch = [], remote._fetch
    monkeypatch.setattr(remote, "_fetch", lambda wanted: rounds.append(wanted) or fetch(wanted))
    assert_same(store.upload(archive), archive, tmp_path, no_tokenizer=True)
    assert len(rounds) < 100  # of which the embedding alone has that many chunks


def test_the_arrays_of_a_zarr_folder_are_listed_and_described_together(store, tmp_path):
    url = store.upload(write_zarr(tmp_path / "source", TINY.config(), tensors := TINY.random_tensors()))
    everyone = Barrier(len(tensors))

    def wait_for_the_others(request, forward):
        if request.method == "GET" and any(name in request.path for name in tensors):
            everyone.wait(60)
        return forward(request)

    store.proxy.fault = wait_for_the_others
    assert inspect(url).model_type == "llama" and not everyone.broken


def test_a_listing_of_many_pages(store, tmp_path):
    def two_at_a_time(request, forward):
        if "list-type" in request.path:
            request = store.signed(replace(request, path=f"{request.path}&max-keys=2"))
        return forward(request)

    store.proxy.fault = two_at_a_time
    assert_same(store.upload(LLAMA_NEMO2), LLAMA_NEMO2, tmp_path)
    assert any("continuation-token" in request.path for request in store.proxy.log)


@pytest.mark.parametrize("server_ignores_conditions", [False, True])
def test_a_source_that_changes_is_refused(server_ignores_conditions, store, tmp_path):
    url, data = store.upload(LLAMA_NEMO1), LLAMA_NEMO1.read_bytes()

    def answer_from_the_new_version(request, forward):
        if request.method != "GET":
            return forward(request)
        key = request.path.split("/", 2)[2]
        whole = store.client.get_object(Bucket=s3.BUCKET, Key=key, Range=request.headers["range"])
        return Answer(206, whole["ResponseMetadata"]["HTTPHeaders"], whole["Body"].read())

    def change(done, total):
        store.put("nemo1.nemo", data[:-1] + b"!")
        if server_ignores_conditions:
            store.proxy.fault = answer_from_the_new_version

    with pytest.raises(ExportError, match=f"{url} changed while it was being read"):
        convert(url, tmp_path / "out", progress=change)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("small_chunk", [0, 1 << 18])
def test_every_check_stays_on(small_chunk, store, tmp_path, monkeypatch):
    monkeypatch.setattr("trtllm_export.stream.windows.SMALL_CHUNK", small_chunk)
    tensors, name = TINY.random_tensors(), f"{LAYERS}mlp.linear_fc1.weight"
    source = make(tmp_path / "source", tensors=tensors)
    row = tensors[name][0, -1].view(torch.uint8).numpy().tobytes()  # which rank 0 does not hold
    for file in source.rglob("*.distcp"):
        file.write_bytes(file.read_bytes().replace(row, bytes(len(row))))
    for ranks in (None, [0]):
        with pytest.raises(ExportError, match=r"CRC-32 of .*linear_fc1"):
            export(store.upload(source), tmp_path / "out", tp=2, ranks=ranks)
    tensors[name][0, 0, 0] = torch.nan
    with pytest.raises(ExportError, match="holds NaN"):
        export(store.upload(make(tmp_path / "diverged", tensors=tensors)), tmp_path / "other")


FAULTS = {
    "throttled": lambda answer: Answer(503, {}, b"<Error><Code>SlowDown</Code></Error>"),
    "too many requests": lambda answer: Answer(429, {}, b""),
    "dropped": lambda answer: None,
    "cut": lambda answer: replace(answer, cut_at=len(answer.body) // 2),
    "short": lambda answer: replace(answer, body=answer.body[:-1]) if answer.status == 206 else answer,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_request_may_fail_once(fault, store, tmp_path):
    url, tries = store.upload(LLAMA_NEMO2), Counter()

    def fail_first(request, forward):
        # A read that is taken up where it was cut has the same end.
        tries[key := (request.method, request.path, request.headers.get("range", "").partition("-")[2])] += 1
        return FAULTS[fault](forward(request)) if tries[key] == 1 else forward(request)

    store.proxy.fault = fail_first
    assert_same(url, LLAMA_NEMO2, tmp_path)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (Answer(400, {}, b"<Error><Code>ExpiredToken</Code><Token-0>SESSION</Token-0></Error>"), "have expired"),
        (Answer(403, {}, f"<Error><Code>AccessDenied</Code>{s3.KEY}</Error>".encode()), "403 AccessDenied"),
        (Answer(503, {}, b"<Error><Code>SlowDown</Code></Error>"), "503 SlowDown"),
        (Answer(301, {}, b"<Error><Code>PermanentRedirect</Code></Error>"), "region"),
        (None, "connection failed"),
    ],
)
def test_a_lasting_failure_is_named_without_a_secret(answer, words, store, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "SESSION")
    store.proxy.fault = lambda request, forward: answer
    with pytest.raises(ExportError, match=words) as raised:
        inspect(store.url("tokenizer/model.nemo"))
    shown = "".join(traceback.format_exception(raised.value)).replace("AWS_SESSION_TOKEN", "")
    assert store.top in shown and not any(secret in shown for secret in ("SESSION", s3.KEY, s3.SECRET))


def test_mistakes(store, monkeypatch):
    for url, words in {
        store.url("absent.nemo"): "does not exist",
        store.put("empty.nemo", b""): "its 0 bytes",
        "s3://absent/model": "no such bucket",
        "s3://": "names no object",
        store.url("a//b"): "names no object",
        "s3://key:SECRET@models/model": "may hold a secret",
        "s3://models/model?sig=SECRET": "may hold a secret",
    }.items():
        result = invoke("inspect", url)
        assert result.exit_code == 1 and words in result.stderr and "SECRET" not in result.stderr, result.stderr
    for command in ("build", "serve"):
        options = ["-o", "engine"] if command == "build" else []
        assert "reads only local files" in invoke(command, store.url("model"), *options).stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "403 SignatureDoesNotMatch" in invoke("inspect", store.url("model")).stderr


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("AWS_ENDPOINT_URL", f"{s3.HOST}:9", "AWS_ENDPOINT_URL is not a URL"),
        ("AWS_ENDPOINT_URL", f"http://{s3.HOST}:9 ", "AWS_ENDPOINT_URL is not a URL"),
        ("AWS_ENDPOINT_URL", f"http://{s3.HOST}:<port>", "cannot use its settings"),
        ("AWS_ACCESS_KEY_ID", "HIDDEN\n", "AWS_ACCESS_KEY_ID holds a line break"),
        ("AWS_SESSION_TOKEN", "HIDDEN\n", "AWS_SESSION_TOKEN holds a line break"),
    ],
)
def test_a_mistyped_setting(name, value, words, store, monkeypatch):
    monkeypatch.setenv(name, value)
    result = invoke("inspect", store.url("model"))
    assert result.exit_code == 1 and words in result.stderr and "HIDDEN" not in result.stderr


def test_the_timeout_can_be_set(store, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "20ms")
    ended = Event()

    def never_answer(request, forward):
        ended.wait(5)

    store.proxy.fault = never_answer
    with pytest.raises(ExportError, match="timed out"):
        inspect(store.url("model"))
    ended.set()


def test_an_aws_profile(store, tmp_path, monkeypatch):
    url, endpoint = store.upload(LLAMA_NEMO1), f"http://{s3.HOST}:{store.proxy.server_port}"
    keys = f"aws_access_key_id = {s3.KEY}\naws_secret_access_key = {s3.SECRET}"
    (tmp_path / "config").write_text(f"[profile work]\n{keys}\nregion = eu-west-1\nendpoint_url = {endpoint}\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert inspect(url).model_type == "llama" and "eu-west-1" in store.proxy.log[-1].headers["authorization"]
