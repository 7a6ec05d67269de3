"""A real S3 server on loopback, behind a proxy that counts requests and plants faults.

    with s3_server() as server, FaultProxy(server, latency=0.03) as proxy:
        url = upload(server, folder, "table")
        make_batch_reader(url, storage_options=proxy.storage_options)

Needs no pytest, so that a benchmark can use it too.
"""

import contextlib
import http.client
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import pyarrow.fs as pafs

BUCKET = "datasets"
PASSING_FAULTS = ("throttle", "server_error", "reset", "cut_body", "short_read")
_ERRORS = {
    "throttle": (503, "SlowDown"),
    "server_error": (500, "InternalError"),
    "deny": (403, "AccessDenied"),
    "expired": (400, "ExpiredToken"),
}
# What moto_server runs, on a port of the system's choice. It ends when its parent closes the pipe.
_SERVE = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


class Endpoint:
    def __init__(self, port):
        self.port = port

    @property
    def storage_options(self):
        client = {"endpoint_url": f"http://127.0.0.1:{self.port}", "region_name": "us-east-1"}
        return {"key": "testing", "secret": "testing", "client_kwargs": client}

    def filesystem(self, **options):
        return pafs.S3FileSystem(
            access_key="testing",
            secret_key="testing",
            region="us-east-1",
            scheme="http",
            endpoint_override=f"127.0.0.1:{self.port}",
            **options,
        )


@contextlib.contextmanager
def s3_server(python=sys.executable):
    """Run moto's server, with one empty bucket. `python` is an interpreter that has moto."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(python), "-c", _SERVE], text=True, **pipes) as process:
        try:
            port = process.stdout.readline()
            if not port:
                raise RuntimeError("The S3 server did not start: pip install 'moto[server]'")
            server = Endpoint(int(port))
            _put(server, BUCKET, b"")
            yield server
        finally:
            process.kill()


def upload(server, folder, prefix):
    """Copy a local folder into the bucket, as plain keys with no folder markers. Returns its URL."""
    for file in sorted(Path(folder).rglob("*")):
        if file.is_file():
            _put(server, f"{BUCKET}/{prefix}/{file.relative_to(folder).as_posix()}", file.read_bytes())
    return f"s3://{BUCKET}/{prefix}"


def _put(server, path, body):
    # moto wants to see credentials, but checks no signature.
    credentials = "Credential=testing/20240101/us-east-1/s3/aws4_request, SignedHeaders=host, Signature=0"
    headers = {"Authorization": f"AWS4-HMAC-SHA256 {credentials}", "Content-Type": "application/octet-stream"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("PUT", "/" + quote(path), body, headers)
        answer = connection.getresponse()
        if answer.status != 200:
            raise RuntimeError(f"Cannot write {path}: {answer.status} {answer.read()!r}")


class Request(NamedTuple):
    kind: str  # LIST, or the HTTP method
    path: str
    range: str | None


class FaultProxy(Endpoint):
    """Forwards to `server` after `latency` seconds.

    `fault(request)` is asked about each request, one at a time, and returns None, "deny", "stall" or one
    of PASSING_FAULTS. Once `valid_key` is set, every other access key has expired.
    `bytes_per_second` limits each connection. With `remember=True` a repeated read is
    answered from memory: moto loads a whole object for every range, which would be all a benchmark measures.
    """

    def __init__(self, server, *, latency=0.0, fault=None, bytes_per_second=None, remember=False):
        self.upstream, self.latency, self.fault = server, latency, fault
        self.bytes_per_second = bytes_per_second
        self.answers = {} if remember else None
        self.valid_key, self.closing = None, threading.Event()
        self.requests, self.faults, self.bytes_sent = [], [], 0
        self.in_flight = self.most_at_once = 0
        self.lock, self.connections = threading.Lock(), set()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,))
        super().__init__(self._server.server_address[1])

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._server.shutdown()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._server.server_close()
        self._thread.join()

    def take_requests(self):
        """The requests since the last call."""
        with self.lock:
            taken, self.requests = self.requests, []
        return taken


class _Server(ThreadingHTTPServer):
    daemon_threads = False
    request_queue_size = 256

    def process_request(self, request, address):
        self.proxy.connections.add(request)
        super().process_request(request, address)

    def shutdown_request(self, request):
        # No orderly shutdown first: that would turn a planted reset into a plain end.
        self.proxy.connections.discard(request)
        request.close()

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def _handle(self):
        proxy, body = self.server.proxy, self._body()
        kind = "LIST" if "list-type=" in self.path else self.command
        request = Request(kind, unquote(self.path), self.headers["Range"])
        with proxy.lock:
            proxy.requests.append(request)
            fault = proxy.fault and proxy.fault(request)
            if proxy.valid_key and f"Credential={proxy.valid_key}/" not in self.headers["Authorization"]:
                fault = "expired"
            proxy.faults += [fault] if fault else []
            proxy.in_flight += 1
            proxy.most_at_once = max(proxy.most_at_once, proxy.in_flight)
        try:
            time.sleep(proxy.latency)
            if fault == "stall":
                proxy.closing.wait()
                self.close_connection = True
            elif fault == "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.close_connection = True
            elif fault in _ERRORS:
                status, code = _ERRORS[fault]
                text = f"<Error><Code>{code}</Code><Message>planted</Message></Error>".encode()
                self._send(status, {"content-type": "application/xml", "content-length": len(text)}, text)
            else:
                self._relay(request, body, fault)
        finally:
            with proxy.lock:
                proxy.in_flight -= 1

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def _relay(self, request, body, fault):
        answers = self.server.proxy.answers
        if answers is None or self.command not in ("GET", "HEAD"):
            status, headers, body = self._forward(body)
        else:
            status, headers, body = answers[request] = answers.get(request) or self._forward(body)
        if fault == "cut_body":  # fewer bytes than announced, then the connection ends
            body, self.close_connection = body[: len(body) // 2], True
        elif fault == "short_read" and request.range:  # a well-formed answer with half the bytes
            body = body[: len(body) // 2]
            headers = {**headers, "content-length": len(body)}
        self._send(status, headers, body)

    def _forward(self, body):
        passed = {k: v for k, v in self.headers.items() if k.lower() not in ("expect", "transfer-encoding")}
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.proxy.upstream.port)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, body or None, passed)
            answer = upstream.getresponse()
            body = answer.read()
        own = ("connection", "transfer-encoding", "server", "date")
        headers = {name.lower(): value for name, value in answer.getheaders() if name.lower() not in own}
        return answer.status, {"content-length": len(body), **headers}, body

    def _send(self, status, headers, body):
        proxy = self.server.proxy
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with proxy.lock:
                proxy.bytes_sent += len(body)
            time.sleep(len(body) / proxy.bytes_per_second if proxy.bytes_per_second else 0)
            self.wfile.write(body)
