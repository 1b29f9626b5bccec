"""ShardLoader on a local store."""

import errno
import json
import os
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from roboshard import ConfigError, DamagedError, RoboshardError, StoreError
from roboshard.loaders import ShardDataset, ShardLoader
from roboshard.store import load_version
from testkit.recordings import shown_in
from testkit.support import (
    assert_same,
    build,
    flip_byte,
    has_ended,
    joined,
    python,
    read_all,
    rows_of,
    shard_paths,
    tar_samples,
    wait_until,
    workers,
)


def test_a_batch_has_the_documented_keys(arm):
    with ShardLoader(arm, batch_size=8) as loader:
        batch = next(iter(loader))
    assert {key: (value.dtype, tuple(value.shape)) for key, value in batch.items() if torch.is_tensor(value)} == {
        "image": (torch.uint8, (8, 2, 3, 32, 64)),
        "image_mask": (torch.bool, (8, 2)),
        **dict.fromkeys(("state", "raw_state"), (torch.float32, (8, 3))),
        "state_mask": (torch.bool, (8, 3)),
        **dict.fromkeys(("action", "raw_action"), (torch.float32, (8, 5))),
        "action_mask": (torch.bool, (8, 5)),
        "action_chunk": (torch.float32, (8, 16, 5)),
        "action_is_pad": (torch.bool, (8, 16)),
        **dict.fromkeys(("episode_index", "frame_index", "dataset_index"), (torch.int64, (8,))),
        "sample_mask": (torch.bool, (8,)),
    }
    assert batch["dataset_name"] == ["arm"] * 8
    assert batch["image"].flatten(0, 1).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
@pytest.mark.parametrize("direct_io", [False, True])
@pytest.mark.parametrize(("shuffle", "batch_size"), [(True, 7), (False, 200), (True, 2000)])
def test_batches_hold_what_the_shards_do(arm, direct_io, shuffle, batch_size):
    data, samples = read_all(arm, batch_size, shuffle=shuffle, direct_io=direct_io, num_workers=2), tar_samples(arm)
    keys = list(zip(data["episode_index"], data["frame_index"], strict=True))
    assert (keys == list(samples)) != shuffle
    assert sorted(keys) == list(samples)
    for index, sample in enumerate(map(samples.get, keys)):
        assert np.array_equal(
            data["image"][index].transpose(0, 2, 3, 1), [sample["image.front"], sample["image.wrist"]]
        )
        assert data["instruction"][index] == sample["json"]["instruction"]
        assert np.array_equal(data["action"][index], sample["action_chunk"][0])
        for key in ("state", "raw_state", "raw_action", "action_chunk", "action_is_pad"):
            assert np.array_equal(data[key][index], sample[key])


@pytest.mark.slow
def test_direct_reads_of_pictures_that_are_not_whole_sectors(arm_recording, store):
    built = build(arm_recording, store, image_size="301x333")  # and batches that are worth huge pages
    assert_same(read_all(built, 64, direct_io=True, shuffle=True), read_all(built, 64, direct_io=False, shuffle=True))


@pytest.mark.parametrize("lacking", ["O_DIRECT", "sectors", "descriptors"])
def test_direct_reads_fall_back_on_what_the_system_has(arm, monkeypatch, lacking):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    expected, real_open, real_read = read_all(arm), os.open, os.preadv
    if lacking == "O_DIRECT":
        monkeypatch.setattr(os, "open", lambda path, flags: refuse() if flags & os.O_DIRECT else real_open(path, flags))
    elif lacking == "sectors":
        monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: refuse() if at % 4096 else real_read(fd, buffers, at))
    else:
        monkeypatch.setattr("resource.getrlimit", lambda _: (4, 4))
    with ShardDataset(arm, split="all", direct_io=True, framework="numpy") as dataset:
        assert np.array_equal([sample["image"] for sample in dataset.__getitems__(range(91))], expected["image"])


@pytest.mark.slow
def test_epochs_differ_and_depend_only_on_the_seed(arm, arm_recording, tmp_path):
    with ShardLoader(arm, 8) as loader:
        first, second = rows_of(loader), rows_of(loader)
        assert len(loader) == 10
    assert first != second
    assert sorted(first) == sorted(second) == arm_recording.rows(0, 1, 2, 4, 5)
    with ShardLoader(shutil.copytree(arm.store, tmp_path / "moved"), 5, drop_last=True) as loader:
        assert (rows_of(loader), rows_of(loader), len(loader)) == (first[:75], second[:75], 15)
    with ShardLoader(arm, 8, seed=1) as loader:
        assert rows_of(loader) != first
    with ShardLoader(arm, 8, split="val", shuffle=False) as loader:
        assert rows_of(loader) == arm_recording.rows(3)


@pytest.mark.slow
def test_a_loop_that_is_left_early_ends_its_epoch(arm):
    with ShardLoader(arm, 8) as whole, ShardLoader(arm, 8) as early:
        epochs = [rows_of(whole) for _ in range(4)]
        left = iter(early)
        assert rows_of(islice(left, 2)) == epochs[0][:16]
        assert rows_of(early) == epochs[1]
        with pytest.raises(RuntimeError, match="This iteration is over"):
            next(left)
        early.set_epoch(3)
        assert rows_of(early) == epochs[3]


@pytest.mark.slow
def test_a_state_counts_what_was_delivered_and_not_what_was_read_ahead(arm):
    with ShardLoader(arm, 8) as loader, ShardLoader(arm, 3) as resumed:
        rows_of(loader)
        batches = iter(loader)
        rows_of(islice(batches, 3))
        state = json.loads(json.dumps(loader.state_dict()))
        resumed.load_state_dict(state)
        resumed.set_epoch(1)
        assert rows_of(resumed) == rows_of(batches)
        assert resumed.state_dict() == loader.state_dict() == state | {"epoch": 2, "position": 0}
        assert rows_of(resumed) == rows_of(loader)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"seed": 1}, {}, "saved with seed 0, and this loader has 1"),
        ({"split": "val"}, {}, "split"),
        ({"run_length": 2}, {}, "run_length"),
        ({"episodes": "0:2"}, {}, "Other episodes or steps"),
        ({}, {"ids": ["0" * 64]}, "ids"),
        ({"order": "interleaved"}, {}, "saved with order global, and this loader has interleaved"),
        ({}, {"format": 3}, "has format 3"),
        ({}, {"position": 80}, "from 0 to 79"),
    ],
)
def test_a_state_of_another_order_is_refused(arm, options, change, message):
    with pytest.raises(ConfigError, match=message):
        ShardLoader(arm, 8, **options).load_state_dict(ShardLoader(arm, 8).state_dict() | change)


def test_a_batch_that_is_held_is_never_overwritten(arm):
    with ShardLoader(arm, 2) as loader:
        held = [(batch["image"][1, 1].numpy(), int(batch["raw_action"][1, 0])) for batch in islice(loader, 30)]
        for _ in range(2):
            rows_of(loader)
    assert [shown_in(image) for image, _ in held] == [(row, 1) for _, row in held]


@pytest.mark.slow
@pytest.mark.parametrize("direct_io", [False, True])
@pytest.mark.parametrize("damage", ["picture", "cut", "missing"])
def test_a_damaged_sample_names_its_shard(arm, store, direct_io, damage):
    shutil.copytree(arm.store, store)
    entry = load_version(store).index.span(40, 41)[0]
    path = shard_paths(store)[entry["shard"]]
    if damage == "picture":
        flip_byte(path, entry["offset"][1] + 645)
    elif damage == "cut":
        os.truncate(path, entry["offset"][1])
    else:
        path.unlink()
    with ShardLoader(store, 4, split="all", direct_io=direct_io, num_workers=1) as loader:
        rows = []
        with pytest.raises(DamagedError, match=path.name):
            for batch in loader:
                rows += rows_of([batch])
        shutil.copy(shard_paths(arm)[entry["shard"]], path)
        assert sorted(rows + rows_of(loader)) == list(range(91))


def test_damage_to_any_other_file_that_is_read_is_caught(arm, store):
    shutil.copytree(arm.store, store)
    manifest = load_version(store).manifest
    tables = (manifest.index, manifest.episodes, *map(manifest.tracks.get, ("state", "action", "instruction")))
    names = [f"objects/{blob.sha256}.npy" for table in tables for blob in (table.data, table.checksums)]
    for path in [
        store / name for name in (*names, f"objects/{manifest.instructions.sha256}.json", f"versions/{arm.id}.json")
    ]:
        flip_byte(path, -3)
        with pytest.raises(DamagedError, match=path.name):
            read_all(store)
        flip_byte(path, -3)


@pytest.mark.slow
def test_workers_end_on_close_and_a_dead_one_is_an_error(arm):
    before = workers()
    loader = ShardLoader(arm, 2, num_workers=2)
    batches = iter(loader)
    rows = rows_of(islice(batches, 2))
    own = [worker for worker in workers() if worker not in before]
    own[0].kill()
    with pytest.raises(RoboshardError, match="worker process of the loader ended with status -9"):
        for batch in batches:
            rows += rows_of([batch])
    assert len(set(rows + rows_of(loader))) == 79
    loader.close()
    assert (len(own), workers()) == (2, before)


TRAINER = """
import os, sys, time
from roboshard.loaders import ShardLoader
loader = ShardLoader(sys.argv[1], 4, framework="numpy", num_workers=2)
batch = next(iter(loader))
child = os.fork()  # as a DataLoader's workers would, it inherits the workers' sockets
if child:
    print(child, flush=True)
time.sleep(60)
"""


@pytest.mark.slow
def test_killing_the_trainer_leaves_no_process_or_shared_memory(arm):
    with psutil.Popen([sys.executable, "-c", TRAINER, arm.ref], stdout=subprocess.PIPE) as trainer:
        fork = psutil.Process(int(trainer.stdout.readline()))
        own = [child for child in trainer.children() if child.pid != fork.pid]
        maps = [
            area for process in (trainer, *own) for area in Path(f"/proc/{process.pid}/maps").read_text().split("\n")
        ]
        shared = {area.split(maxsplit=5)[-1] for area in maps if " rw-s " in area}
        trainer.kill()
    try:
        assert len(own) == 2
        wait_until(lambda: all(map(has_ended, own)), 10)
    finally:
        fork.kill()
    assert shared
    assert not any(map(os.path.exists, shared))


@pytest.mark.slow
def test_reading_imports_none_of_the_pipelines_libraries(arm):
    code = "import sys; from roboshard.loaders import *; list(ShardLoader(sys.argv[1], 64)); print(*sys.modules)"
    assert not {"ray", "av", "polars", "pyarrow", "roboshard.pipeline"} & set(python(code, arm.ref).split())


@pytest.mark.parametrize(
    ("suffix", "options", "error", "message"),
    [
        ("", {"shufle": True}, ConfigError, "Did you mean 'shuffle'"),
        ("", {"split": "test"}, ConfigError, "Choose from: train, val, all"),
        ("", {"batch_size": 0}, ConfigError, "batch_size must be"),
        ("", {"batch_size": 100, "drop_last": True}, ConfigError, "leaves nothing"),
        ("", {"lanes": 8}, ConfigError, "lanes needs order='interleaved'"),
        ("", {"read_ahead": "much"}, ConfigError, "read_ahead, in bytes or like"),
        ("", {"batch_size": 10**9, "world_size": 2, "rank": 0}, ConfigError, "A batch of 1,000,000,000 takes .* TB"),
        ("", {"world_size": 2}, ConfigError, "Pass rank="),
        ("", {"world_size": 2, "rank": 2}, ConfigError, "from 0 to 1"),
        ("", {"episodes": [3]}, ConfigError, "does not have in its train split"),
        ("-not", {}, StoreError, "There is no store at"),
        ("@lates", {}, StoreError, "Did you mean 'latest'"),
        ("@000000", {}, StoreError, "has no version 000000"),
    ],
)
def test_wrong_arguments(arm, suffix, options, error, message):
    with pytest.raises(error, match=message):
        ShardLoader(arm.store + suffix, **{"batch_size": 4} | options)


@pytest.mark.slow
def test_numpy_batches_equal_torch_ones(arm):
    with ShardLoader(arm, 8, framework="numpy") as plain, ShardLoader(arm, 8, device="cpu") as tensors:
        batches = list(plain)
        assert all(isinstance(value, np.ndarray | list) for value in batches[0].values())
        assert_same(joined(batches), joined(tensors))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_batches_arrive_on_the_gpu(arm):
    with ShardLoader(arm, 8, device="cuda") as on_gpu, ShardLoader(arm, 8) as on_cpu:
        for there, here in zip(on_gpu, on_cpu, strict=True):
            assert (there["image"].is_cuda, there["image"].stride()) == (True, here["image"].stride())
            assert torch.equal(there["image"].cpu(), here["image"])
