"""What runs in the workers, what they share, and the limits on their number and memory."""

import inspect
import os
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from roboshard import Augment, ConfigError, RoboshardError, ShardDataset, ShardLoader
from roboshard.config import settings
from roboshard.loaders import hints
from roboshard.loaders.batching.delivery import OutputOptions
from roboshard.loaders.options import OrderOptions, ReadOptions, ViewOptions
from roboshard.loaders.shared_memory import SharedArray, pickle_for_child
from testkit.recordings import Recording
from testkit.support import assert_same, build, joined, python, read_all, rows_of, workers


@pytest.mark.slow
def test_a_transform_sees_finished_samples_in_a_worker_and_its_results_are_collated(arm):
    def transform(sample):
        if sample["frame_index"] % 2:
            sample["image"] = 255 - sample["image"]
        tokens = [ord(letter) for letter in sample["instruction"][:4]]
        extra = {"tokens": tokens, "sum": int(sample["image"].sum()), "words": sample["instruction"].split()}
        return sample | extra | {"instruction": sample["instruction"].upper(), "pid": os.getpid()}

    plain = read_all(arm, augment=True, shuffle=True)
    with ShardLoader(arm, 91, split="all", augment=True, transform=transform, num_workers=2) as loader:
        (batch,) = loader
    odd = plain["frame_index"] % 2 == 1
    plain["image"][odd] = 255 - plain["image"][odd]
    assert len(set(batch.pop("pid").tolist()) - {os.getpid()}) == 2
    assert batch.pop("words") == [text.split() for text in plain["instruction"]]
    assert torch.equal(batch.pop("tokens"), torch.tensor([list(text[:4].encode()) for text in plain["instruction"]]))
    assert batch.pop("sum").tolist() == plain["image"].sum((1, 2, 3, 4)).tolist()
    assert_same(joined([batch]), plain | {"instruction": np.char.upper(plain["instruction"])})


@pytest.mark.slow
def test_a_transform_of_the_main_script_gets_lerobots_keys(arm):
    code = """
import sys
from roboshard import ShardLoader
def measure(sample):
    return {"letters": len(sample["task"]), "peak": sample["observation.images.wrist"].max()}
batch = next(iter(ShardLoader(sys.argv[1], 4, keys="lerobot", framework="numpy", shuffle=False, transform=measure)))
print(batch["letters"].tolist() == list(map(len, batch["task"])), batch["peak"].dtype, 0.9 < batch["peak"].max() <= 1)
"""
    assert python(code, arm.ref).split() == ["True", "float32", "True"]


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (lambda sample: {}["absent"], RoboshardError, "(?s)failed on frame 0 of episode 0 of arm.*KeyError: 'absent'"),
        (lambda sample: None, ConfigError, "must return a dict .* not NoneType"),
        (lambda sample: {"ids": [0] * sample["frame_index"]}, ConfigError, r"'ids' with the shapes \(0,\) and \(8,\)"),
        (lambda sample: {"new": 1} if sample["frame_index"] else {}, ConfigError, "for some samples"),
        (lambda sample, lock=threading.Lock(): {}, ConfigError, "must be picklable"),  # noqa: B008
        ("tokenize", ConfigError, "must be a function"),
    ],
)
def test_a_transform_that_cannot_work(arm, transform, error, message):
    with pytest.raises(error, match=message):
        read_all(arm, 9, transform=transform)


@pytest.mark.slow
def test_num_workers_is_honoured_whatever_the_batch_and_the_memory(arm):
    before = len(workers())
    with ShardLoader(arm, 2, num_workers=3, read_ahead=1) as loader:
        assert len(set(rows_of(loader))) == 79
        assert len(workers()) == before + 3


def test_a_batch_larger_than_the_data_takes_only_the_datas_memory(arm):
    with ShardLoader(arm, 10**9) as loader:
        (batch,) = loader
    assert len(batch["image"]) == 79


def test_keeping_a_batchs_numbers_does_not_keep_its_memory(arm):
    with ShardLoader(arm, 2, framework="numpy") as loader:
        kept = [(batch["action"], batch["image"].ctypes.data) for batch in loader]
    assert len({address for _, address in kept}) <= 5


def test_a_shared_array_is_the_same_memory_in_a_child_and_a_copy_in_a_plain_pickle():
    shared = SharedArray((10**6,), np.float32)
    shared.array[:3] = 1
    pickled, descriptors = pickle_for_child(shared)
    code = f"import pickle; shared = pickle.loads({pickled!r}); shared.array[:2] += 1"
    python(code, pass_fds=descriptors)
    copy = pickle.loads(pickle.dumps(shared))
    pickle.loads(ForkingPickler.dumps(shared)).array[0] += 1
    assert (shared.array[:4].tolist(), copy.array[:4].tolist()) == ([3, 2, 1, 0], [2, 2, 1, 0])


@pytest.mark.slow
def test_no_worker_gets_a_copy_of_what_is_kept_for_every_step(tmp_path):
    def pickled_bytes(length):
        recording = Recording(tmp_path / f"source-{length}", (length,) * 2, cameras=("front",))
        built = build(recording, tmp_path / f"store-{length}", cameras="none")
        dataset = ShardDataset(built, split="all", gamma=0.9, drop_idle=1e-6, action_adapter=lambda vector, _: vector)
        assert len(dataset) > length
        return len(pickle_for_child(dataset)[0])

    assert pickled_bytes(500) < pickled_bytes(5) + 500


FEW_FILES = """
import resource, sys
from roboshard import ShardDataset, ShardLoader
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
options = {"split": "all", "framework": "numpy", "direct_io": sys.argv[2]}
batch, = ShardLoader(sys.argv[1], 1024, **options)
datasets = [ShardDataset(sys.argv[1], **options) for _ in range(8)]
samples = [sample for dataset in datasets for sample in dataset.__getitems__(range(200))]
print(len(set(batch["raw_action"][:, 0])), len({sample["raw_action"][0] for sample in samples}))
"""


@pytest.mark.slow
def test_a_batch_from_more_shards_than_files_can_be_open(tmp_path):
    built = build(Recording(tmp_path / "source", (100, 100), cameras=("front",)), tmp_path / "store", shard_mb=0.001)
    assert len(list((tmp_path / "store/shards").iterdir())) == 200
    for direct_io in (False, True):
        assert python(FEW_FILES, built.ref, direct_io).split() == ["200", "200"]


def test_unlike_camera_names_get_one_hint_that_works(arm, rover, caplog):
    hints._hint.cache_clear()
    for _ in range(2):
        ShardLoader({arm: 1, rover: 3}, 4)
    (hint,) = caplog.messages
    assert "58% of a batch's pictures are black" in hint
    cameras = eval(hint.partition("cameras=")[2])
    assert cameras == {"scene_0": {"arm": "front"}, "wrist_0": {"arm": "wrist", "rover": "hand"}}
    assert read_all({arm: 1, rover: 3}, cameras=cameras)["image_mask"][:, 1].all()
    assert caplog.messages == [hint]


def test_every_option_is_a_documented_keyword_argument():
    groups = (ViewOptions, OrderOptions, ReadOptions, OutputOptions)
    keywords = ShardLoader.__init__.__kwdefaults__
    assert set(keywords) == {*settings.keys(*groups), "drop_last", "rank", "world_size"}
    dataset_options = {*settings.keys(ViewOptions, ReadOptions), "framework", "keys"}
    dataset_options.remove("episode_weights")  # a dataset has no order to weight
    assert set(ShardDataset.__init__.__kwdefaults__) == dataset_options
    assert ShardDataset.__init__.__kwdefaults__.items() <= keywords.items()
    for cls in (ShardLoader, ShardDataset, Augment):
        undocumented = [name for name in cls.__init__.__kwdefaults__ if f"\n    {name}: " not in inspect.getdoc(cls)]
        assert not undocumented


@pytest.mark.slow
def test_bench_takes_the_loaders_options(arm, run):
    status, printed, _ = run("bench", arm.ref, "--seconds", 0.2, "--cameras", "none", "--augment", "--history", 1)
    assert status == 0
    assert "requests     0, 0 for 1,000 samples" in printed
    assert "--read-ahead, in bytes or like" in run("bench", arm.ref, "--read-ahead", "much")[2]
