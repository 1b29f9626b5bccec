"""Servers on loopback: S3, a proxy in front of it that misbehaves, Azurite, and a plain web server."""

import contextlib
import http.client
import os
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import boto3

from testkit.support import ROOT, free_port, is_listening, wait_until

AZURITE = ROOT / ".azurite/node_modules/.bin/azurite-blob"


@contextlib.contextmanager
def moto(bucket):
    """Yields a client of an S3 server with this bucket."""
    port = free_port()
    arguments = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_listening(port))
            keys = {"aws_access_key_id": "testkey", "aws_secret_access_key": "testsecret", "region_name": "us-east-1"}
            client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", **keys)
            client.create_bucket(Bucket=bucket)
            yield client
        finally:
            process.kill()


@contextlib.contextmanager
def azurite(account, key):
    """Yields the endpoint of an Azure account."""
    port = free_port()
    flags = f"--disableTelemetry --inMemoryPersistence --skipApiVersionCheck --blobHost 127.0.0.1 --blobPort {port}"
    environment = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{account}:{key}"}
    with subprocess.Popen([AZURITE, *flags.split()], env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}/{account}"
        finally:
            process.kill()


def upload(client, folder, prefix, bucket="robots"):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            client.put_object(Bucket=bucket, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())


def s3_variables(client):
    """For the processes that use its server."""
    keys = {"AWS_ACCESS_KEY_ID": "testkey", "AWS_SECRET_ACCESS_KEY": "testsecret", "AWS_REGION": "us-east-1"}
    address = client.meta.endpoint_url
    return keys | {"AWS_ENDPOINT_URL": address, "AWS_ENDPOINT_URL_S3": address, "AWS_EC2_METADATA_DISABLED": "true"}


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, handler, tls=None, link=None):
        """`link` is the bytes a second that all connections carry together."""
        self.link, self.link_is_free = link, threading.Lock()
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []  # method, path, headers, bytes of the answer
        self.stopping = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # a client hangs up on a read that it sent twice
            super().handle_error(request, address)

    def server_close(self):
        self.stopping.set()
        self.shutdown()
        super().server_close()

    def gets(self, part):
        """The sizes of the answers to reads of paths with this in them."""
        return [size for method, path, _, size in self.requests if method == "GET" and part in path]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def paced(self, size):
        """The starts and stops of a body's pieces, as fast as the link carries them."""
        step = 8192 if self.server.link else max(size, 1)
        for start in range(0, size, step):
            if self.server.link:
                with self.server.link_is_free:
                    time.sleep(min(step, size - start) / self.server.link)
            yield start, min(start + step, size)

    def body(self):
        pieces = self.paced(int(self.headers.get("content-length", 0)))
        return b"".join(self.rfile.read(stop - start) for start, stop in pieces)

    def reply_with_file(self, data, headers=None):
        headers = headers or {}
        if match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["range"] or ""):
            start, last = int(match[1]), min(int(match[2]), len(data) - 1)
            headers["content-range"] = f"bytes {start}-{last}/{len(data)}"
            return self.reply(206, data[start : last + 1], headers)
        return self.reply(200, data, headers)

    def reply(self, status, body=b"", headers=(), cut=False):
        self.server.requests.append((self.command, self.path, self.headers, len(body)))
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | {k.lower(): v for k, v in dict(headers).items()}).items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            for start, stop in self.paced(len(body) // 2 if cut else len(body)):
                self.wfile.write(body[start:stop])
        self.close_connection = cut


class _Forwarder(Handler):
    def forward(self):
        sent = self.body()
        fault = self.server.refusal(self.command, self.path, self.headers) or self.server.fault(self.command, self.path)
        if isinstance(fault, tuple):
            status, code, headers = fault
            self.reply(status, f"<Error><Code>{code}</Code></Error>".encode(), headers)
        elif fault == "stall":
            self.server.stopping.wait(60)
            self.close_connection = True
        elif isinstance(fault, int):
            self.reply(fault, b"<Error><Code>Injected</Code></Error>")
        else:
            # S3 checks a put's condition and writes in one step. moto does not, so those go one at a time.
            turn = self.server.conditional if "if-match" in self.headers else contextlib.nullcontext()
            with turn, contextlib.closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as upstream:
                upstream.request(self.command, self.path, sent, dict(self.headers))
                answer = upstream.getresponse()
                body = answer.read()
            if fault == "flip":
                body = bytes(byte ^ 1 for byte in body)
            self.reply(answer.status, body, answer.getheaders() + self.server.added_headers, cut=fault == "cut")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Proxy(Server):
    """`fault(method, path)` gives None, a status to answer with, "stall", "cut" or "flip".

    `refusal(method, path, headers)` gives None, or the status, the error's code and the headers of S3's answer.
    """

    def __init__(self, upstream, **options):
        self.upstream = urlsplit(upstream).netloc
        self.fault = lambda method, path: None
        self.refusal = lambda method, path, headers: None
        self.added_headers = []
        self.conditional = threading.Lock()
        super().__init__(_Forwarder, **options)


class _Files(Handler):
    def do_GET(self):
        file = self.server.root / unquote(urlsplit(self.path).path)[1:]
        return self.reply_with_file(file.read_bytes()) if file.is_file() else self.reply(404)

    do_HEAD = do_GET


class WebFolder(Server):
    """A folder on a plain web server."""

    def __init__(self, root):
        self.root = root
        super().__init__(_Files)
