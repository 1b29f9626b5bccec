"""Harms many builds at random moments, in a folder and on S3, and counts what goes wrong."""

import sys
from collections import Counter

from benchmarks.datasets import WORK
from benchmarks.measure import Result
from testkit import local_ray
from testkit.soak import on_a_small_disk, opened, repeat


def soak():
    for location, remote in (("a folder", False), ("S3", True)):
        with opened(WORK / f"soak-{remote}", remote, seed=remote) as run:
            hits = Counter(drivers=repeat(25, run.kill_driver), workers=repeat(18, run.kill_worker))
            with local_ray.nodes() as cluster:
                hits["Ray nodes"] = repeat(7, run.kill_node, *cluster)
            races = repeat(8, run.race_gc)
        disks, reads, failures = on_a_small_disk(WORK / f"disk-{remote}", remote, 5)
        failures = run.failures + failures
        for failure in failures:
            print(failure, file=sys.stderr)
        killed = ", ".join(f"{count} {victims}" for victims, count in hits.items())
        yield Result(f"kills, in {location}", killed, "", hits.total(), at_least=50, unit="")
        others = f"also {races} races and {disks} full disks; {run.reads + reads:,} older samples read"
        yield Result(f"wrong ids, litter and errors, in {location}", others, "", len(failures), at_most=0, unit="")
