"""Time conversions from bucket to bucket against SeaweedFS on loopback. `make s3` installs it."""

import argparse
import compileall
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from multiprocessing import Process
from pathlib import Path

from benchmarks import s3
from benchmarks.timing import Run, remove, table

ROOT = Path(__file__).parent.parent
TOOL, S5CMD, TOP = [sys.executable, "-m", "trtllm_export"], s3.program("s5cmd"), f"s3://{s3.BUCKET}"
EXPORTS = "s3://exports"  # a bucket of its own, since only removing one frees its disk at once
DELAY = 0.03


def copy(*places):
    return [S5CMD, "--log", "error", "cp", *places]


def convert(source, out, *options):
    return [*TOOL, "convert", source, "-o", out, "--no-tokenizer", *map(str, options)]


def uploaded(name, work, given=None):
    path = given or work / f"{name}.nemo"
    if not given:
        subprocess.run([sys.executable, "-m", "benchmarks.inputs", name, path], check=True, cwd=ROOT)
    url = f"{TOP}/{name}.nemo"
    subprocess.run(copy(f"{path}/", f"{url}/") if path.is_dir() else copy(path, url), check=True)
    return url


def take_turns(commands, options):
    runs = [Run(command) for command in commands]
    for _ in range(options.rounds):
        for run in runs:
            subprocess.run([S5CMD, "--log", "error", "mb", EXPORTS], check=True)
            os.sync()
            run.once()
            remove(options.work / "down.nemo", options.work / "out")
            subprocess.run([S5CMD, "--log", "error", "rm", f"{EXPORTS}/*"], capture_output=True)
            subprocess.run([S5CMD, "--log", "error", "rb", EXPORTS], check=True)
    return runs


def buckets(options):
    """3 GB, beside s5cmd down, convert and s5cmd up"""
    url = uploaded("1b", options.work, options.source)
    down, out = str(options.work / "down.nemo"), str(options.work / "out")
    row = table("Bucket to bucket", "TP", "Three steps", "convert", "Ratio", "Memory")
    for tp in options.tp:
        steps = (copy(url, down), convert(down, out, "--tp", tp), copy(f"{out}/", f"{EXPORTS}/out/"))
        three = ["sh", "-c", " && ".join(map(shlex.join, steps))]
        theirs, ours = take_turns([three, convert(url, f"{EXPORTS}/out", "--tp", tp)], options)
        row(
            tp,
            f"{theirs.median:.1f} s",
            f"{ours.median:.1f} s",
            f"{ours.median / theirs.median:.2f}",
            f"{ours.peak} MiB",
        )


@contextmanager
def through_proxy(port, delay):
    """Yields what to put before a command."""
    proxy = s3.Proxy(port, delay)
    (process := Process(target=proxy.serve_forever)).start()
    try:
        yield ["env", f"AWS_ENDPOINT_URL=http://{s3.HOST}:{proxy.server_port}"]
    finally:
        process.kill()
        proxy.server_close()


def latency(options):
    """20,000 chunks, through a proxy that adds nothing or 30 ms to each request"""
    row = table("With latency", "Source", "Command", "Without", "With 30 ms", "Ratio", "Memory")
    with through_proxy(options.port, 0) as near, through_proxy(options.port, DELAY) as far:
        for name in options.chunks:
            url = uploaded(name, options.work)
            for command in (convert(url, f"{EXPORTS}/out"), [*TOOL, "inspect", url]):
                quick, slow = take_turns([[*near, *command], [*far, *command]], options)
                times = (f"{run.median:.1f} s" for run in (quick, slow))
                row(name, command[len(TOOL)], *times, f"{slow.median / quick.median:.2f}", f"{slow.peak} MiB")


def main():
    suites = {suite.__name__: suite for suite in (buckets, latency)}
    parser = argparse.ArgumentParser("python -m benchmarks.cloud", description=__doc__)
    parser.add_argument("suite", choices=suites, help="; ".join(f"{name}: {it.__doc__}" for name, it in suites.items()))
    parser.add_argument("--source", type=Path, help="by default, a 3 GB archive is made")
    parser.add_argument("--tp", nargs="+", type=int, default=[1, 2, 8])
    parser.add_argument(
        "--chunks", nargs="+", default=["20k-folder", "20k-archive"], help="or 20k-zarr, 20k-zarr-archive"
    )
    parser.add_argument("--rounds", type=int, default=1, help="of which the median is taken")
    parser.add_argument("--work", type=Path, default=ROOT / "out", help="a folder for the server and the scratch files")
    options = parser.parse_args()
    compileall.compile_dir(ROOT / "trtllm_export", quiet=1)
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as work, s3.seaweedfs(Path(work)) as options.port:
        options.work = Path(work).resolve()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ |= s3.settings(options.port)
        suites[options.suite](options)


if __name__ == "__main__":
    main()
