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


def alternate(commands, rounds, out, cold=(), warm_up=True):
    """One round to warm up, then `rounds` in which the commands take turns. `out` is deleted after each."""
    runs = [Run(command) for command in commands]
    os.sync()  # or the writing back of the inputs competes with the first rounds
    for number in range(0 if warm_up else 1, rounds + 1):
        for run in runs:
            evict(*cold)
            run.once()
            remove(out)
            if not number:
                run.seconds.clear()
    return runs


def table(title, *columns):
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    return lambda *cells: print(f"| {' | '.join(map(str, cells))} |", flush=True)
