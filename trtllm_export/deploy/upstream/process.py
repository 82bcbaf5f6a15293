"""Start one of upstream's programs, watch it, and never leave it or its workers behind."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

Status = Callable[[str], None]  # receives a line of progress
GRACE_SECONDS = 15
SHOWN_LINES = 15
OUT_OF_MEMORY = re.compile(r"out ?of ?memory|insufficient (device )?memory|bad_alloc|MemoryError", re.IGNORECASE)


def quiet(line: str) -> None:
    """The Status that shows nothing."""


def run(command: Sequence[str], log: Path | None = None, every_second: Callable[[], object] = lambda: None) -> int:
    """The exit status. Output is added to `log`, or shown if there is none."""
    with _unwinding_on_signals(), log.open("ab", buffering=0) if log else nullcontext() as stream:
        if stream:
            stream.write(os.fsencode(f"$ {shlex.join(command)}\n"))
        return _watch(command, stream, every_second)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """The child has a session of its own, so a signal that simply killed us would leave it holding the GPU."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [
        number for number in (signal.SIGHUP, signal.SIGTERM) if is_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _watch(command: Sequence[str], output: IO[bytes] | None, every_second: Callable[[], object]) -> int:
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env={**os.environ, "PYTHONUNBUFFERED": "1"},
        start_new_session=True,  # so that one signal reaches its workers too
    )
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(1)
            every_second()
    finally:
        with suppress(ProcessLookupError):
            try:
                os.killpg(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
            finally:  # a second Ctrl-C ends the grace
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def last_lines(log: Path, count: int = SHOWN_LINES) -> list[str]:
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - (16 << 10)))
        return tail(stream.read().decode(errors="replace"), count)


def tail(output: str, count: int = SHOWN_LINES) -> list[str]:
    return [line.rstrip()[:300] for line in output.splitlines() if line.strip()][-count:]


def quoted(lines: Sequence[str]) -> list[str]:
    return [f"| {line}" for line in lines]


def ending(status: int) -> str:
    return f"was stopped by signal {-status}" if status < 0 else f"failed with status {status}"
