"""A bucket of S3, Google Cloud Storage or Azure, through obstore, which signs requests and retries them."""

from __future__ import annotations

import ctypes
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from trtllm_export.base.errors import ExportError, needs_extra
from trtllm_export.storage import aws
from trtllm_export.storage.blobs import FileChanged, changed_while_read
from trtllm_export.storage.files import File, Folder
from trtllm_export.storage.remote import RemoteBlob, RemoteFolder
from trtllm_export.storage.requests import StoreError
from trtllm_export.storage.store_errors import explain
from trtllm_export.storage.store_settings import check_settings, connection_options, settings_for

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import RetryConfig

RETRIES: RetryConfig = {"max_retries": 10}  # with backoff from 0.1 s to 15 s, for 3 minutes at most
_SMALLEST_PART = 8 << 20  # S3 and Google allow 5 MiB
_MOST_PARTS = 10_000  # S3's and Google's limit; Azure's is 50,000
_M_ARENA_MAX = -8


class Bucket:
    """Other processes get it by its URL, and use their own credentials."""

    def __init__(self, url: str, settings: dict[str, str]) -> None:
        self.url, self.scheme, self._settings = url, url.partition(":")[0], settings
        with needs_extra("cloud", url):
            import obstore
        self._obstore, self._errors = obstore, obstore.exceptions
        _share_heaps()
        check_settings(settings)
        profile = aws.profile_options(settings) if self.scheme == "s3" else {}
        options: Any = connection_options(self.scheme, settings, profile.get("endpoint", ""))
        with self._request("", "opened"):
            self._client = obstore.store.from_url(url, client_options=options, retry_config=RETRIES, **profile)

    def __reduce__(self) -> tuple[Any, ...]:
        return _bucket, (self.url,)

    @contextmanager
    def _request(self, key: str, action: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            is_panic = type(error).__name__ == "PanicException"  # a crash in the client; the class cannot be imported
            if not (is_panic or isinstance(error, self._errors.BaseError | OSError | ValueError)):
                raise
            # From None, since a traceback would show the store's answer, which can quote a token.
            raise explain(f"{self.url}/{key}".rstrip("/"), action, "" if is_panic else str(error)) from None

    def _file(self, meta: ObjectMeta) -> File:
        url = f"{self.url}/{meta['path']}"
        if not meta["e_tag"]:
            raise StoreError(f"{url} has no ETag, so a change to it would go unnoticed", "Download it instead.")
        return RemoteBlob(url, meta["e_tag"].strip('"'), meta["size"], self, meta["path"]).as_file()

    def folder(self, key: str) -> RemoteFolder:
        return RemoteFolder(f"{self.url}/{key}".rstrip("/"), self, f"{key}/" if key else "")

    def file(self, key: str) -> File | None:
        with self._request(key, "read"):
            try:
                return self._file(self._client.head(key))
            except FileNotFoundError:
                return None

    def entry(self, key: str) -> File | Folder | None:
        refusal = None
        try:
            file = self.file(key) if key else None
        except StoreError as error:
            if error.status is None:
                raise
            file, refusal = None, error  # a listing may be allowed, and if not, its answer says why
        if file and file.size:  # some tools mark a folder with an empty object
            return file
        if (folder := self.folder(key)).names():
            return folder
        if refusal:
            raise refusal
        return file

    def children(self, prefix: str) -> dict[str, File | None]:
        with self._request(prefix, "listed"):
            listed = self._list(prefix)
        children: dict[str, File | None] = {meta["path"]: self._file(meta) for meta in listed["objects"]}
        children |= dict.fromkeys(listed["common_prefixes"])
        return {key[len(prefix) :]: child for key, child in children.items() if len(key) > len(prefix)}

    def _list(self, prefix: str, retries: int = 3) -> Any:
        """The client follows the pages, but does not retry one that is cut off."""
        try:
            return self._client.list_with_delimiter(prefix or None)
        except self._errors.GenericError as error:
            if not retries or "list response body" not in str(error):
                raise
        return self._list(prefix, retries - 1)

    def fetch(self, blob: RemoteBlob, start: int, stop: int) -> memoryview:
        with self._request(blob.key, "read"):
            try:
                answer = self._client.get(blob.key, options={"range": (start, stop), "if_match": f'"{blob.version}"'})
            except (self._errors.PreconditionError, FileNotFoundError):
                raise changed_while_read(blob.path) from None
            if self._file(answer.meta).blob != blob:  # a server may ignore If-Match
                raise changed_while_read(blob.path)
            return memoryview(answer.bytes())

    def is_current(self, blob: RemoteBlob) -> bool:
        return (file := self.file(blob.key)) is not None and file.blob == blob

    def put(self, key: str, data: bytes, replacing: File | None) -> None:
        """Raises FileChanged unless what is there is `replacing`. The store decides that, so there is no race."""
        mode: Any = "create"
        with self._request(key, "written"):
            try:
                if replacing:  # Google's condition is on a generation, which a listing does not give
                    meta = self._client.head(key)
                    mode = {name: value for name, value in meta.items() if name in ("e_tag", "version") and value}
                    if self._file(meta).blob != replacing.blob:
                        raise FileNotFoundError(key)
                self._client.put(key, data, mode=mode)
            except (self._errors.AlreadyExistsError, self._errors.PreconditionError, FileNotFoundError):
                raise FileChanged(
                    f"{self.url}/{key} was written by something else meanwhile", "Run the same command again."
                ) from None

    def overwrite(self, key: str, data: bytes) -> None:
        with self._request(key, "written"):
            self._client.put(key, data)

    def delete(self, key: str) -> None:
        with self._request(key, "deleted"):
            try:
                self._client.delete(key)
            except FileNotFoundError:
                return

    def upload(self, key: str, part_size: int, parts_at_once: int) -> Upload:
        return Upload(self, key, part_size, parts_at_once)

    def abort_uploads(self, key: str) -> bool:
        """Whether that could be done. Azure drops unfinished blocks by itself; Google needs a lifecycle rule."""
        try:
            if self.scheme == "s3":
                aws.abort_uploads(self.url, key, self._settings)
        except StoreError as error:
            logging.getLogger(__name__).warning("note: %s. They are billed until a lifecycle rule ends them.", error)
            return False
        return True


def _share_heaps() -> None:
    """glibc gives threads heaps of their own, up to 8 for each core, and each would keep the buffers that it frees."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def part_bytes(size: int) -> int:
    """For an object of that size. Each part is held in memory, so they are no larger than they must be."""
    return max(_SMALLEST_PART, -(-size // _MOST_PARTS))


class Upload:
    """A multipart upload, written from start to end. Nothing shows at its key until `complete`."""

    def __init__(self, bucket: Bucket, key: str, part_size: int, parts_at_once: int) -> None:
        self._bucket, self._key, self._part_size, self.size = bucket, key, part_size, 0
        self._writer = bucket._obstore.open_writer(
            bucket._client, key, buffer_size=part_size, max_concurrency=parts_at_once
        )

    def write(self, data: bytes | memoryview) -> int:
        self.size += len(data)
        with self._bucket._request(self._key, "written"):
            for start in range(0, len(data), self._part_size):  # or the client would take on many parts at once
                self._writer.write(memoryview(data)[start : start + self._part_size])
        return len(data)

    def complete(self) -> str:
        """Returns the new object's version."""
        with self._bucket._request(self._key, "written"):
            self._writer.close()
        if (file := self._bucket.file(self._key)) is None or file.size != self.size:
            raise StoreError(f"{self._bucket.url}/{self._key} is not as it was just written", "Run the command again.")
        return str(file.blob.version)

    def abort(self) -> bool:
        """Whether nothing is left of it. Less than one part was never sent."""
        del self._writer
        return self.size < self._part_size or self._bucket.abort_uploads(self._key)


def _bucket(url: str) -> Bucket:
    return _connected(url, settings_for(url.partition(":")[0]))


@lru_cache(maxsize=16)
def _connected(url: str, settings: tuple[tuple[str, str], ...]) -> Bucket:
    return Bucket(url, dict(settings))


def bucket_and_key(url: str) -> tuple[Bucket, str]:
    match = re.fullmatch(r"(\w+://[^/]+)/?(.*?)/*", url, re.DOTALL)
    if match is None or (match[2] and {"", ".", ".."} & set(match[2].split("/"))):
        raise ExportError(f"{url} names no object or prefix", "Expected s3://BUCKET/PATH, with no empty, . or .. part.")
    return _bucket(match[1]), match[2]
