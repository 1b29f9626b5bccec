"""The interleaved order, through real workers and shards."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roboshard import Augment, ConfigError, ShardLoader, build_dataloader
from testkit.recordings import Recording, shown_in
from testkit.support import assert_same, build, joined, read_all, rows_of

LANES = {"order": "interleaved", "lanes": 6, "run_length": 4, "shuffle": True}


@pytest.fixture(scope="module")
def long_jpeg(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return build(
        Recording(folder / "source", (150,) * 6, cameras=("front",)), folder / "store", codec="jpeg", shard_mb=1
    )


def by_sample(data):
    order = np.lexsort((data["frame_index"], data["episode_index"], data["dataset_index"]))
    return {key: values[order] for key, values in data.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "view",
    [{}, {"history": 3, "stride": 2, "action_kind": "position"}, {"cameras": ["wrist"], "max_steps_per_episode": 7}],
    ids=["plain", "history", "sparse"],
)
def test_its_samples_are_those_of_the_global_order(arm, rover, view):
    ref = arm if "cameras" in view else {arm: 91, rover: 23}
    data = read_all(ref, 5, num_workers=2, **LANES, **view)
    assert_same(by_sample(data), read_all(ref, **view))
    assert (np.diff(data["frame_index"]) == 1).mean() < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["raw", "jpeg"])
def test_read_ahead_workers_and_direct_reads_change_no_batch(arm_recording, store, codec):
    built = build(arm_recording, store, codec=codec, shard_mb=0.4)
    requests, epochs = [], []
    for options in ({}, {"read_ahead": "900kB", "direct_io": True}, {"read_ahead": 0, "num_workers": 3}):
        with ShardLoader(built, 4, split="all", history=1, augment=True, **LANES, **options) as loader:
            epochs.append(joined(loader))
            requests.append(loader.stats()["requests"])
        assert_same(epochs[-1], epochs[0])
    assert requests[0] < 45 < 91 <= requests[2]
    assert codec == "jpeg" or requests[0] < requests[1] < requests[2]  # runs in parts


@pytest.mark.slow
@settings(max_examples=15)
@given(st.data())
def test_any_read_ahead_gives_the_right_pictures_also_when_runs_fall_into_several_reads(long_jpeg, data):
    options = {
        "lanes": data.draw(st.integers(1, 40)),
        "run_length": data.draw(st.integers(1, 16)),
        "history": data.draw(st.integers(0, 4)),
        "max_steps_per_episode": data.draw(st.sampled_from([None, 3, 10])),
        "read_ahead": data.draw(st.integers(0, 3_000_000)),
        "num_workers": data.draw(st.integers(1, 2)),
    }
    with ShardLoader(long_jpeg, 8, order="interleaved", samples_per_epoch=700, framework="numpy", **options) as loader:
        for batch in loader:
            rows = batch["raw_action"][:, 0]
            assert [shown_in(image[0])[0] for image in batch["image"]] == rows.tolist()
            if options["history"]:
                earliest = rows - np.minimum(batch["frame_index"], options["history"])
                assert [shown_in(steps[0, 0])[0] for steps in batch["image_history"]] == earliest.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_a_resume_on_another_world_size_gives_the_same_samples_and_pictures(arm, world_size):
    options = {"split": "all", "augment": Augment(crop=0.5), "num_workers": 1, "order": "interleaved"}
    whole = read_all(arm, **options | LANES)
    with ShardLoader(arm, 5, world_size=2, rank=1, **options | LANES) as first:
        list(islice(first, 2))
        state = json.loads(json.dumps(first.state_dict()))
    assert (state["format"], state["position"]) == (2, 20)
    positions = []
    for rank in range(world_size):
        with ShardLoader(arm, 7, world_size=world_size, rank=rank, **options) as loader:  # with no lanes of its own
            loader.load_state_dict(state)
            for batch in loader:
                real = batch["sample_mask"].numpy()
                own = loader.step.positions[real]
                assert (own % world_size == rank).all()
                assert np.array_equal(batch["image"][real], whole["image"][own])
                assert np.array_equal(batch["raw_action"][real], whole["raw_action"][own])
                positions += own.tolist()
    assert sorted(positions) == list(range(20, 91))


def test_defaults_and_the_states_that_are_refused(arm):
    def chosen(batch_size, **options):
        state = ShardLoader(arm, batch_size, order="interleaved", **options).state_dict()
        return state["lanes"], state["run_length"]

    assert chosen(64, samples_per_epoch=10**6) == (240, 16)
    assert chosen(300, samples_per_epoch=10**6, world_size=4, rank=0) == (1200, 16)
    assert chosen(64, samples_per_epoch=1500) == (240, 4)  # a longer run would span lanes
    assert chosen(64) == (240, 1)
    state = ShardLoader(arm, 4, **LANES).state_dict()
    for options, message in (({}, "order interleaved"), (LANES | {"lanes": 5}, "lanes 6")):
        with pytest.raises(ConfigError, match=f"saved with {message}"):
            ShardLoader(arm, 4, **options).load_state_dict(state)
    with pytest.raises(ConfigError, match="The state's lanes must be"):
        ShardLoader(arm, 4, order="interleaved").load_state_dict(state | {"lanes": 0})


def test_a_run_of_large_steps_is_kept_within_4_mb(arm_recording, store):
    built = build(arm_recording, store, image_size=280, episodes="0:3")  # 480 kB a step
    assert ShardLoader(built, 4, order="interleaved", samples_per_epoch=10**6).state_dict()["run_length"] == 8


@pytest.mark.slow
def test_an_epoch_that_is_left_early_leaves_nothing_in_the_next(arm):
    with ShardLoader(arm, 4, **LANES) as whole, ShardLoader(arm, 4, **LANES) as early:
        rows_of(whole)
        list(islice(early, 3))
        data = joined(early)
        assert_same(data, joined(whole))
    assert [shown_in(image[0])[0] for image in data["image"]] == data["raw_action"][:, 0].tolist()


def test_build_dataloader_takes_it_and_validates_in_sequence(arm):
    data = {"datasets": [{"dir": arm.ref}], "order": "interleaved", "samples_per_epoch": 1000}
    train, val = build_dataloader({"data": data, "training": {"batch_size": 16}})
    assert (train.state_dict()["order"], train.state_dict()["run_length"]) == ("interleaved", 4)
    assert [frame for batch in val for frame in batch["frame_index"]] == list(range(12))
    val.close()
