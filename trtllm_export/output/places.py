"""Where an output may go, and who may read it there."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from trtllm_export.base.arguments import is_store_url
from trtllm_export.base.errors import ExportError
from trtllm_export.base.options import PathArg
from trtllm_export.storage.blobs import naming
from trtllm_export.storage.buckets import bucket_and_key
from trtllm_export.storage.places import Place, as_place

_URL = re.compile(r"[A-Za-z][\w+.:-]+:/")  # one slash, since Path makes one of two
_ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def output_place(place: PathArg) -> Place:
    """For the commands that can also write to an object store."""
    return as_place(place) if is_store_url(place) else local_output(place)


def local_output(place: PathArg, option: str = "-o") -> Path:
    """The path of something to write. Every command calls this before any work."""
    text = os.fspath(place)
    if not text:  # as from a variable that was never set; Path would take it for the working directory
        raise ExportError(f"{option} is empty", "Name the place to write.")
    if _URL.match(text):
        raise ExportError(
            f"{text} is a URL that cannot be written",
            f"Give {option} a path on a local or mounted disk. `convert` and `export` also take s3://, gs:// and az://.",
        )
    return Path(os.path.expanduser(text))


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the mode of `old`, and its group, owner and access lists where we are allowed to."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    with suppress(OSError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    for name in _ACCESS_LISTS if hasattr(os, "getxattr") else ():
        with suppress(OSError):
            os.setxattr(new, name, os.getxattr(old, name))
    if new.stat().st_gid != status.st_gid:  # our own group gets no more than everyone had
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(PermissionError):  # some mounts have one mode for everything
        new.chmod(mode)


def write_whole(path: Place, data: bytes) -> None:
    """Replace a small file in one step, keeping its mode. Not even a power cut leaves a part of it."""
    if isinstance(path, str):
        bucket, key = bucket_and_key(path)
        bucket.overwrite(key, data)
        return
    path = Path(os.path.realpath(path))
    unfinished = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with naming(path), unfinished.open("xb") as file:
            if path.exists():
                copy_access(path, unfinished)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
