"""Building and reading stores in tests."""

import io
import json
import os
import pickle
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from roboshard import pipeline
from roboshard.loaders import ShardLoader
from roboshard.store import load_version
from testkit import peers
from testkit.recordings import shown

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared/data"
LEROBOT = SHARED / "lerobot"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real test data, ../shared/data, is absent")
needs_lerobot = pytest.mark.skipif(not peers.installed(), reason="LeRobot is not installed; `make peers` installs it")
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

# Building needs newer libraries than `make test-oldest` has, so there stores come from the usual environment.
BUILD_PYTHON = os.environ.get("BUILD_PYTHON")
_BUILD = """
import pickle, sys, roboshard
source, store, options = pickle.load(sys.stdin.buffer)
try:
    result = roboshard.build(source, store, **options)
except roboshard.RoboshardError as error:
    result = error
pickle.dump(result, sys.stdout.buffer)
"""


def build(source, store, **options):
    options = {"workers": 1, "image_size": "native", "progress": False} | options
    if BUILD_PYTHON is None:
        return pipeline.build(source, store, **options)
    request, environment = pickle.dumps((source, store, options)), os.environ | {"PYTHONPATH": str(ROOT)}
    result = pickle.loads(subprocess.check_output([BUILD_PYTHON, "-c", _BUILD], input=request, env=environment))
    if isinstance(result, Exception):
        raise result
    return result


def command(*arguments):
    return [sys.executable, "-m", "roboshard", *map(str, arguments)]


def python(code, *arguments, **options):
    """What a program prints."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def shard_paths(ref, split=None):
    version = load_version(ref)
    return [Path(version.storage.url(s.path)) for s in version.manifest.shards if split in (None, s.split)]


def tar_samples(ref):
    """Every sample of a raw store by (episode, frame), read with tarfile and NumPy alone."""
    samples = {}
    for path in shard_paths(ref):
        with tarfile.open(path) as tar:
            for member in tar:
                key, name = member.name.split(".", 1)
                data = tar.extractfile(member).read()
                value = json.loads(data) if name == "json" else np.load(io.BytesIO(data))
                samples.setdefault(key, {})[name.removesuffix(".npy")] = value
    return dict(sorted(((s["json"]["episode_index"], s["json"]["frame_index"]), s) for s in samples.values()))


def assert_right(ref, recording, *episodes):
    """The store holds exactly these episodes, and each step has its own pictures, numbers and instruction."""
    samples = list(tar_samples(ref).values())
    rows = recording.rows(*episodes)
    assert [int(sample["raw_action"][0]) for sample in samples] == rows
    for row, sample in zip(rows, samples, strict=True):
        assert (sample["raw_action"] == recording.action[row]).all()
        assert (sample["raw_state"] == recording.state[row]).all()
        assert sample["json"]["instruction"] == recording.instructions[row]
        for camera, name in enumerate(recording.cameras):
            assert shown(sample[f"image.{name}"]) == (row, camera)


def joined(batches):
    """Batches as one, in NumPy."""
    batches = list(batches)
    return {key: np.concatenate([np.asarray(batch[key]) for batch in batches]) for key in batches[0]}


def read_all(ref, batch_size=16, **options):
    with ShardLoader(ref, batch_size, **{"split": "all", "shuffle": False, "num_workers": 1} | options) as loader:
        return joined(loader)


def rows_of(batches):
    return [int(row) for batch in batches for row in batch["raw_action"][batch["sample_mask"], 0]]


def assert_same(first, second):
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key)


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def wait_until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "timed out"
        time.sleep(0.005)
    return result


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def metrics(run, *keys):
    """The lines of a run's metrics.jsonl, whole or as tuples of these keys."""
    rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return [tuple(map(row.get, keys)) for row in rows] if keys else rows


def workers():
    """The processes that this one's loaders have started."""
    return [child for child in psutil.Process().children() if "loaders.workers.worker" in " ".join(child.cmdline())]
