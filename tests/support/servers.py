"""Servers for tests and benchmarks. All listen on 127.0.0.1 only."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import zlib
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

KEYS = {"AWS_ACCESS_KEY_ID": "made-up-id", "AWS_SECRET_ACCESS_KEY": "made-up-secret", "AWS_REGION": "us-east-1"}


@contextmanager
def start_cluster(directory, workers, **environment):
    """A dask scheduler and its workers. Yields the address and the processes."""
    import distributed

    def start_process(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", str(directory / "scheduler.json")]
        process = subprocess.Popen(command, cwd="/", env=os.environ | environment, stderr=subprocess.DEVNULL)
        exit_stack.callback(process.wait)
        exit_stack.callback(process.kill)
        return process

    with ExitStack() as exit_stack:
        processes = [start_process("scheduler", "--port", "0")]
        processes += [start_process("worker", "--nthreads", "1", "--no-nanny") for _ in range(workers)]
        with distributed.Client(scheduler_file=str(directory / "scheduler.json"), timeout=120) as client:
            if workers:
                client.wait_for_workers(workers, 120)
        yield json.loads((directory / "scheduler.json").read_text())["address"], processes


class Response(NamedTuple):
    """A response to send. It gets a Content-Length unless `headers` set another framing."""

    status: int
    headers: dict[str, str] | None = None
    body: bytes = b""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def name(self):
        """The decoded path of the request, without its first slash."""
        return unquote(urlsplit(self.path).path).removeprefix("/")

    def send_reply(self, response):
        headers = dict(response.headers or {})
        body = response.body
        if headers.get("Transfer-Encoding") == "chunked":
            body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        elif headers.get("Connection") != "close":
            headers.setdefault("Content-Length", str(len(body)))
        self.send_response(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def select_range(range_header, size):
    """Return the status, the headers and the offsets for a request for a file of `size` bytes."""
    match = re.fullmatch(r"bytes=(\d*)-(\d*)", range_header or "")
    if not match:
        return 200, {}, range(size)
    first, last = match.groups()
    offsets = range(size)[int(first) : int(last or size) + 1] if first else range(size)[-int(last) :]
    if not offsets:
        return 416, {"Content-Range": f"bytes */{size}"}, offsets
    return 206, {"Content-Range": f"bytes {offsets.start}-{offsets.stop - 1}/{size}"}, offsets


class _FileHandler(_Handler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers))
        time.sleep(server.delay)
        path = server.directory / self.name
        fault = server.fault(self.name)
        if fault == "slow":
            time.sleep(1)
        if isinstance(fault, int) or not path.is_file():
            self.send_reply(server.rewrite(self, Response(fault if isinstance(fault, int) else 404)))
            return
        state = path.stat()
        status, headers, offsets = select_range(server.has_ranges and self.headers.get("Range"), state.st_size)
        with open(path, "rb") as file:
            file.seek(offsets.start)
            body = file.read(len(offsets))
        server.sent.append(len(body))
        headers["ETag"] = f'"{state.st_mtime_ns}"'
        if fault == "cut":
            headers["Content-Length"] = str(len(body))
            body = body[: len(body) // 2 + 1]
            self.close_connection = True
        self.send_reply(server.rewrite(self, Response(status, headers, body)))


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler_type):
        super().__init__(("127.0.0.1", 0), handler_type)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients close responses that they do not need
            super().handle_error(request, client_address)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class WebServer(_Server):
    """Serves `directory`, with a latency of `delay` seconds.

    `fault` maps a file name to a status, "slow", "cut" or None. `rewrite` maps the handler and its Response to another.
    """

    def __init__(self, directory, delay=0):
        self.directory = Path(directory)
        self.delay = delay
        self.has_ranges = True
        self.fault = lambda name: None
        self.rewrite = lambda handler, response: response
        self.sent = []  # the length of each body
        self.requests = []  # the target and the headers of each
        super().__init__(_FileHandler)


class _BucketHandler(_Handler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            response = self.server.intercept(self, partial(self.execute_request, body))
        self.send_reply(response)

    do_GET = do_PUT = do_POST = handle_request

    def execute_request(self, body):
        objects = self.server.objects
        key = self.name.partition("/")[2]
        if self.command == "POST":
            for element in ElementTree.fromstring(body).iterfind(".//{*}Key"):
                objects.pop(element.text, None)
                self.server.history.append(dict(objects))
            return Response(200, body=b"<DeleteResult/>")
        if self.command == "PUT":
            source = unquote(self.headers.get("x-amz-copy-source", "")).removeprefix("/scans/")
            objects[key] = objects[source] if source else body
            self.server.history.append(dict(objects))
            return Response(200, body=b"<CopyObjectResult/>" if source else b"")
        if not key:
            return self.list_objects(dict(parse_qsl(urlsplit(self.path).query)))
        if key not in objects:
            return Response(404)
        status, headers, offsets = select_range(self.headers.get("Range"), len(objects[key]))
        headers["ETag"] = f'"{zlib.crc32(objects[key])}"'
        return Response(status, headers, objects[key][offsets.start : offsets.stop])

    def list_objects(self, parameters):
        objects = self.server.objects
        keys = sorted(key for key in objects if key.startswith(parameters.get("prefix", "")))
        start = int(parameters.get("continuation-token", 0))
        stop = start + self.server.page_size
        body = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key])}</Size>"
            f"<ETag>{zlib.crc32(objects[key])}</ETag></Contents>"
            for key in keys[start:stop]
        )
        if stop < len(keys):
            body += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{stop}</NextContinuationToken>"
        return Response(200, body=f"<ListBucketResult>{body}</ListBucketResult>".encode())


class MemoryBucket(_Server):
    """The S3 bucket `scans` in a dictionary, for fault injection.

    `intercept` takes the handler and a function that executes the request, and returns the Response.
    """

    def __init__(self):
        self.objects = {}
        self.history = []  # a copy of `objects` after each change
        self.page_size = 1000
        self.lock = threading.Lock()
        self.intercept = lambda handler, execute: execute()
        super().__init__(_BucketHandler)


def set_s3_environment(monkeypatch, variables):
    """Replace every AWS variable of the environment with `variables`."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@contextmanager
def start_moto_server():
    """A mock of S3 with one bucket, `scans`. Yields the variables that point a client to it."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        urllib.request.urlopen(urllib.request.Request(f"{endpoint}/scans", method="PUT")).close()
        yield KEYS | {"AWS_ENDPOINT_URL": endpoint}
    finally:
        server.stop()


def _find_free_ports(count):
    with ExitStack() as exit_stack:
        return [exit_stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def start_seaweed_server(directory):
    """A real S3 server that checks signatures. It makes the bucket `scans` when that is first written to."""
    credentials = [{"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}]
    user = {"name": "tester", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "auth.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _find_free_ports(len(names)), strict=True))
    options = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": ".", "master.telemetry": "false"}
    options |= {"master.volumeSizeLimitMB": 64, "volume.max": 32, "volume.preStopSeconds": 0}
    options |= {
        "filer.localSocket": "f.sock",
        "s3.localSocket": "s.sock",
        "s3.port.iceberg": 0,
        "s3.config": "auth.json",
    }
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(600):
                with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                    break
                time.sleep(0.1)
            yield KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}"}
        finally:
            process.kill()
