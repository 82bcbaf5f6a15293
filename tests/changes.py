"""Things that happen to files behind a command's back."""

import os
from contextlib import contextmanager

import pytest

from trtllm_export.storage.files import File
from trtllm_export.storage.safetensors import read_safetensors


def write_over(path, offset, data):
    """In place, keeping the size and the time of modification."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def zero_a_block(path):
    write_over(path, path.stat().st_size // 2, bytes(min(256, path.stat().st_size // 4)))


def retrain(folder, name="model.layers.3.mlp.down_proj.weight"):
    """A few values of one tensor of a Hugging Face folder change, and nothing else."""
    tensor = read_safetensors(File.at(folder / "model.safetensors"))[name]
    write_over(folder / "model.safetensors", tensor.chunks[0].source.locate().storage.file.offset, bytes(8))


def once(action):
    """A callback that acts the first time that it is called."""
    pending = [action]
    return lambda *_: pending and pending.pop()()


@contextmanager
def failing_rename(number):
    """The system refuses the Nth rename, and every later one."""
    count = [0]

    def guarded(real):
        def rename(source, destination):
            count[0] += 1
            if count[0] >= number:
                raise OSError(5, "Input/output error", str(source))
            real(source, destination)

        return rename

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        yield
