"""A real S3 server on loopback, and a proxy that delays or spoils requests to it. The tests use both."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST, BUCKET = "127.0.0.1", "models"
KEY, SECRET = "loopback-key-id", "loopback-secret-key"
TOOLS = Path(__file__).parent.parent / ".s3/bin"  # where `make s3` puts them


def program(name):
    return shutil.which(name) or shutil.which(name, path=TOOLS)


def settings(port):
    """Explicit keys and an endpoint, so that no client looks for any elsewhere."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "S3_ENDPOINT_URL": f"http://{HOST}:{port}",  # s5cmd's name for it
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def s3_client(port):
    import botocore.config
    import botocore.session

    return botocore.session.get_session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://{HOST}:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(retries={"max_attempts": 0}, request_checksum_calculation="when_required"),
    )


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def seaweedfs(folder):
    """Yields the port of a server that holds the empty bucket BUCKET in `folder`."""
    from botocore.exceptions import BotoCoreError, ClientError

    identity = {"name": "user", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{role}.port{kind}" for role in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [program("weed"), "server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false"]
    command += ["-s3", "-s3.config=s3.json", f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0", "-s3.iam=false"]
    command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock", "-master.raftHashicorp"]
    command += ["-master.volumeSizeLimitMB=4096", "-volume.max=100", *(f"-{name}={ports[name]}" for name in names)]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        client, deadline = s3_client(ports["s3.port"]), time.monotonic() + 120
        while True:
            with suppress(BotoCoreError, ClientError):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
                break
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.1)
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()
        for name, port in ports.items():  # no option moves these
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes
    cut_at: int | None = None  # the connection drops after this many bytes of the body


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        size = int(self.headers.get("content-length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self.server.answer(Request(self.command, self.path, headers, self.rfile.read(size)))
        if answer is None or answer.cut_at is not None:
            self.close_connection = True
        if answer:
            self.send_response_only(answer.status)
            length = {"content-length": len(answer.body)}
            for name, value in (length | answer.headers if self.command == "HEAD" else answer.headers | length).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else answer.body[: answer.cut_at])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


class Server(ThreadingHTTPServer):
    """Answers each Request on loopback with the Answer that `answer` gives. None drops the connection."""

    request_queue_size, block_on_close = 256, False

    def __init__(self, answer):
        super().__init__((HOST, 0), _Handler)
        self.answer = answer

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are killed, and hang up, on purpose."""


class Proxy(Server):
    """Set `fault` to a function of a request and `forward` to tamper. Requests that pass are kept in `log`."""

    def __init__(self, port, delay=0.0):
        super().__init__(lambda request: self.fault(request, self.forward))
        self.port, self.delay, self._local = port, delay, threading.local()
        self.reset()

    def reset(self):
        self.fault, self.log = (lambda request, forward: forward(request)), []

    def forward(self, request):
        time.sleep(self.delay)
        if not hasattr(self._local, "connection"):
            self._local.connection = HTTPConnection(HOST, self.port)
        connection = self._local.connection
        connection.request(request.method, request.path, request.body, request.headers)
        response = connection.getresponse()
        headers = {name.lower(): value for name, value in response.getheaders()}
        headers.pop("transfer-encoding", None)
        self.log.append(Request(request.method, request.path, request.headers, b""))
        return Answer(response.status, headers, response.read())
