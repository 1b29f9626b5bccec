"""Planning very many episodes, adding a few, and listing them."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.datasets import G1, WORK, write_parquet
from benchmarks.measure import Result, in_turns
from roboshard.pipeline.concatenate import concatenate_versions
from roboshard.store import load_version
from roboshard.store.marks import Marks
from testkit import consoles
from testkit.recordings import FPS, write_video
from testkit.support import build, command

CAMERAS = [f"observation.images.{name}" for name in ("left", "right", "wrist")]
_IN_A_FILE = 1000  # episodes

_DRIVER = """
import resource, sys, roboshard
roboshard.build(sys.argv[1], sys.argv[2], dry_run=True, progress=False)
print(next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024)
"""


def many(episodes, steps):
    """LeRobot v3 with three cameras, 8 action and 8 state values, and an instruction for every two episodes."""
    root, chance = WORK / f"many-{episodes}-{steps}", np.random.default_rng(0)
    if not (video := WORK / f"many-{steps}.mp4").exists():
        write_video(video, np.arange(_IN_A_FILE * steps) % 10_000, 0, options={"preset": "ultrafast", "g": "10"})
    for file, first in enumerate(range(0, episodes, _IN_A_FILE)):
        owners = np.arange(first, min(first + _IN_A_FILE, episodes)).repeat(steps)
        frames = np.arange(len(owners)) % steps
        columns = {"episode_index": owners, "frame_index": frames, "task_index": owners // 2, "timestamp": frames / FPS}
        for name in ("action", "observation.state"):
            values = chance.random(8 * _IN_A_FILE * steps, np.float32)[: 8 * len(owners)]
            columns[name] = pa.FixedSizeListArray.from_arrays(values, 8).cast(pa.list_(pa.float32()))
        write_parquet(pa.table(columns), root / f"data/chunk-000/file-{file:03d}.parquet")
        for camera in CAMERAS:
            (root / f"videos/{camera}/chunk-000").mkdir(parents=True, exist_ok=True)
            os.link(video, root / f"videos/{camera}/chunk-000/file-{file:03d}.mp4")
    numbers = np.arange(episodes)
    place, start = {"chunk_index": 0 * numbers, "file_index": numbers // _IN_A_FILE}, numbers % _IN_A_FILE * steps / FPS
    clip = place | {"from_timestamp": start, "to_timestamp": start + steps / FPS}
    records = {"episode_index": numbers, "length": np.full(episodes, steps)} | {f"data/{k}": place[k] for k in place}
    records |= {f"videos/{camera}/{key}": values for camera in CAMERAS for key, values in clip.items()}
    write_parquet(pa.table(records), root / "meta/episodes/chunk-000/file-000.parquet")
    tasks = range(episodes // 2 + 1)
    texts = [f"put the thing number {task} into the drawer" for task in tasks]
    write_parquet(pa.table({"task_index": tasks, "task": texts}), root / "meta/tasks.parquet")
    features = {camera: {"dtype": "video", "shape": [32, 64, 3]} for camera in CAMERAS}
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": "v3.0", "fps": FPS, "features": features}))
    return root


def planning():
    peaks, steps = {}, 100

    def timed(episodes):
        source = many(episodes, steps)

        def plan():
            start = time.perf_counter()
            peaks[episodes] = int(subprocess.check_output([sys.executable, "-c", _DRIVER, source, WORK / "planned"]))
            return time.perf_counter() - start

        return plan

    few, most = in_turns(3, timed(10_000), timed(100_000))
    what = f"planning 100,000 episodes of {steps} steps"
    yield Result(what, "the whole dry run", "", most, at_most=60, unit=" s")
    yield Result(what, "the driver's peak", "", peaks[100_000] / 1e6, at_most=2000, unit=" MB")
    yield Result(what, f"{most:.1f} s", f"10,000 episodes: {few:.1f} s", most / few, at_most=11)


def appending():
    store, options = WORK / "appended", {"image_size": 16, "workers": None, "cameras": "wrist"}
    source = many(6464, 10)
    before = build(source, store, episodes="0:6400", **options)
    version = load_version(after := build(source, store, stats_from=before, **options))
    owners = version.episodes["number"][version.index.span(0, version.samples)["episode"]]
    known = {shard.sha256 for shard in load_version(before).manifest.shards}
    new = np.array([shard.sha256 not in known for shard in version.manifest.shards])
    blocks = len(np.unique(owners[new[version.index.span(0, version.samples)["shard"]]] // 64))
    written = f"{after.shards_written} shards written, {after.shards_reused} reused"
    yield Result("blocks rewritten for 1% more than 6,400 episodes", written, "", blocks, at_most=1, unit="")


def nightly():
    """Days of g1-v30, whose numbers differ a little from day to day."""

    def day(number):
        folder = WORK / f"days/{number:03d}"
        shutil.copytree(G1, folder, copy_function=os.symlink)
        for path in folder.glob("data/*/*.parquet"):
            rows = pq.read_table(path).to_pylist()
            path.unlink()
            pq.write_table(
                pa.Table.from_pylist(
                    [row | {"action": [value + number / 1000 for value in row["action"]]} for row in rows]
                ),
                path,
            )
        return folder

    days, store = [day(number) for number in range(101)], WORK / "hundred"
    base = load_version(build(days[:100], store, image_size=224, codec="jpeg", workers=None))
    alone = load_version(build(days[100], WORK / "day", image_size=224, codec="jpeg", workers=None))

    def timed(*arguments):
        start = time.perf_counter()
        subprocess.run(command("build", *arguments), check=True, capture_output=True)
        return time.perf_counter() - start

    def append():
        seconds = timed(days[100], store, "--append-to", base, "--renumber", "--tag", "next")
        for undo in (("remove", f"{store}@next", "--force"), ("gc", store, "--delete")):
            subprocess.run(command(*undo), check=True, capture_output=True)
        return seconds

    def by_itself():
        shutil.rmtree(WORK / "alone", ignore_errors=True)
        return timed(days[100], WORK / "alone", "--codec", "jpeg")

    def tables():
        start = time.perf_counter()
        concatenate_versions(load_version(base), alone)
        return time.perf_counter() - start

    ours, building, rewriting = in_turns(5, append, by_itself, tables)
    theirs = f"{building:.2f} s for that day alone, and {rewriting:.2f} s for the tables"
    what = f"appending a day of {alone.samples:,} steps to 100 of them"
    yield Result(what, f"{ours:.2f} s", theirs, (ours - rewriting) / building, at_most=1.5)


def console():
    built = build(many(100_000, 4), WORK / "listed/many", cameras="none", workers=None)
    version = load_version(built)
    Marks().marking(version, range(0, 100000, 2), "approved").save(version.storage)
    episodes = f"stores/many/{built.id}/episodes"
    with consoles.serve(WORK / "listed", WORK / "runs") as server:
        start = time.perf_counter()
        server.get("stores/many"), server.get(episodes)
        first, start = time.perf_counter() - start, time.perf_counter()
        assert len(server.get(f"{episodes}?mark=unmarked&offset=49975")["episodes"]) == 25
        last = time.perf_counter() - start
    yield Result(
        "console: a store of 100,000 episodes, half marked", "its first opening", "", first, at_most=1, unit=" s"
    )
    yield Result("the same", "the last page of a filter", "", last, at_most=1, unit=" s")
