"""Nothing of the user's is lost, and no damage to our own records leaves them stuck."""

import os
import shutil
import stat
import tarfile
from contextlib import suppress

import pytest

from tests.changes import failing_rename, once, zero_a_block
from tests.conversion.helpers import assert_refused, contents, invoke
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2
from trtllm_export import ExportError, convert

WORK = ".trtllm-export.partial"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(WORK)}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("flags", [[], ["--ranks", "0"]])
@pytest.mark.parametrize("name", ["rank0.safetensors", "config.json", "tokenizer/tokenizer.json"])
def test_a_file_saved_over_ours_is_kept_until_the_user_removes_it(name, flags, out):
    zero_a_block(convert(LLAMA_NEMO1, out).out / name)
    before = contents(out)
    assert_refused(LLAMA_NEMO1, out, name, "delete it", options=["--overwrite", *flags])
    assert contents(out) == before
    (out / name).unlink()
    assert invoke("convert", LLAMA_NEMO1, "-o", out, "--overwrite", *flags).exit_code == 0
    assert contents(out).keys() == before.keys()


def test_an_archive_that_was_altered_or_added_to_is_kept(tmp_path):
    altered, extended = (convert(LLAMA_NEMO1, tmp_path / name, format="nemo").out for name in ("a.nemo", "b.nemo"))
    with tarfile.open(altered) as archive:
        offset = archive.getmember("./model_config.yaml").offset_data
    with altered.open("r+b") as file:
        file.seek(offset)
        file.write(b"#")
    with tarfile.open(extended, "a") as archive:
        archive.add(__file__, "notes.txt")
    for path, name in ((altered, "model_config.yaml"), (extended, "notes.txt")):
        assert_refused(LLAMA_NEMO2, path, name, options=["--overwrite", "--format", "nemo"])


@pytest.mark.parametrize("ranks", [None, [0]])
def test_the_earlier_export_is_checked_at_the_moment_of_replacing(ranks, out):
    weights = convert(LLAMA_NEMO1, out).out / "rank0.safetensors"
    with pytest.raises(ExportError, match=r"rank0\.safetensors has the CRC-32"):
        convert(LLAMA_NEMO2, out, overwrite=True, ranks=ranks, progress=once(lambda: zero_a_block(weights)))
    weights.rename(out.with_name("mine"))
    assert convert(LLAMA_NEMO2, out, overwrite=True, ranks=ranks).kept == 1


@pytest.mark.parametrize(("place", "renames"), [("out", 4), ("out", 5), *((".", count) for count in range(4, 20))])
def test_a_failed_publish_destroys_nothing_later(place, renames, out, monkeypatch):
    earlier = contents(convert(LLAMA_NEMO1, out).out)
    later = contents(convert(LLAMA_NEMO2, out.with_name("later")).out)
    monkeypatch.chdir(out if place == "." else out.parent)
    with failing_rename(renames), suppress(OSError):
        convert(LLAMA_NEMO2, place, overwrite=True)
    was_whole = (out / "config.json").exists() and visible(out)
    if out.exists():
        (out / "notes.txt").write_text("mine")
    assert invoke("convert", LLAMA_NEMO2, "-o", place).exit_code == 1
    found = visible(out)
    assert found.pop("notes.txt", None) or renames == 5
    assert found == was_whole if was_whole else found in (earlier, later)


def test_rank_jobs_never_write_over_a_file_that_appeared_meanwhile(out):
    convert(LLAMA_NEMO1, out, tp=2, ranks=[0])
    for name in ("rank1.safetensors", "config.json"):
        (out / name).write_text("mine")
        with pytest.raises(ExportError, match=name):
            convert(LLAMA_NEMO1, out, tp=2, ranks=[1], overwrite=True)
        assert (out / name).read_text() == "mine"
        (out / name).unlink()
    assert convert(LLAMA_NEMO1, out, tp=2, ranks=[1]).was_up_to_date


@pytest.mark.parametrize("lost", ["tokenizer", "config.json", "rank0.safetensors", "rank1.safetensors", "export.json"])
def test_a_repeated_rank_job_restores_what_is_missing(lost, out):
    whole = contents(convert(LLAMA_NEMO1, out, tp=2).out)
    shutil.rmtree(out / lost) if lost == "tokenizer" else (out / lost).unlink()
    convert(LLAMA_NEMO1, out, tp=2, ranks=[0])
    assert contents(out) == whole


@pytest.mark.parametrize("length", [0, 9, 300])
def test_a_cut_export_json_blocks_no_rerun_and_gives_nothing_away(length, out):
    whole = contents(convert(LLAMA_NEMO1, out).out)
    for options in ({"overwrite": True}, {"ranks": [0]}):
        os.truncate(out / "export.json", length)
        assert contents(convert(LLAMA_NEMO1, out, **options).out) == whole
    os.truncate(out / "export.json", length)
    zero_a_block(out / "rank0.safetensors")
    before = contents(out)
    with pytest.raises(ExportError, match=r"empty or cut.*rank0\.safetensors"):
        convert(LLAMA_NEMO1, out, overwrite=True)
    assert contents(out) == before


@pytest.mark.parametrize("pattern", ["job.json", "finished/*.json", "**/*.json"])
def test_empty_records_of_rank_jobs_cost_at_most_those_jobs(pattern, out, tmp_path):
    convert(LLAMA_NEMO1, out, tp=2, ranks=[0])
    for record in (out / WORK).glob(pattern):
        record.write_bytes(b"")
    for rank in convert(LLAMA_NEMO1, out, tp=2, ranks=[1]).missing_ranks:
        convert(LLAMA_NEMO1, out, tp=2, ranks=[rank])
    assert contents(out) == contents(convert(LLAMA_NEMO1, tmp_path / "whole", tp=2).out)


@pytest.mark.parametrize("mode", [0o700, 0o2750])
def test_a_private_folder_stays_private_throughout(mode, out):
    out.mkdir()
    out.chmod(mode)
    seen = set()
    convert(LLAMA_NEMO1, out, progress=lambda *_: seen.add(mode_of(out.with_name(f".out{WORK}"))))
    (out / "rank0.safetensors").chmod(0o600)
    convert(LLAMA_NEMO2, out, overwrite=True)
    assert (seen, mode_of(out), mode_of(out / "rank0.safetensors")) == ({mode}, mode, 0o600)


def test_a_private_archive_stays_private_throughout(out):
    convert(LLAMA_NEMO1, out, format="nemo").out.chmod(0o600)
    work, seen = out.with_name(f".out{WORK}"), set()
    convert(LLAMA_NEMO2, out, format="nemo", overwrite=True, progress=lambda *_: seen.add(mode_of(work)))
    assert (seen, mode_of(out)) == ({0o700}, 0o600)


@pytest.mark.parametrize("command", ["convert -o", "export -o", "build -o", "triton -o", "bench -o", "bench --plot"])
@pytest.mark.parametrize("url", ["s3://bucket/out", "gs://b/o", "https://example.invalid/o", "hf://a/b", "file:///o"])
def test_a_url_is_refused_before_any_work(command, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, option = command.split()
    if name == "convert":  # the one command that writes everything to a store
        url = url.replace("s3:", "s3a:").replace("gs:", "gcs:")
    result = invoke(name, LLAMA_NEMO1, option, url)
    assert result.exit_code == 1 and f"{url} is a URL" in result.stderr and not os.listdir()
