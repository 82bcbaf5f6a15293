import os
from dataclasses import replace
from datetime import timedelta
from urllib.parse import unquote

import pytest

from benchmarks import s3


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    pytest.importorskip("obstore")
    if not s3.program("weed"):
        pytest.skip("object stores are tested against SeaweedFS, which `make s3` installs")
    with s3.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as port, s3.Proxy(port) as proxy:
        yield proxy


class Prefix:
    """A test's own part of the bucket. It is looked at by another client than the product's, and past the proxy."""

    def __init__(self, proxy):
        self.proxy, self.client, self.top = proxy, s3.s3_client(proxy.port), os.urandom(4).hex()

    def url(self, name):
        return f"s3://{s3.BUCKET}/{self.top}/{name}"

    def put(self, name, data):
        self.client.put_object(Bucket=s3.BUCKET, Key=f"{self.top}/{name}", Body=data)
        return self.url(name)

    def get(self, name):
        return self.client.get_object(Bucket=s3.BUCKET, Key=f"{self.top}/{name}")["Body"].read()

    def delete(self, name):
        self.client.delete_object(Bucket=s3.BUCKET, Key=f"{self.top}/{name}")

    def upload(self, path, name=None):
        name = name or path.name
        for file in filter(os.path.isfile, (path, *path.rglob("*"))):
            self.put(f"{name}/{file.relative_to(path)}".removesuffix("/."), file.read_bytes())
        return self.url(name)

    def contents(self, name, without=()):
        prefix = f"{self.top}/{name}/"
        listed = self.client.list_objects_v2(Bucket=s3.BUCKET, Prefix=prefix).get("Contents", [])
        paths = (item["Key"].removeprefix(prefix) for item in listed if not item["Key"].endswith("/"))
        return {path: self.get(f"{name}/{path}") for path in paths if path not in without}

    def signed(self, request):
        """Again, after the proxy has altered it."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        fresh = AWSRequest(request.method, f"http://{s3.HOST}:{self.proxy.port}{request.path}")
        S3SigV4Auth(Credentials(s3.KEY, s3.SECRET), "s3", "us-east-1").add_auth(fresh)
        return replace(request, headers=dict(fresh.headers))

    def unfinished_uploads(self):
        uploads = self.client.list_multipart_uploads(Bucket=s3.BUCKET).get("Uploads", [])
        return [upload["Key"] for upload in uploads if upload["Key"].startswith(self.top)]

    def ranges_read(self, name):
        asked = (it for it in self.proxy.log if unquote(it.path).endswith(name) and it.method == "GET")
        bounds = (request.headers["range"].removeprefix("bytes=").split("-") for request in asked)
        return [range(int(first), int(last) + 1) for first, last in bounds]


@pytest.fixture
def store(server, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))  # where calibration works
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.settings(server.server_port).items():
        monkeypatch.setenv(name, value)
    pauses = {"init_backoff": timedelta(milliseconds=1), "max_backoff": timedelta(milliseconds=4)}
    monkeypatch.setattr("trtllm_export.storage.buckets.RETRIES", {"max_retries": 10, "backoff": pauses})
    server.reset()
    return Prefix(server)
