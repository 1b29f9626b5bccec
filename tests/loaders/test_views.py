"""Mixtures, and views that need no rebuild."""

import numpy as np
import pytest

from roboshard import ConfigError
from roboshard.loaders import ShardDataset, ShardLoader
from testkit.recordings import Recording, shown_in
from testkit.support import assert_same, build, joined, read_all, rows_of
from tests import reference

TRAINING = (0, 1, 2, 4, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "view", [{"chunk": 5}, {"chunk": 40, "normalize": "quantile"}, {"normalize": "min_max"}, {"normalize": "none"}]
)
def test_a_view_equals_a_rebuild_bit_for_bit(arm, arm_recording, tmp_path, view):
    assert_same(read_all(arm, **view), read_all(build(arm_recording, tmp_path / "arm", val_episodes=3, **view)))


def test_a_stride_spaces_chunks_and_history(arm, arm_recording):
    data = read_all(arm, stride=3, chunk=4, history=2, normalize="none", shuffle=True)
    for index, (episode, frame) in enumerate(zip(data["episode_index"], data["frame_index"], strict=True)):
        rows = arm_recording.rows(episode)
        chunk, is_pad = reference.chunk(arm_recording.action[rows], frame, 4, 3)
        assert np.array_equal(data["action_chunk"][index], chunk)
        assert np.array_equal(data["action_is_pad"][index], is_pad)
        earlier = [rows[max(frame - back, 0)] for back in (6, 3)]
        assert data["history_is_pad"][index].tolist() == [frame < 6, frame < 3]
        assert np.array_equal(data["state_history"][index], arm_recording.state[earlier])
        assert [[shown_in(image) for image in step] for step in data["image_history"][index]] == [
            [(r, 0), (r, 1)] for r in earlier
        ]
        assert shown_in(data["image"][index, 1]) == (rows[frame], 1)


def test_relative_actions_have_statistics_of_their_own(arm, arm_recording):
    def relative(episode, frame):
        rows = arm_recording.rows(episode)
        chunk, is_pad = reference.chunk(arm_recording.action[rows], frame, 16)
        chunk[:, [0, 4]] -= arm_recording.state[rows[frame], [0, 2]]
        return chunk, is_pad

    training = [relative(episode, frame) for episode in TRAINING for frame in range(arm_recording.lengths[episode])]
    stats = reference.statistics(np.concatenate([chunk[~is_pad] for chunk, is_pad in training]))
    data, plain = read_all(arm, relative={"a": 0, 4: 2}), read_all(arm)
    expected = [
        reference.z_score(relative(*step)[0], stats)
        for step in zip(data["episode_index"], data["frame_index"], strict=True)
    ]
    np.testing.assert_allclose(data["action_chunk"][..., [0, 4]], np.array(expected)[..., [0, 4]], atol=1e-5)
    assert np.array_equal(data["action_chunk"][..., 1:4], plain["action_chunk"][..., 1:4])
    assert np.array_equal(data["raw_action"], plain["raw_action"])


def test_cameras_episodes_and_extra_columns(arm, arm_recording):
    data = read_all(
        arm, cameras=["wrist", "front"], episodes="1,4:", extra=["reward", "force", "success"], direct_io=True
    )
    rows = arm_recording.rows(1, 4, 5)
    assert [[shown_in(image) for image in sample] for sample in data["image"]] == [[(row, 1), (row, 0)] for row in rows]
    assert np.flatnonzero(data["reward"]).tolist() == [19, 49, 66]
    assert data["force"].tolist() == [[row / 4, -1] for row in rows]
    assert data["success"].tolist() == (data["episode_index"] == 4).tolist()
    assert read_all(arm, cameras=[], history=1)["image_history"].shape[:3] == (91, 1, 0)


def test_a_cap_takes_evenly_spaced_steps_from_first_to_last(arm):
    data = read_all(arm, max_steps_per_episode=4, episodes="0:3")
    assert data["frame_index"].tolist() == [0, 2, 5, 8, 0, 6, 12, 19, 0, 1, 2]


@pytest.mark.slow
def test_idle_steps_are_those_after_which_nothing_changes(tmp_path, store, monkeypatch):
    recording = Recording(tmp_path / "source", (8, 3, 1, 4), cameras=("front",))
    actions = [0, 0, 0, 1, 2, 2, 2, 2, 5, 5, 5, 5, 5, 5, 5, 5]
    states = [0, 0, 0.001, 0, 0, 0, 1, 1, 3, 3, 3, 3, 1, 2, 3, 4]  # the last episode moves under a steady command

    def with_these_values(row):
        step = int(row["action"][0])  # a Recording's first action dimension is the row's number
        return row | {"action": [actions[step]], "observation.state": [float(states[step])]}

    def rows_kept(**options):
        return [shown_in(picture)[0] for picture in read_all(built, **options)["image"][:, 0]]

    recording.edit_all_rows(with_these_values)
    built = build(recording, store, val_ratio=0)
    monkeypatch.setattr("roboshard.loaders.views.selection._ROWS_AT_ONCE", 5)
    assert rows_kept(drop_idle=True) == [2, 3, 5, 11, 12, 13, 14, 15]
    assert rows_kept(drop_idle=0, max_steps_per_episode=2) == [1, 5, 11, 12, 15]


@pytest.mark.slow
def test_a_mixture_pads_masks_and_keeps_each_datasets_statistics(arm, rover):
    slots = {"wrist": ["wrist", "hand"], "scene": {"arm": "front"}}
    alone = [read_all(arm, history=1), read_all(rover, stride=2, history=1)]
    data = read_all(
        {arm: 1, rover: 3},
        shuffle=True,
        cameras=slots,
        action_dim=7,
        stride={"rover": 2},
        history=1,
        samples_per_epoch=400,
    )
    assert np.bincount(data["dataset_index"]).tolist() == [100, 300]
    for index, (dataset, row) in enumerate(
        zip(data["dataset_index"], data["raw_action"][:, 0].astype(int), strict=True)
    ):
        own = {key: values[row] for key, values in alone[dataset].items()}
        for key in ("dataset_name", "instruction", "episode_index", "frame_index", "action_is_pad", "history_is_pad"):
            assert np.array_equal(data[key][index], own[key])
        for key in ("state", "raw_state", "state_mask", "state_history", "action", "action_chunk", "action_mask"):
            width = own[key].shape[-1]
            assert np.array_equal(data[key][index][..., :width], own[key])
            assert not data[key][index][..., width:].any()
        assert data["image_mask"][index].tolist() == [True, dataset == 0]
        assert np.array_equal(data["image"][index, 0], own["image"][-1])
        assert np.array_equal(data["image"][index, 1], own["image"][0] * (dataset == 0))
        assert np.array_equal(data["image_history"][index, 0, 1], own["image_history"][0, 0] * (dataset == 0))
    assert (data["state"].shape[1], data["action"].shape[1]) == (4, 7)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "num_workers", "direct_io"), [(1, 2, False), (7, 3, True), (200, 2, False)])
def test_a_sample_is_the_same_whichever_others_it_is_planned_with(arm, rover, batch_size, num_workers, direct_io):
    """The epoch is several of a worker's plans long, and many small batches lack the rarer dataset."""
    options = {"shuffle": True, "history": 3, "samples_per_epoch": 1400}
    data = read_all({arm: 9, rover: 1}, batch_size, num_workers=num_workers, direct_io=direct_io, **options)
    assert_same(data, read_all({arm: 9, rover: 1}, 1400, **options))
    for dataset, pictures, action in zip(data["dataset_index"], data["image"], data["raw_action"], strict=True):
        assert shown_in(pictures[2 if dataset else 0]) == (action[0], 0)


def test_a_mixtures_defaults_and_its_validation_pass(arm, rover):
    with ShardLoader({arm: 1, rover: 9}, 8) as loader:
        assert loader.cameras == ["front", "wrist", "hand"]
        assert loader.samples == 79 + 18
        assert loader.refs == [arm.ref, rover.ref]
    data = read_all({arm: 1, rover: 9}, split="val", samples_per_epoch=3)
    assert data["raw_action"][:, 0].tolist() == [*range(32, 44), *range(18, 23)]


@pytest.mark.slow
def test_a_mixture_resumes_on_other_ranks(arm, rover):
    def loaders(batch_size, world):
        return [
            ShardLoader({arm: 2, rover: 1}, batch_size, rank=r, world_size=world, num_workers=1) for r in range(world)
        ]

    (alone,) = loaders(batch_size=10, world=1)
    before = loaders(batch_size=4, world=2)
    after = loaders(batch_size=5, world=3)
    seen = [batch for _, *step in zip(range(5), *before, strict=False) for batch in step]
    assert before[0].state_dict() == before[1].state_dict()
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    seen += [batch for step in zip(*after, strict=True) for batch in step]
    assert rows_of(seen) == rows_of(alone)


@pytest.mark.slow
def test_a_state_from_an_epochs_last_step_leads_on_to_the_next_epoch(arm):
    with ShardLoader(arm, 40) as loader, ShardLoader(arm, 40) as resumed:
        state = [loader.state_dict() for _ in loader][-1]
        resumed.load_state_dict(state)
        assert resumed.epoch == 1
        assert rows_of(resumed) == rows_of(loader)
        resumed.load_state_dict(state)
        resumed.set_epoch(0)
        assert rows_of(resumed) == []


def test_adapters_apply_before_statistics_and_narrowing_must_be_asked_for(arm, arm_recording):
    data = read_all(arm, action_adapter=lambda action, name: [action[0] ** 2, len(name)], state_dim=1, truncate=True)
    adapted = np.stack([arm_recording.action[:, 0] ** 2, np.full(91, 3)], axis=1)
    stats = reference.statistics(adapted[arm_recording.rows(*TRAINING)])
    np.testing.assert_allclose(data["action"], reference.z_score(adapted, stats), atol=1e-5)
    assert np.array_equal(data["state"], read_all(arm)["state"][:, :1])


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_lerobots_keys(arm, framework):
    plain, renamed = read_all(arm, history=2, normalize="none"), read_all(arm, keys="lerobot", framework=framework)
    np.testing.assert_allclose(renamed["observation.images.wrist"], plain["image"][:, 1] / 255, atol=1e-7)
    for theirs, ours in {"observation.state": "state", "action": "action_chunk", "task": "instruction"}.items():
        assert np.array_equal(renamed[theirs], plain[ours])
    timed = read_all(arm, keys="lerobot", framework=framework, history=2)
    assert np.array_equal(timed["observation.images.front"][:, -1], renamed["observation.images.front"])
    assert np.array_equal(timed["observation.state"][:, :2], plain["state_history"])
    assert timed["observation.state_is_pad"][1].tolist() == [True, False, False]
    asked = read_all(arm, keys="lerobot", framework=framework, normalize="mean_std")
    assert np.array_equal(asked["action"], read_all(arm)["action_chunk"])


def test_the_dataset_gives_the_loaders_samples(arm):
    with ShardDataset(arm, chunk=3, framework="numpy") as dataset:
        samples = [{key: [value] for key, value in sample.items()} for sample in dataset]
        assert dataset[-1]["frame_index"] == 16
        with pytest.raises(IndexError, match="no sample 79 among 79"):
            dataset[79]
    assert_same(joined(samples), read_all(arm, split="train", chunk=3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_dim": 4}, "action of arm has 5 dimensions.*truncate"),
        ({"cameras": ["wirst"]}, "Did you mean 'wrist'"),
        ({"cameras": {"wrist": {"rover": "wrist"}}}, "rover has no camera 'wrist'"),
        ({"cameras": {"scene": ["fornt", "hand"]}}, "no camera 'fornt'. Did you mean 'front'"),
        ({"cameras": ["front"]}, "takes none of rover's cameras"),
        ({"episodes": {"arm": "1,3"}}, "names 3, which .* does not have in its train split"),
        ({"episodes": {"arm": 1}, "split": "val"}, "names 1, which .* does not have in its val split"),
        ({"stride": {"rovr": 2}}, "Did you mean 'rover'"),
        ({"relative": True}, "5 action and 3 state dimensions"),
        ({"relative": [4]}, "state of arm has 3 dimensions, and no 4"),
        ({"extra": ["forse"]}, "No dataset has a track 'forse'.*Did you mean 'force'"),
        ({"episodes": [5]}, "names 5, which .*rover.* does not have"),
        ({"samples_per_epoch": 1}, "would get none"),
        ({"cache_limit": "1GB"}, "needs a cache_dir"),
        ({"action_adapter": lambda action, _: action[: int(action[2]) + 1]}, "one length"),
    ],
)
def test_a_mixture_that_makes_no_sense_is_refused(arm, rover, options, message):
    with pytest.raises(ConfigError, match=message):
        ShardLoader({arm: 1, rover: 1}, 4, **options)


@pytest.mark.slow
def test_datasets_of_other_sizes_and_chunks_need_a_choice(arm, rover_recording, store):
    other = build(rover_recording, store, image_size=16, chunk=4, codec="jpeg")
    with pytest.raises(ConfigError, match="Pass chunk="):
        ShardLoader({arm: 1, other: 1}, 4)
    with pytest.raises(ConfigError, match="32x64 and hand of store is 16x16"):
        ShardLoader({arm: 1, other: 1}, 4, chunk=4)
    data = read_all({arm: 1, other: 1}, chunk=4, cameras={"hand": {"arm": [], "store": "hand"}})
    assert data["image"].shape == (114, 1, 3, 16, 16)
