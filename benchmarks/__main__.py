"""python -m benchmarks [NAME ...]: prints a table, and fails if a target is missed."""

import logging
import shutil
import sys
from importlib import import_module

from benchmarks.datasets import DATA, WORK

BENCHMARKS = {
    "cold": "loading",
    "warm": "loading",
    "peers": "loading",
    "step": "loading",
    "build": "building",
    "memory": "memory",
    "scale": "scale",
    "remote": "remote",
    "ranges": "remote",
    "openx": "openx",
    "openx_memory": "openx",
    "latents": "openx",
    "planning": "planning",
    "appending": "planning",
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
    print("| what | roboshard | compared with | result | target | |\n|---|---|---|---|---|---|")
    missed = False
    try:
        for name in names or BENCHMARKS:
            for result in getattr(import_module(f"benchmarks.{BENCHMARKS[name]}"), name)():
                print(result, flush=True)
                missed |= not result.met
    finally:
        shutil.rmtree(WORK, ignore_errors=True)
    sys.exit(missed)


if __name__ == "__main__":
    main(sys.argv[1:])
