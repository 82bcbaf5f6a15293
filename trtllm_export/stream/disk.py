"""Write to places in a file, from any thread."""

import ctypes
import errno
import os
from pathlib import Path

from trtllm_export.storage.blobs import named, naming
from trtllm_export.storage.reading import Array
from trtllm_export.stream.sinks import Sink

# Writes end at multiples of this, so that the kernel takes whole runs of pages for them. Longer runs are no quicker,
# and a virtual machine is slow to supply them.
_WRITE_GRID = 1 << 20
_fallocate = getattr(ctypes.CDLL(None, use_errno=True), "fallocate64", None)


def reserve(descriptor: int, size: int) -> None:
    """Give the file its size, in zeros. Where the blocks can be allocated too, that halves the cost of writing them.

    os.posix_fallocate will not do: where a file system cannot allocate, as on NFS 3, it writes to every block instead.
    """
    failed = _fallocate and _fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
    if failed and (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(number, os.strerror(number))
    os.ftruncate(descriptor, size)


class DiskSink(Sink):
    """Fills an existing file."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_WRONLY)
        try:
            with naming(path):
                reserve(self.descriptor, size)
        except BaseException:
            self.close()
            raise

    def write(self, offset: int, block: bytes | Array) -> None:
        data = memoryview(block if isinstance(block, bytes) else block.data).cast("B")
        try:
            while data:
                piece = data if len(data) <= _WRITE_GRID else data[: _WRITE_GRID - offset % _WRITE_GRID]
                count = os.pwrite(self.descriptor, piece, offset)
                data, offset = data[count:], offset + count
        except OSError as error:
            raise named(error, self.path) from None

    def finish(self, crc: int) -> None:
        """NFS reports a failed write on close."""
        with naming(self.path):
            os.close(os.dup(self.descriptor))

    def close(self) -> None:
        os.close(self.descriptor)
