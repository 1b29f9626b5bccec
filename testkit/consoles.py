"""A console in a process of its own, and a stand-in for nvidia-smi."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
from urllib.parse import urlsplit

from roboshard.train.runs.folder import is_locked
from testkit.support import command

TWO_GPUS = """
echo '0, GPU-aaaa, NVIDIA H100 80GB HBM3, 61440, 81559, 97, 71'
echo '1, GPU-bbbb, NVIDIA H100 80GB HBM3, 4, 81559, 0, 33'
echo '2, GPU-cccc, NVIDIA GB10, [N/A], [N/A], [Not Supported], 40'
"""
BROKEN_DRIVER = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
NO_GPU = "echo 'No devices were found'; exit 6"


class Console:
    def __init__(self, url, programs):
        assert url.startswith("http://127.0.0.1:"), "the console did not start"
        self.url, self._programs = url, programs
        self.address, self.token = urlsplit(url).netloc, url.partition("token=")[2]

    def ask(self, method, route, body=None, **headers):
        """The status and the answer. A header of None is left out."""
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"} | headers
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            path = route if route.startswith("/") else f"/api/{route}"
            connection.request(method, path, body and json.dumps(body), {k: v for k, v in headers.items() if v})
            answer = connection.getresponse()
            is_json = "json" in answer.getheader("content-type", "")
            return answer.status, json.load(answer) if is_json else answer.read().decode()

    def get(self, route):
        return self.send("GET", route)

    def send(self, method, route, body=None):
        status, answer = self.ask(method, route, body)
        assert status == 200, answer
        return answer

    def set_driver(self, script):
        (self._programs / "draft").write_text(f"#!/bin/sh\n{script}\n")
        (self._programs / "draft").chmod(0o755)
        (self._programs / "draft").replace(self._programs / "nvidia-smi")


@contextlib.contextmanager
def serve(stores, runs):
    (programs := runs.with_name("programs")).mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    arguments = command("console", "--stores", stores, "--runs", runs, "--port", 0)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            console = Console(process.stdout.readline().strip(), programs)
            console.set_driver(NO_GPU)
            console.get("parameters")
            yield console
        finally:
            process.terminate()


def end_runs(runs):
    """They outlive their console, as they should, and must not outlive a test."""
    for record in runs.glob("*/launch.json"):
        if is_locked(record.with_name("log.txt")):
            os.killpg(json.loads(record.read_text())["pid"], signal.SIGKILL)
