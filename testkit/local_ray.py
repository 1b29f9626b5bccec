"""Throwaway Ray clusters that stay on loopback."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from testkit.support import ENVIRONMENT, ROOT, free_port, wait_until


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
def head(**variables):
    """Start a head in the checkout, with these variables on the cluster. Yields the environment for its clients."""
    with private_environment() as environment:
        port, dashboard, log = free_port(), free_port(), Path(environment["HOME"], "head.log")
        arguments = (
            "ray start --head --block --disable-usage-stats --object-store-memory 200000000 --num-cpus 2 "
            f"--node-ip-address 127.0.0.1 --port {port} --dashboard-host 127.0.0.1 --dashboard-port {dashboard}"
        )
        with log.open("w") as output:
            process = subprocess.Popen(
                arguments.split(), env=environment | variables, cwd=ROOT, stdout=output, stderr=output
            )
        try:
            wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 120)
            assert process.poll() is None, log.read_text()
            addresses = {"RAY_ADDRESS": f"127.0.0.1:{port}", "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}
            yield environment | addresses
        finally:
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            for member in (process, *family):  # a polite end takes half a minute
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


_NODES = """
import os, sys, time
from ray._raylet import GcsClient
from ray.cluster_utils import Cluster
from ray.core.generated import autoscaler_pb2

answers = open(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
small = {"object_store_memory": 100_000_000}
quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False, "_system_config": quick, **small})
added = []
try:
    print(cluster.address, file=answers)
    for order in sys.stdin:
        if order.strip() == "preempt":
            deadline = int(1000 * time.time()) + 2000
            notice = (added[-1].node_id, autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION, "", deadline)
            assert GcsClient(address=cluster.address).drain_node(*notice)[0]
            time.sleep(2)
        if order.strip() in ("kill", "preempt"):
            cluster.remove_node(added.pop(), allow_graceful=False)
        else:
            added.append(cluster.add_node(num_cpus=2, num_gpus=int("GPU" in order), **small))
        print("done", file=answers)
finally:
    cluster.shutdown()
"""


@contextlib.contextmanager
def nodes():
    """A head of one CPU. Yields its clients' environment, and a function that takes an order.

    "add" adds a node, "add GPU" one that claims to have a GPU, and "kill" ends the newest. "preempt" does so
    after a notice.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with (
        private_environment() as environment,
        subprocess.Popen([sys.executable, "-c", _NODES], env=environment, cwd=ROOT, **pipes) as process,
    ):

        def order(what):
            print(what, file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"

        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:"), address
        yield environment | {"RAY_ADDRESS": address}, order
