"""Throwaway Ray clusters that stay on loopback."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support import ENVIRONMENT, ROOT, free_port, wait_until


@contextlib.contextmanager
def private_environment():
    """The variables under which a Ray head contacts nothing outside this machine."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short, since sockets are made in it
        # A head that finds this file in HOME does not look for a cloud provider's metadata service.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = os.environ | ENVIRONMENT
        environment |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}/unused",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_GRAFANA_HOST": "DISABLED",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        subprocess.run(["ray", "get-auth-token", "--generate"], env=environment, capture_output=True, check=True)
        yield environment


@contextlib.contextmanager
def _started(flags, environment):
    """Yields the process of `ray start`."""
    common = "ray start --block --disable-usage-stats --object-store-memory 200000000 --node-ip-address 127.0.0.1"
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        process = psutil.Popen(f"{common} {flags}".split(), env=environment, cwd=ROOT, stdout=output, stderr=output)
        try:
            wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 120)
            assert process.poll() is None, log.read_text()
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait()


@contextlib.contextmanager
def head(cpus=2, **variables):
    """Start a head in the checkout, with these variables on the cluster. Yields the environment for its clients."""
    with private_environment() as environment:
        port, dashboard = free_port(), free_port()
        flags = f"--head --num-cpus {cpus} --port {port} --dashboard-host 127.0.0.1 --dashboard-port {dashboard}"
        with _started(flags, environment | variables):
            addresses = {"RAY_ADDRESS": f"127.0.0.1:{port}", "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}
            yield environment | addresses


def node(environment):
    """One more node, in the cluster that `head` gave this environment for."""
    ports = f"--dashboard-agent-listen-port {free_port()} --min-worker-port 0 --max-worker-port 0"
    return _started(f"--address {environment['RAY_ADDRESS']} --num-cpus 2 {ports}", environment)
