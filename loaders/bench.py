"""`roboshard bench`: how fast the loader is on a user's own disk or bucket, and what limits it.

It runs the loader for some seconds, and then reads the same shards from start to end for as long. That sequential read
is the most that the storage can give, and the loader's speed is set against it and against its workers' CPU time.
"""

import argparse
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import chain, cycle, repeat
from typing import Any

import psutil

from roboshard import cli
from roboshard.cli.progress import format_bytes
from roboshard.config import settings
from roboshard.loaders.flags import add_loader_flags
from roboshard.loaders.io.fetcher import Fetcher, wants_direct_io
from roboshard.loaders.io.reads import Bytes, Read, ShardSet
from roboshard.loaders.loader import ShardLoader
from roboshard.loaders.options import OrderOptions, ReadOptions, ViewOptions
from roboshard.machine import cores
from roboshard.store import load_version
from roboshard.store.version import Version

_BLOCK_BYTES = 8 << 20  # in one request of the sequential read
_BLOCKS_IN_FLIGHT = 16
_SATURATED = 0.75  # a resource counts as the limit when this fraction of it is used

_FLAG_GROUPS = {
    "what a batch holds": ("split", "cameras", "depth", "image_size", "layer", "chunk", "history"),
    "how it is delivered": ("augment", "keys", "device"),
    "the order of samples": ("shuffle", "order", "run_length", "lanes", "samples_per_epoch"),
    "reading": ("num_workers", "read_ahead", "direct_io", "in_flight", "deadline", "cache_dir", "cache_limit"),
}


@dataclass(frozen=True)
class _LoaderMeasurement:
    """What the loader did. All but the first figure are of the time after its first batch."""

    first_batch_seconds: float
    seconds: float
    stats: dict[str, Any]  # by how much each figure of `ShardLoader.stats` grew
    workers: int
    busy_cores: float  # the workers' CPU seconds for each second


def _cpu_seconds(processes: set[psutil.Process]) -> float:
    times = [process.cpu_times() for process in processes]
    return sum(each.user + each.system for each in times)


def _measure_loader(loader: ShardLoader, seconds: float) -> _LoaderMeasurement:
    earlier_children = set(psutil.Process().children())
    batches = chain.from_iterable(repeat(loader))  # epoch after epoch
    asked_at = time.perf_counter()
    next(batches)  # which starts the workers
    workers = set(psutil.Process().children()) - earlier_children

    cpu_at_start = _cpu_seconds(workers)
    stats_at_start: dict[str, Any] = dict(loader.stats())
    start = time.perf_counter()
    for _ in batches:
        if time.perf_counter() - start >= seconds:
            break
    cpu_seconds = _cpu_seconds(workers) - cpu_at_start
    stats_at_end: dict[str, Any] = dict(loader.stats())
    elapsed = time.perf_counter() - start

    return _LoaderMeasurement(
        first_batch_seconds=start - asked_at,
        seconds=elapsed,
        stats={key: value - stats_at_start[key] for key, value in stats_at_end.items()},
        workers=len(workers),
        busy_cores=cpu_seconds / elapsed,
    )


def _sequential_blocks(version: Version, layer: str | None) -> Iterator[Read]:
    """Requests that cover the shards from start to end, over and over."""
    latent_shards = version.layer(layer).shards if layer else ()
    for shard in cycle([*latent_shards, *version.manifest.shards]):
        for start in range(0, shard.size, _BLOCK_BYTES):
            stop = min(start + _BLOCK_BYTES, shard.size)
            yield Read(ShardSet(version.storage, ()), shard.path, start, stop, in_place=False)


def _measure_sequential_read(version: Version, layer: str | None, options: ReadOptions, seconds: float) -> float:
    """The bytes per second of reading the shards in order, with nothing cached, checked or decoded."""
    fetcher = Fetcher([version], replace(options, cache_dir=None, cache_limit=None))
    in_flight: deque[Future[Bytes]] = deque()
    total_bytes = 0
    start = time.perf_counter()
    for read in _sequential_blocks(version, layer):
        in_flight.append(fetcher.fetch(read, read.start, read.stop))
        if len(in_flight) == _BLOCKS_IN_FLIGHT:
            total_bytes += len(in_flight.popleft().result())
        if time.perf_counter() - start >= seconds:
            break
    total_bytes += sum(len(block.result()) for block in in_flight)
    return total_bytes / (time.perf_counter() - start)


def _name_the_limit(measured: _LoaderMeasurement, fraction_of_sequential: float, order: str | None) -> str:
    if measured.busy_cores >= _SATURATED * cores():
        return f"the processor: the workers kept {measured.busy_cores:.1f} of its {cores()} cores busy."
    if measured.busy_cores >= _SATURATED * measured.workers:
        return f"the workers, which were busy while other cores were not. Raise --num-workers from {measured.workers}."
    if fraction_of_sequential >= _SATURATED:
        return "the storage's bandwidth. Fewer cameras, a JPEG store or a cache would need less of it."
    advice = "Try a larger --read-ahead or --in-flight." if order == "interleaved" else "Try --order interleaved."
    return f"neither the workers nor the bandwidth, so most likely the rate or latency of requests. {advice}"


def _print_results(
    measured: _LoaderMeasurement, sequential_speed: float, used_page_cache: bool, order: str | None
) -> None:
    stats = measured.stats
    seconds = measured.seconds
    speed = stats["bytes"] / seconds
    fraction = speed / sequential_speed
    requests_per_thousand = 1000 * stats["requests"] / stats["samples"]
    caveat = ", through the page cache" if used_page_cache else ""
    lines = {
        "first batch": f"after {measured.first_batch_seconds:.2f} s; the rest is of the {seconds:.1f} s that followed",
        "samples": f"{stats['samples']:,}, {stats['samples'] / seconds:,.0f} a second",
        "bytes": f"{format_bytes(stats['bytes'])}, {format_bytes(speed)} a second",
        "requests": f"{stats['requests']:,}, {requests_per_thousand:,.0f} for 1,000 samples",
        "retries": f"{stats['retries']:,}",
        "cache hits": f"{stats['cache_hits']:,}",
        "waited": f"{stats['wait_seconds']:.1f} s",
        "sequential": f"{format_bytes(sequential_speed)} a second{caveat}; the loader read {fraction:.0%} of that",
        "limit": _name_the_limit(measured, fraction, order),
    }
    for label, text in lines.items():
        cli.show(f"{label:<13}{text}")


def _declare(parser: argparse.ArgumentParser) -> None:
    cli.add_ref_argument(parser, "The version to read")
    parser.add_argument("--batch-size", default=64, metavar="N", help="The samples in a batch.")
    parser.add_argument("--seconds", default=10, metavar="N", help="How long each of the two measurements runs.")
    for title, names in _FLAG_GROUPS.items():
        add_loader_flags(parser.add_argument_group(title), names)


def _run(arguments: argparse.Namespace) -> None:
    options = {key: value for key, value in vars(arguments).items() if value is not None}
    seconds = settings.real(0.01, 3600)("--seconds", options.pop("seconds"))
    # The loader parses these too, but its errors would name Python arguments and not flags.
    order_options = settings.parse(OrderOptions, options, settings.flag)
    view_options = settings.parse(ViewOptions, options, settings.flag)
    read_options = settings.parse(ReadOptions, options, settings.flag)
    version = load_version(options.pop("ref"))

    direct_io = wants_direct_io([version], read_options)  # decided once, so that both measurements read alike
    options["direct_io"] = direct_io
    options["framework"] = "torch" if "device" in options else "numpy"
    options["world_size"] = 1
    with ShardLoader(str(version), **options) as loader:
        measured = _measure_loader(loader, seconds)
    read_options = replace(read_options, direct_io=direct_io)
    sequential_speed = _measure_sequential_read(version, view_options.layer, read_options, seconds)

    used_page_cache = version.storage.is_local and not direct_io
    _print_results(measured, sequential_speed, used_page_cache, order_options.order)


BENCH = cli.Command(
    usage="REF [FLAG...]",
    description="""
        Measure how fast the loader reads a version, compare that with a plain sequential read of its shards, and say
        what limits the loader.
    """,
    examples=[
        cli.Example("Measure a disk, bypassing the page cache.", "stores/arm --direct-io true"),
        cli.Example("Measure a bucket, with augmentation.", "s3://lab/arm --order interleaved --augment"),
    ],
    declare=_declare,
    run=_run,
)
