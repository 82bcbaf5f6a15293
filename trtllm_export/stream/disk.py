"""Write to places in a file, from any thread."""

import ctypes
import errno
import os
from typing import NamedTuple

from trtllm_export.storage.files import named, naming
from trtllm_export.storage.reading import Array

_LONGEST_WRITE = 1 << 19  # longer writes take larger runs of pages, which a virtual machine is slow to supply
_fallocate = getattr(ctypes.CDLL(None, use_errno=True), "fallocate64", None)


def reserve(descriptor: int, size: int) -> None:
    """Give the file its size, in zeros. Where the blocks can be allocated too, that halves the cost of writing them.

    os.posix_fallocate will not do: where a file system cannot allocate, as on NFS 3, it writes to every block instead.
    """
    failed = _fallocate and _fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
    if failed and (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
        raise OSError(number, os.strerror(number))
    os.ftruncate(descriptor, size)


class Sink(NamedTuple):
    """An open file. One without a descriptor drops what it is given, for when only the checksum is wanted."""

    path: str = ""
    descriptor: int | None = None

    def write(self, offset: int, block: bytes | Array) -> None:
        if self.descriptor is None:
            return
        data = memoryview(block if isinstance(block, bytes) else block.data).cast("B")
        try:
            while data:
                count = os.pwrite(self.descriptor, data[:_LONGEST_WRITE], offset)
                data, offset = data[count:], offset + count
        except OSError as error:
            raise named(error, self.path) from None

    def flush(self) -> None:
        """NFS reports a failed write on close."""
        if self.descriptor is not None:
            with naming(self.path):
                os.close(os.dup(self.descriptor))
