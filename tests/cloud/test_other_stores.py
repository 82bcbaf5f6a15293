"""gs:// and az://, against a mock of the few requests that the client makes. It checks no signature."""

import base64
import json
import os
import re
from itertools import count
from threading import Lock
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from benchmarks.s3 import HOST, Answer, Server
from benchmarks.synthetic import Model
from tests.conversion.helpers import TINY, contents, invoke, make
from tests.support import LLAMA_NEMO1, LLAMA_NEMO2
from trtllm_export import convert

pytest.importorskip("obstore")
SECRET, DATE = "bG9vcGJhY2stc2VjcmV0", "Mon, 04 Jan 2021 00:00:00 GMT"


def xml(tag, *children):
    return f"<{tag}>{''.join(map(str, children))}</{tag}>"


class Store:
    """One bucket. What Google's XML API and Azure's have in common."""

    def __init__(self):
        self.objects, self.parts, self.versions, self.lock = {}, {}, count(1), Lock()

    def __call__(self, request):
        url = urlsplit(request.path)
        key, query = unquote(url.path).removeprefix("/models").lstrip("/"), dict(parse_qsl(url.query, True))
        with self.lock:
            if not key and request.method == "GET":
                return Answer(200, {}, self.listing(*self.children(query.get("prefix", ""))).encode())
            if request.method in ("PUT", "POST"):
                return self.write(key, query, request)
            if key not in self.objects:
                return Answer(404, {}, b"")
            if request.method == "DELETE":
                del self.objects[key]
                return Answer(202, {}, b"")
            return self.read(key, request.headers)

    def children(self, prefix):
        names = sorted(key.removeprefix(prefix) for key in self.objects if key.startswith(prefix))
        folders = {f"{prefix}{name.partition('/')[0]}/" for name in names if "/" in name}
        return [(prefix + name, *self.objects[prefix + name]) for name in names if "/" not in name], folders

    def headers(self, key):
        version = self.objects[key][1]
        return {"etag": f'"0x{version}"', "x-goog-generation": version, "last-modified": DATE}

    def read(self, key, asked):
        data, headers = self.objects[key][0], self.headers(key)
        if asked.get("if-match", headers["etag"]) != headers["etag"]:
            return Answer(412, {}, b"")
        if "range" not in asked:
            return Answer(200, headers, data)
        first, last = map(int, re.findall(r"\d+", asked["range"]))
        return Answer(206, headers | {"content-range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1])

    def put(self, key, data, answer=""):
        self.objects[key] = data, next(self.versions)
        return Answer(200, self.headers(key), answer.encode())

    def contents(self, name):
        return {key[len(name) + 1 :]: data for key, (data, _) in self.objects.items() if key.startswith(f"{name}/")}


class Google(Store):
    url = "gs://models"

    def settings(self, endpoint):
        account = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": SECRET}
        return {"GOOGLE_BASE_URL": endpoint, "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account)}

    def listing(self, objects, folders):
        modified = xml("LastModified", "2021-01-04T00:00:00Z")
        items = [
            xml("Contents", xml("Key", key), xml("Size", len(data)), xml("ETag", f'"0x{version}"'), modified)
            for key, data, version in objects
        ]
        return xml("ListBucketResult", *items, *(xml("CommonPrefixes", xml("Prefix", it)) for it in folders))

    def write(self, key, query, request):
        if "uploads" in query:
            return Answer(200, {}, xml("InitiateMultipartUploadResult", xml("UploadId", "upload")).encode())
        if number := query.get("partNumber"):
            self.parts[key, number] = request.body
            return Answer(200, {"etag": f'"{number}"'}, b"")
        if "uploadId" in query:
            data = b"".join(self.parts[key, it] for it in re.findall(r"<PartNumber>(\d+)", request.body.decode()))
            return self.put(key, data, xml("CompleteMultipartUploadResult", xml("ETag", "whole")))
        generation = str(self.objects.get(key, (b"", 0))[1])
        if request.headers.get("x-goog-if-generation-match", generation) != generation:
            return Answer(412, {}, b"")
        return self.put(key, request.body)


class Azure(Store):
    url = "az://models"

    def settings(self, endpoint):
        names = ("AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_SAS_KEY")
        return dict(zip(names, (endpoint, "account", f"sv=2022-11-02&sig={SECRET}"), strict=True))

    def listing(self, objects, folders):
        def blob(key, data, version):  # unlike a header, a listing has no quotes around the ETag
            facts = {"Last-Modified": DATE, "Content-Length": len(data), "Content-Type": "", "Etag": f"0x{version}"}
            return xml("Blob", xml("Name", key), xml("Properties", *map(xml, facts, facts.values())))

        prefixes = (xml("BlobPrefix", xml("Name", it)) for it in folders)
        return xml("EnumerationResults", xml("Blobs", *(blob(*it) for it in objects), *prefixes))

    def write(self, key, query, request):
        if query.get("comp") == "batch":  # which is how the client deletes
            del self.objects[unquote(re.search(r"DELETE /models/([^? ]+)", request.body.decode())[1])]
            part = "Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 202 Accepted\r\n\r\n"
            kind = {"content-type": "multipart/mixed; boundary=batch"}
            return Answer(202, kind, f"--batch\r\n{part}\r\n--batch--\r\n".encode())
        if query.get("comp") == "block":
            self.parts[key, base64.b64decode(query["blockid"])] = request.body
            return Answer(201, {}, b"")
        if query.get("comp") == "blocklist":
            blocks = re.findall(r"<Uncommitted>([^<]+)", request.body.decode())
            return self.put(key, b"".join(self.parts[key, base64.b64decode(it)] for it in blocks))
        if "if-none-match" in request.headers and key in self.objects:
            return Answer(409, {}, xml("Error", xml("Code", "BlobAlreadyExists")).encode())
        if "if-match" in request.headers and self.read(key, request.headers).status == 412:
            return Answer(412, {}, b"")
        return self.put(key, request.body)


@pytest.fixture(params=[Google, Azure])
def mock(request, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    with Server(store := request.param()) as store.server:
        for name, value in store.settings(f"http://{HOST}:{store.server.server_port}").items():
            monkeypatch.setenv(name, value)
        yield store


def run(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.stderr


def test_from_bucket_to_bucket_then_replaced_and_verified(mock, tmp_path):
    mock.put("model.nemo", LLAMA_NEMO1.read_bytes())
    for path, data in contents(LLAMA_NEMO2).items():
        mock.put(f"folder/{path}", data)
    for name, tp in (("model.nemo", 2), ("folder", 1)):
        run("convert", source := f"{mock.url}/{name}", "-o", out := f"{mock.url}/out", "--tp", tp, "--overwrite")
        assert mock.contents("out") == contents(convert(source, tmp_path / f"tp{tp}", tp=tp).out)
    run("verify", out, "--against", source)
    mock.put("out/notes.txt", b"mine")
    assert "notes.txt" in invoke("convert", source, "-o", out, "--tp", 2, "--overwrite").stderr


def test_a_file_of_several_parts(mock, tmp_path):
    source = make(tmp_path / "source", Model(vocab=9_000_000 // (2 * TINY.hidden)))
    run("convert", source, "-o", f"{mock.url}/out", "--no-tokenizer")
    assert len(mock.parts) > 1
    assert mock.contents("out") == contents(convert(source, tmp_path / "out", no_tokenizer=True).out)


def test_a_refusal_is_named_without_a_secret(mock):
    mock.server.answer = lambda request: Answer(403, {}, f"<Error><Code>Denied</Code>{SECRET}</Error>".encode())
    result = invoke("inspect", f"{mock.url}/model.nemo")
    assert result.exit_code == 1 and "403 Denied" in result.stderr and SECRET not in result.stderr
