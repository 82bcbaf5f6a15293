"""How the work is divided: what is read, what is held, and that no division changes a byte."""

import io
import tarfile
from itertools import cycle

import pytest
import torch

from benchmarks.synthetic import Model
from tests.conversion.helpers import contents, export, make
from tests.zoo import save_random_model
from trtllm_export import ExportError
from trtllm_export.storage.reading import Reader
from trtllm_export.stream.dividing import divide, in_batches
from trtllm_export.stream.jobs import Assembly
from trtllm_export.stream.nemo_archive import write_nemo
from trtllm_export.stream.sinks import Sink


@pytest.fixture
def cores(monkeypatch):
    return lambda count: monkeypatch.setattr("os.sched_getaffinity", lambda _: range(count))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    save_random_model("gpt2", folder, tokenizer=None)
    return folder


@pytest.mark.parametrize("options", [{"tp": 2, "pp": 2}, {"format": "hf", "dtype": "float16"}, {"format": "nemo"}])
def test_sixteen_threads_with_tiny_jobs_write_what_two_do(options, gpt2, tmp_path, monkeypatch, cores):
    monkeypatch.setattr("trtllm_export.stream.nemo_archive._CHUNK_BYTES", 10_000)
    cores(2)
    export(gpt2, tmp_path / "two/out", **options)
    cores(16)
    for name, size in {"dividing.JOB_BYTES": 3000, "dividing.ASSEMBLY_BYTES": 50_000, "bands.BAND_BYTES": 700}.items():
        monkeypatch.setattr(f"trtllm_export.stream.{name}", size)
    export(gpt2, tmp_path / "sixteen/out", **options)
    assert contents(tmp_path / "sixteen") == contents(tmp_path / "two")


def test_many_threads_work_in_several_shards_at_once(tmp_path, monkeypatch, cores):
    monkeypatch.setattr("trtllm_export.targets.hf.SHARD_BYTES", 3000)
    monkeypatch.setattr("trtllm_export.stream.dividing.JOB_BYTES", 100)
    files = export(make(tmp_path / "source"), tmp_path / "out", format="hf", dry_run=True).files

    def shards_of_the_first_four():
        return {file for batch in in_batches(divide(files))[:4] for job in batch for file in job.files}

    cores(2)
    assert shards_of_the_first_four() == {0}
    cores(16)
    assert len(shards_of_the_first_four()) >= 3


def test_ranks_share_the_reading_of_a_transposed_tensor(gpt2, tmp_path, monkeypatch):
    read, read_tile = [], Reader.read_tile
    monkeypatch.setattr(Reader, "read_tile", lambda *it: read.append(it[3].nbytes) or read_tile(*it))
    conversion = export(gpt2, tmp_path / "out", tp=4)
    assert sum(read) == sum(tensor.size for tensor in conversion.checkpoint.weights.tensors.values())


def test_an_expert_too_large_to_transpose_at_once_is_cut(tmp_path, monkeypatch, cores):
    save_random_model("gpt_oss", tmp_path / "original", tokenizer=None)
    source = export(tmp_path / "original", tmp_path / "whole", format="hf")
    cores(16)
    monkeypatch.setattr("trtllm_export.stream.dividing.ASSEMBLY_BYTES", 16 * 3000)
    conversion = export(tmp_path / "original", tmp_path / "cut", format="hf")
    assert max(job.size for job in divide(conversion.files) if isinstance(job, Assembly)) <= 3000
    assert contents(conversion.out) == contents(source.out)


ALIKE_CHUNKS = Model(layers=6, hidden=64, heads=4, kv_heads=4, head_size=16, ffn=64)  # too large to be read as framing


def test_chunks_of_one_length_may_lie_in_different_orders(tmp_path):
    turns = cycle([False, False, True])

    def store(chunk):
        return chunk.mT.contiguous().mT if chunk.ndim == 3 and next(turns) else chunk.clone()

    plain = export(make(tmp_path / "plain", ALIKE_CHUNKS), tmp_path / "a").out
    mixed = export(make(tmp_path / "mixed", ALIKE_CHUNKS, store=store), tmp_path / "b").out
    assert contents(mixed, ["export.json"]) == contents(plain, ["export.json"])


def test_a_flipped_bit_is_found_in_a_chunk_that_is_like_an_earlier_one(tmp_path):
    tensors = ALIKE_CHUNKS.random_tensors()
    file = make(tmp_path / "source", ALIKE_CHUNKS, tensors) / "model_weights/__0_0.distcp"
    data = bytearray(file.read_bytes())
    last = tensors["model.decoder.layers.mlp.linear_fc2.weight"][-1]
    data[data.index(last.view(torch.uint8).numpy().tobytes()) + 4000] ^= 1
    file.write_bytes(data)
    with pytest.raises(ExportError, match=r"CRC-32 of .*linear_fc2"):
        export(tmp_path / "source", tmp_path / "out")


class Stream(Sink):
    is_sequential = True

    def __init__(self):
        self.data = io.BytesIO()

    def write(self, offset, block):
        assert offset == self.data.tell()
        self.data.write(block)


def test_an_archive_is_the_same_written_in_order_as_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr("trtllm_export.stream.nemo_archive._CHUNK_BYTES", 300)
    monkeypatch.setattr("trtllm_export.stream.windows.WINDOW_BYTES", 500)
    conversion, stream = export(make(tmp_path / "source", tp=2), tmp_path / "a.nemo"), Stream()
    write_nemo(stream, conversion.files[0], {}, lambda _: {}, None)
    stream.data.seek(0)
    with tarfile.open(fileobj=stream.data) as in_order, tarfile.open(conversion.out) as on_disk:
        for member in filter(tarfile.TarInfo.isfile, in_order):
            assert in_order.extractfile(member).read() == on_disk.extractfile(member.name).read()
