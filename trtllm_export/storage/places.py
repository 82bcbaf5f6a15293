"""What lies at a place, which is a path or the URL of an object store."""

import os
import re
from pathlib import Path

from trtllm_export.base.arguments import is_store_url
from trtllm_export.base.options import PathArg
from trtllm_export.storage.buckets import bucket_and_key
from trtllm_export.storage.files import DiskFolder, File, Folder

Place = Path | str  # a URL stays text, since Path makes one slash of two


def as_place(place: PathArg) -> Place:
    return re.sub(r"(?<=[^:/])/+$", "", os.fspath(place)) if is_store_url(place) else Path(os.path.expanduser(place))


def inside(place: Place, name: str) -> Place:
    return place / name if isinstance(place, Path) else f"{place}/{name}".rstrip("/")


def split_place(place: Place) -> tuple[Place, str]:
    """Its parent and its name. The top of a bucket is its own parent, and has no name."""
    if isinstance(place, Path):
        return place.parent, place.name
    parent, _, name = place.rpartition("/")
    return (place, "") if parent.endswith("/") else (parent, name)


def contains(outer: PathArg, inner: PathArg) -> bool:
    """Or is the same."""
    top, place = (os.fspath(it) if is_store_url(it) else os.path.realpath(it) for it in (outer, inner))
    return f"{place}/".startswith(f"{top.rstrip('/')}/")


def folder_at(place: PathArg) -> Folder:
    """Whether or not it exists."""
    if not is_store_url(place):
        return DiskFolder(Path(place))
    bucket, key = bucket_and_key(os.fspath(place))
    return bucket.folder(key)


def entry_at(place: PathArg) -> File | Folder | None:
    if is_store_url(place):
        bucket, key = bucket_and_key(os.fspath(place))
        return bucket.entry(key)
    if os.path.isdir(place):
        return DiskFolder(Path(place))
    return File.at(Path(place)) if os.path.isfile(place) else None
