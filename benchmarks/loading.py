"""The loader on a local disk."""

import mmap
import os
import statistics
from functools import cache, partial
from pathlib import Path

import webdataset
from torch.utils.data import DataLoader

from benchmarks.datasets import DROID, WORK, built, three_cameras
from benchmarks.measure import Result, epochs, evict, in_turns, per_second, rate
from roboshard.loaders import ShardLoader
from roboshard.loaders.integrations.lerobot_folder.pointer import FolderOptions
from roboshard.loaders.integrations.lerobot_folder.writer import write_folder
from roboshard.store import load_version
from testkit import peers as peer_environment

BATCH = 32


def read_through(paths, buffer):
    """Read files from start to end with O_DIRECT."""
    total = 0
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        while count := os.readv(descriptor, [buffer]):
            total += count
            if count < len(buffer):
                break
        os.close(descriptor)
    return total


def cold():
    data = three_cameras()
    evict(data.shards)
    buffers = [mmap.mmap(-1, size) for size in (1 << 20, 4 << 20, 16 << 20)]
    with ShardLoader(data.ref, BATCH, direct_io=True) as loader:
        epochs(loader)
        ways = [partial(rate, partial(read_through, data.shards, buffer)) for buffer in buffers]
        ours, *theirs = in_turns(5, partial(rate, partial(epochs, loader)), *ways)
    speed = ours * data.sample_bytes
    yield Result(
        f"cold, shuffled, O_DIRECT, {data.bytes / 1e9:.1f} GB",
        f"{per_second(ours, data.sample_bytes)}, {speed / 1e9:.2f} GB/s",
        f"sequential O_DIRECT, as `dd` reads: {max(theirs) / 1e9:.2f} GB/s",
        speed / max(theirs),
        at_least=0.85,
    )


def stock_webdataset(urls, workers):
    """The recipe of docs/how-to/webdataset.md, with a smaller buffer, which only makes it faster."""
    dataset = webdataset.WebDataset(list(map(str, urls)), shardshuffle=len(urls), empty_check=False)
    dataset = dataset.shuffle(200).decode().batched(BATCH)
    loader = DataLoader(dataset, batch_size=None, num_workers=workers, persistent_workers=workers > 0)
    return lambda: rate(lambda: sum(len(batch["__key__"]) for batch in loader))


def warm():
    data = three_cameras()
    with ShardLoader(data.ref, BATCH) as loader:
        epochs(loader)
        stock = [stock_webdataset(data.shards, workers) for workers in (0, 2)]
        ours, *theirs = in_turns(3, lambda: rate(lambda: epochs(loader, 4)), *stock)
    best = max(theirs)
    yield Result("warm", per_second(ours, data.sample_bytes), f"webdataset: {best:,.0f}/s", ours / best, at_least=15)


def windows():
    data = three_cameras()
    with ShardLoader(data.ref, BATCH) as plain, ShardLoader(data.ref, BATCH, windows={"action": range(64)}) as windowed:
        without, with_it = (epochs(loader) and loader.stats()["requests"] for loader in (plain, windowed))
        theirs, ours = in_turns(9, *(partial(rate, partial(epochs, loader, 4)) for loader in (plain, windowed)))
    what = "warm, with a window of 64 actions"
    yield Result(what, f"{ours:,.0f} samples/s", f"without: {theirs:,.0f}", ours / theirs, at_least=0.9)
    yield Result(what, f"{with_it:,} requests an epoch", f"without: {without:,}", with_it / without, at_most=1)


@cache
def lance_root():
    peer_environment.run("-m", "lerobot_lancedb.convert", "--root", DROID, "--out", WORK / "lance", cache=WORK / "hub")
    return WORK / "lance"


def rate_in_lerobot(root, windows):
    return float(peer_environment.run(Path(__file__).with_name("peer_rate.py"), root, windows, cache=WORK / "hub"))


def in_lerobot():
    folder = WORK / "for-lerobot"
    write_folder(load_version(built(DROID, image_size="native").ref), folder, FolderOptions())
    for policy in ("act", "diffusion"):
        # Between the peers, since a shared machine's speed drifts.
        video, ours, lance = (rate_in_lerobot(root, policy) for root in (DROID, folder, lance_root()))
        what = f"in LeRobot's DataLoader, {policy}'s windows, 180x320"
        for name, theirs, target in (("LeRobot's video", video, 15), ("Lance", lance, 5)):
            yield Result(what, f"{ours:,.0f} samples/s", f"{name}: {theirs:,.0f}", ours / theirs, at_least=target)


def peers():
    raw, jpeg, zstd = (built(DROID, codec=codec) for codec in ("raw", "jpeg", "zstd"))

    def ours(data, count):
        with ShardLoader(data.ref, BATCH) as loader:
            epochs(loader)
            return [rate(lambda: epochs(loader, count)) for _ in range(3)]

    def theirs(name, root):
        speed = rate_in_lerobot(root, 16)
        size = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
        return speed, f"{name}: {per_second(speed, size / raw.samples)}"

    # Before, between and after the peers, which take a minute each, since a shared machine's speed drifts.
    turns, results = [], []
    for peer in (("LeRobot", DROID), ("Lance", lance_root()), None):
        turns.append({raw: ours(raw, 8), jpeg: ours(jpeg, 1), zstd: ours(zstd, 1)})
        results += [theirs(*peer)] if peer else []
    lerobot, lance = results
    speeds = {data: statistics.median(speed for turn in turns for speed in turn[data]) for data in turns[0]}
    rows = (("raw", raw, lerobot, 100), ("raw", raw, lance, 40), ("jpeg", jpeg, lance, 5), ("zstd", zstd, lance, None))
    for codec, data, (speed, words), target in rows:
        what = f"warm, droid-layout-v30, {codec}"
        yield Result(what, per_second(speeds[data], data.sample_bytes), words, speeds[data] / speed, at_least=target)
