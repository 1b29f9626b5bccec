"""How soon settings past a limit are refused, and how much memory one long episode takes."""

import json
import subprocess
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.datasets import WORK
from benchmarks.measure import Result
from testkit.oversized import CASES, fills_the_disk
from testkit.recordings import Recording
from testkit.support import command, python

_PEAK = """
import resource, sys, roboshard
roboshard.build(*sys.argv[1:], workers=1, val_ratio=0, chunk=1, progress=False)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def _one_long_episode(folder, steps=50_000, width=1000):
    """Returns the bytes of its numbers."""
    recording, chance = Recording(folder, (3,), version=2, cameras=()), np.random.default_rng(0)
    vectors = {
        name: pa.FixedSizeListArray.from_arrays(chance.standard_normal(steps * width, np.float32), width)
        for name in ("action", "observation.state")
    }
    zeros = np.zeros(steps, int)
    table = pa.table(vectors | {"episode_index": zeros, "frame_index": np.arange(steps), "task_index": zeros})
    pq.write_table(table, next(folder.glob("data/*/*")), use_dictionary=False)
    (folder / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": steps}))
    recording.edit_info(lambda info: [info["features"][name].update(shape=[width], names=None) for name in vectors])
    return 2 * 4 * steps * width


def refusals():
    recording, recipe = fills_the_disk(WORK / "long"), WORK / "recipe.yaml"
    seconds = {}
    for name, (text, message) in CASES.items():
        recipe.write_text(text)
        build = command("build", recording.root, WORK / "store", "--config", recipe)
        start = time.perf_counter()
        done = subprocess.run(["bash", "-c", 'ulimit -d 2000000; exec "$@"', "-", *build], capture_output=True)
        seconds[name] = time.perf_counter() - start
        assert message.encode() in done.stderr, done.stderr
    slowest = max(seconds, key=seconds.get)
    what = f"the slowest of {len(CASES)} refusals under a cap of 2 GB: {slowest}"
    yield Result(what, f"{seconds[slowest]:.1f} s", "5 s", seconds[slowest] / 5, at_most=1)

    numbers = _one_long_episode(WORK / "episode")
    peak = int(python(_PEAK, WORK / "episode", WORK / "episode-store"))
    yield Result(
        "memory for one long episode",
        f"{peak / 1e9:.2f} GB",
        f"{numbers / 1e6:.0f} MB of numbers",
        peak / numbers,
        at_most=4,
    )
