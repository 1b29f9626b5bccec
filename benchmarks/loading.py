"""The loader on a local disk."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import webdataset
from torch.utils.data import DataLoader

from benchmarks import peers as peer_environment
from benchmarks.datasets import DROID, WORK, built, two_cameras
from benchmarks.measure import Result, epochs, evict, in_turns, per_second, rate
from loaders import ShardLoader
from loaders.disk import huge_buffer

BATCH = 32


def read_through(paths, block):
    """Read files from start to end with O_DIRECT, into huge pages, which is the fastest way to."""
    buffer, total = huge_buffer(block)[:block], 0
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        while count := os.readv(descriptor, [buffer]):
            total += count
            if count < block:
                break
        os.close(descriptor)
    return total


def cold():
    data = two_cameras()
    evict(data.shards)

    def sequential(readers, block):
        def work():
            with ThreadPoolExecutor(readers) as pool:
                return sum(pool.map(read_through, [data.shards[n::readers] for n in range(readers)], [block] * readers))

        return lambda: rate(work)

    with ShardLoader(data.ref, BATCH, direct_io=True) as loader:
        epochs(loader)
        ways = [sequential(1, 1 << 20), sequential(1, 4 << 20), sequential(1, 16 << 20)]
        ours, *theirs = in_turns(9, lambda: rate(lambda: epochs(loader)), *ways)
    speed = ours * data.sample_bytes
    yield Result(
        f"cold, shuffled, O_DIRECT, {data.bytes / 1e9:.1f} GB",
        f"{per_second(ours, data.sample_bytes)}, {speed / 1e9:.2f} GB/s",
        f"sequential O_DIRECT: {max(theirs) / 1e9:.2f} GB/s",
        speed / max(theirs),
        at_least=0.85,
    )


def stock_webdataset(urls, workers):
    """The recipe of docs/webdataset.md, with a smaller buffer, which only makes it faster."""
    dataset = webdataset.WebDataset(list(map(str, urls)), shardshuffle=len(urls), empty_check=False)
    dataset = dataset.shuffle(200).decode().batched(BATCH)
    loader = DataLoader(dataset, batch_size=None, num_workers=workers, persistent_workers=workers > 0)
    return lambda: rate(lambda: sum(len(batch["__key__"]) for batch in loader))


def warm():
    data = two_cameras()
    with ShardLoader(data.ref, BATCH) as loader:
        epochs(loader)
        stock = [stock_webdataset(data.shards, workers) for workers in (0, 2)]
        ours, *theirs = in_turns(3, lambda: rate(lambda: epochs(loader, 4)), *stock)
    best = max(theirs)
    yield Result("warm", per_second(ours, data.sample_bytes), f"webdataset: {best:,.0f}/s", ours / best, at_least=15)


def peers():
    raw, jpeg, zstd = (built(DROID, codec=codec) for codec in ("raw", "jpeg", "zstd"))
    lance_root, script, cache = WORK / "lance", peer_environment.FOLDER / "rate.py", WORK / "hub"
    peer_environment.run("-m", "lerobot_lancedb.convert", "--root", DROID, "--out", lance_root, cache=cache)

    def ours(data, count):
        with ShardLoader(data.ref, BATCH) as loader:
            epochs(loader)
            return in_turns(5, lambda: rate(lambda: epochs(loader, count)))[0]

    def theirs(name, root):
        speed = float(peer_environment.run(script, name.lower(), root, 15, cache=cache))
        size = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
        return speed, f"{name}: {per_second(speed, size / raw.samples)}"

    lerobot = theirs("LeRobot", DROID)
    speeds = {raw: ours(raw, 8), jpeg: ours(jpeg, 1), zstd: ours(zstd, 1)}
    lance = theirs("Lance", lance_root)
    rows = (("raw", raw, lerobot, 100), ("raw", raw, lance, 40), ("jpeg", jpeg, lance, 5), ("zstd", zstd, lance, None))
    for codec, data, (speed, words), target in rows:
        what = f"warm, droid-layout-v30, {codec}"
        yield Result(what, per_second(speeds[data], data.sample_bytes), words, speeds[data] / speed, at_least=target)


def step():
    def spin(count):
        total = 0
        for number in range(count):
            total += number * number

    def seconds_a_step(batches):
        start = time.perf_counter()
        for _ in islice(batches, 20):
            spin(work)
        return (time.perf_counter() - start) / 20

    work = 100_000
    for _ in range(2):
        work = round(work * 0.02 / seconds_a_step(range(20)))
    data = two_cameras()
    with ShardLoader(data.ref, BATCH) as loader:
        epochs(loader)
        stream = (batch for _ in range(100) for batch in loader)
        fed, alone = in_turns(25, lambda: seconds_a_step(stream), lambda: seconds_a_step(range(20)))
    ours = f"{fed * 1e3:.2f} ms, {BATCH} samples at {data.sample_bytes / 1e3:.0f} kB"
    yield Result("a pure-Python training step", ours, f"no loader: {alone * 1e3:.2f} ms", fed / alone, at_most=1.03)
