"""Time whole processes against each other. A child's peak memory starts from ours, so this side imports little."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

TOOL = [str(Path(sys.executable).with_name("trtllm-export"))]
_SPARE_BYTES = 2_500_000_000


@dataclass
class Run:
    command: list
    seconds: list = field(default_factory=list)
    peak: int = 0  # MiB
    output: str = ""

    @property
    def median(self):
        return statistics.median(self.seconds)

    def once(self):
        with tempfile.TemporaryFile("w+") as log:
            started = time.perf_counter()
            child = subprocess.Popen(list(map(str, self.command)), stdout=log, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
            self.seconds.append(time.perf_counter() - started)
            child.returncode = os.waitstatus_to_exitcode(status)
            log.seek(0)
            self.output = log.read()
        if child.returncode:
            sys.exit(f"{' '.join(map(str, self.command))} failed:\n{self.output[-2000:]}")
        self.peak = max(self.peak, usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10))


def remove(*paths):
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def evict(*paths):
    """Drop these files from the page cache."""
    for file in (file for path in paths for file in (path, *path.rglob("*")) if file.is_file()):
        with open(file, "rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def size_of(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def touch_free_memory(size):
    """A virtual machine's host takes free pages back within seconds, and is ten times slower to supply them again.

    Whichever command met such pages would lose, by chance. So enough are used and freed just before each one.
    """
    script = f"import numpy; numpy.empty({size + _SPARE_BYTES}, 'u1')[::4096] = 1"
    subprocess.run([sys.executable, "-c", script], check=True)


def alternate(commands, rounds, out, cold=(), warm_up=True, writes=0):
    """One round to warm up, then `rounds` in which the commands take turns. `out` is deleted after each.

    `writes` is how many bytes a command puts into the page cache.
    """
    runs = [Run(command) for command in commands]
    os.sync()  # or the writing back of the inputs competes with the first rounds
    for number in range(0 if warm_up else 1, rounds + 1):
        for run in runs:
            evict(*cold)
            if writes:
                touch_free_memory(writes)
            run.once()
            remove(out)
            if not number:
                run.seconds.clear()
    return runs


def table(title, *columns):
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    return lambda *cells: print(f"| {' | '.join(map(str, cells))} |", flush=True)
