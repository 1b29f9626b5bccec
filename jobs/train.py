#!/usr/bin/env python
"""Train on a Ray cluster: `ray job submit -- jobs/train.py REF --output DIR [--ranks N]`.

Every flag of `roboshard train` works. DIR must be on a file system that all nodes share.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # With its own folder on the path, this file would stand in for the package of the same name, here and in workers.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    from train.cluster import run_job

    run_job()
