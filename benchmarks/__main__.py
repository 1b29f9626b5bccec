"""python -m benchmarks [NAME ...]: prints a table, and fails if a target is missed."""

import logging
import shutil
import sys
from importlib import import_module

from benchmarks.datasets import DATA, WORK
from benchmarks.measure import print_table

BENCHMARKS = {
    "cold": "loading",
    "warm": "loading",
    "windows": "loading",
    "peers": "loading",
    "in_lerobot": "loading",
    "bare": "released",
    "processed": "released",
    "codecs": "fidelity",
    "policies": "fidelity",
    "build": "building",
    "memory": "memory",
    "scale": "scale",
    "remote": "remote",
    "first_pass": "first_pass",
    "refusals": "refusals",
    "openx": "openx",
    "openx_memory": "openx",
    "latents": "openx",
    "planning": "planning",
    "appending": "planning",
    "nightly": "planning",
    "console": "planning",
    "soak": "soak",
    "closed_loop": "closed_loop",
    "real_data": "training",
    "lerobot_train": "training",
    "control": "reinforcement",
    "game": "reinforcement",
    "fine_tuning": "reinforcement",
}


def main(names):
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"There is no benchmark {unknown.pop()!r}. Choose from: {', '.join(BENCHMARKS)}.")
    if not DATA.is_dir():
        sys.exit(f"The benchmarks need g1-v30 and droid-layout-v30 in {DATA}. Set BENCH_DATA if they are elsewhere.")
    logging.getLogger("roboshard").setLevel(logging.ERROR)
    shutil.rmtree(WORK, ignore_errors=True)
    chosen = (getattr(import_module(f"benchmarks.{BENCHMARKS[name]}"), name) for name in names or BENCHMARKS)
    try:
        met = print_table(result for benchmark in chosen for result in benchmark())
    finally:
        shutil.rmtree(WORK, ignore_errors=True)
    sys.exit(not met)


if __name__ == "__main__":
    main(sys.argv[1:])
