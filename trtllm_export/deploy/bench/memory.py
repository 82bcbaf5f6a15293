"""The memory that one model takes in this process, whatever was measured before it."""

import ctypes
import gc
import re
from pathlib import Path
from typing import Protocol

_STATUS, _CLEAR_REFS = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_RESET_PEAK = "5"  # see proc(5)


class Gauge(Protocol):
    """Counts from when it is made."""

    def restart(self) -> None: ...

    def peak(self) -> int | None:
        """The largest rise since `restart`, in bytes. None where the system cannot tell."""


class HostGauge:
    def __init__(self) -> None:
        self.restart()
        self.before = _status("VmRSS") if self.has_peak else 0

    def restart(self) -> None:
        gc.collect()
        # Or glibc would keep what the last workload freed, and the next one would seem to need nothing.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        try:
            _CLEAR_REFS.write_text(_RESET_PEAK)
            self.has_peak = True
        except OSError:
            self.has_peak = False

    def peak(self) -> int | None:
        return max(0, _status("VmHWM") - self.before) if self.has_peak else None


class CudaGauge:
    def __init__(self, device: str) -> None:
        import torch

        self.cuda, self.device = torch.cuda, device
        gc.collect()
        self.before = self.cuda.memory_allocated(device)

    def restart(self) -> None:
        self.cuda.reset_peak_memory_stats(self.device)

    def peak(self) -> int | None:
        return self.cuda.max_memory_allocated(self.device) - self.before


def _status(field: str) -> int:
    (kibibytes,) = re.findall(rf"^{field}:\s*(\d+) kB", _STATUS.read_text(), re.MULTILINE)
    return int(kibibytes) << 10
