"""The loader on an object store: MinIO on loopback, 30 ms away."""

import contextlib
import math
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from unittest import mock

import boto3
import numpy as np
import psutil

from benchmarks.datasets import WORK, three_cameras, tiled
from benchmarks.measure import Result, epochs, in_turns, own_bytes, per_second, rate
from roboshard.loaders import ShardLoader
from roboshard.store.storage import open_storage
from testkit.support import free_port, is_listening, wait_until

BATCH = 64
_LINK, _LINK_REQUESTS = 200e6, 250  # a second
_KEYS = {"AWS_ACCESS_KEY_ID": "testkey", "AWS_SECRET_ACCESS_KEY": "testsecret", "AWS_REGION": "us-east-1"}
_MINIO = {"MINIO_ROOT_USER": "testkey", "MINIO_ROOT_PASSWORD": "testsecret"}
_MINIO |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")


@contextlib.contextmanager
def listening(port, *arguments, **variables):
    with subprocess.Popen(list(map(str, arguments)), env=os.environ | variables, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@contextlib.contextmanager
def minio(*stores):
    """Yields the port of a server whose bucket `bench` has these stores."""
    if not shutil.which("minio"):
        sys.exit("This benchmark needs `minio` on the PATH; conda-forge has it as minio-server.")
    port = free_port()
    with listening(
        port, "minio", "server", WORK / "minio", "--address", f"127.0.0.1:{port}", "--quiet", **_MINIO
    ) as url:
        keys = {"aws_access_key_id": "testkey", "aws_secret_access_key": "testsecret", "region_name": "us-east-1"}
        client = boto3.client("s3", endpoint_url=url, **keys)
        client.create_bucket(Bucket="bench")
        for path in (path for store in stores for path in store.rglob("*") if path.is_file()):
            with path.open("rb") as body:
                client.put_object(Bucket="bench", Key=str(path.relative_to(WORK)), Body=body)
        os.sync()
        yield port


@contextlib.contextmanager
def distant(upstream, bandwidth=math.inf, requests=math.inf):
    """Points the AWS variables at that server, behind a link with 30 ms of latency and these limits."""
    port, script = free_port(), Path(__file__).with_name("latency.py")
    with (
        listening(port, sys.executable, script, port, upstream, 0.03, bandwidth, requests) as address,
        mock.patch.dict(os.environ, _KEYS | {"AWS_ENDPOINT_URL": address, "ROBOSHARD_HOME": str(WORK / "mirror")}),
    ):
        yield


def download(data):
    """Fetch all shards at once, each in one request, and throw the bytes away."""
    client = open_storage(f"s3://bench/{data.store.name}").client

    def fetch(path):
        return sum(map(len, client.get(f"shards/{path.name}").stream(1 << 20)))

    with ThreadPoolExecutor(len(data.shards)) as pool:
        return sum(pool.map(fetch, data.shards)) / data.sample_bytes


def _long(data, remote=True):
    """The same shards as a version of a million steps, since a short epoch's ends would be much of the measure."""
    tag = tiled(data, 1_000_000, len(data.shards)).rpartition("@")[2]
    return f"s3://bench/{data.store.name}@{tag}" if remote else f"{data.store}@{tag}"


def steady(ref, batches, **options):
    """(samples a second, the stats, the peak memory) of so many batches, after 64 in which every lane has begun."""
    others = set(psutil.Process().children())
    before = own_bytes(psutil.Process())
    with ShardLoader(ref, BATCH, **options) as loader:
        stream = chain.from_iterable(repeat(loader))
        for _ in islice(stream, 64):
            pass
        first, start, memory = loader.stats(), time.perf_counter(), 0
        own = [psutil.Process(), *(set(psutil.Process().children()) - others)]
        for number, _ in enumerate(islice(stream, batches)):
            if number % 16 == 0:
                memory = max(memory, sum(map(own_bytes, own)) - before)
        seconds = time.perf_counter() - start
        stats = {key: value - first[key] for key, value in loader.stats().items()}
    return stats["samples"] / seconds, stats, memory


def _behind_a_link(raw, port):
    with distant(port, _LINK, _LINK_REQUESTS):
        for order, target in (("interleaved", 0.9), ("global", None)):
            speed = steady(_long(raw), 120, order=order)[0]
            share = speed * 3 * 224 * 224 * 3 / _LINK  # the pictures alone: what lies between them is of no use
            link = f"{_LINK / 1e6:.0f} MB/s and {_LINK_REQUESTS} requests/s"
            yield Result(f"raw behind a link, {order}", per_second(speed, raw.sample_bytes), link, share, target)


def _from_minio(data, order, limit, words, target):
    runs = []

    def ours():
        runs.append(steady(_long(data), 240, order=order))
        return runs[-1][0]

    speed, most = in_turns(3 if target else 1, ours, limit)
    what = f"{data.codec} from MinIO, {order}"
    yield Result(what, per_second(speed, data.sample_bytes), f"{words}: {most:,.0f}/s", speed / most, target)
    if order == "interleaved":
        requests = 1000 * sum(run[1]["requests"] for run in runs) / sum(run[1]["samples"] for run in runs)
        bound = 150 if data.codec == "raw" else 80
        yield Result(f"{what}: requests for 1,000 samples", "retries included", "", requests, None, bound, unit="")
        memory = max(run[2] for run in runs) / 1e6
        yield Result(f"{what}: a rank's memory", "read_ahead=1GB", "", memory, None, 1300, unit=" MB")


def _episodes_in_a_batch(ref, **options):
    with ShardLoader(ref, BATCH, **options) as loader:
        return np.mean([len(batch["episode_index"].unique()) for batch in islice(loader, 100)])


def remote():
    raw, jpeg = three_cameras(), three_cameras("jpeg")
    local_raw, local_jpeg = _long(raw, remote=False), _long(jpeg, remote=False)
    shuffled = _episodes_in_a_batch(local_raw)
    for options, target in (({"order": "interleaved"}, 0.95), ({"run_length": 8}, None)):
        found = _episodes_in_a_batch(local_raw, **options)
        yield Result(
            f"episodes in a batch, {options}", f"{found:.1f}", f"global: {shuffled:.1f}", found / shuffled, target
        )

    with minio(raw.store, jpeg.store) as port:
        yield from _behind_a_link(raw, port)
        with distant(port):
            whole_shards = partial(rate, partial(download, raw))
            for order, target in (("interleaved", 0.45), ("global", None)):
                yield from _from_minio(raw, order, whole_shards, "whole shards", target)
            for order, target in (("interleaved", 0.65), ("global", None)):
                yield from _from_minio(jpeg, order, lambda: steady(local_jpeg, 120)[0], "a local disk", target)

            with ShardLoader(f"s3://bench/{raw.store.name}", BATCH, order="global", cache_dir=WORK / "cache") as loader:
                epochs(loader)
                first = loader.stats()["requests"]
                speed = rate(partial(epochs, loader))
                later = loader.stats()["requests"] - first
            ours, theirs = per_second(speed, raw.sample_bytes), f"the first epoch: {first:,} requests"
            yield Result("a fully cached epoch", ours, theirs, later, at_most=0, unit=" requests")
