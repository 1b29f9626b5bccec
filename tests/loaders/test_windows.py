"""Windows, held against a reference that looks each step up in the recording."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roboshard import Augment, ConfigError, Preprocessor, ShardDataset, ShardLoader
from testkit.recordings import luma, shown_in
from testkit.support import assert_same, joined, read_all

TRACKS = ("image", "state", "action", "reward", "force")
OFFSETS = st.lists(st.integers(-12, 12) | st.sampled_from([-40, 40]), min_size=1, max_size=4)
WINDOWS = st.dictionaries(st.sampled_from(TRACKS), OFFSETS, min_size=1)
CAMERAS = {"scene": {"arm": "front"}, "near": ["wrist", "hand"]}


@pytest.fixture(scope="module")
def recordings(arm_recording, rover_recording):
    return {"arm": arm_recording, "rover": rover_recording}


def expected(recording, name, track, episode, frame):
    """One entry of a window, for the mixture of arm and rover. A picture stands for its row and camera."""
    row = recording.starts[episode] + frame
    if track == "image":
        return [(row, 0), (row, 1)] if name == "arm" else [(0, 0), (row, 0)]
    if track == "reward":
        return float(frame == recording.lengths[episode] - 1)
    if track == "force":
        return [row * 0.25, -1] if name == "arm" else [0, 0]
    values, width = (recording.state[row], 4) if track == "state" else (recording.action[row], 5)
    return [*values, *[0] * (width - len(values))]


def check(data, recordings, windows, strides, whole):
    """Every step that should be a sample is one, once, and has the right entries."""
    found = list(zip(data["dataset_name"], data["episode_index"].tolist(), data["frame_index"].tolist(), strict=True))
    assert sorted(found) == samples(recordings, windows, strides, whole)
    for index, (name, episode, frame) in enumerate(found):
        recording = recordings[name]
        for track, offsets in windows.items():
            wanted = [frame + offset * strides[name] for offset in offsets]
            clamped = [min(max(each, 0), recording.lengths[episode] - 1) for each in wanted]
            is_outside = [not 0 <= each < recording.lengths[episode] for each in wanted]
            assert data[f"{track}_window_is_pad"][index].tolist() == is_outside
            values = data[f"{track}_window"][index]
            values = [list(map(shown_in, cameras)) for cameras in values] if track == "image" else values.tolist()
            assert values == [expected(recording, name, track, episode, each) for each in clamped]
        assert list(map(shown_in, data["image"][index])) == expected(recording, name, "image", episode, frame)
        assert "force" not in windows or data["force_mask"][index] == (name == "arm")


def samples(recordings, windows, strides, whole):
    offsets = [offset for own in windows.values() for offset in own]
    return [
        (name, episode, frame)
        for name, recording in recordings.items()
        for episode, length in enumerate(recording.lengths)
        for frame in range(length)
        if not whole or all(0 <= frame + offset * strides[name] < length for offset in offsets)
    ]


def options_for(windows, strides, whole):
    given = {"windows": windows, "whole_windows": whole, "stride": strides, "action_kind": "position"}
    return given | {"cameras": CAMERAS, "split": "all", "normalize": "none", "framework": "numpy"}


@settings(max_examples=40)
@given(WINDOWS, st.integers(1, 3), st.booleans())
def test_a_datasets_windows_are_the_references(arm, rover, recordings, windows, stride, whole):
    strides = {"arm": stride, "rover": 1}
    with ShardDataset([arm, rover], **options_for(windows, strides, whole)) as dataset:
        assert len(dataset) == len(samples(recordings, windows, strides, whole))
        if len(dataset):
            check(dataset.batch(range(len(dataset))), recordings, windows, strides, whole)


@pytest.mark.slow
@pytest.mark.parametrize("order", [{}, {"order": "interleaved", "lanes": 6, "run_length": 4}])
@settings(max_examples=8)
@given(
    st.fixed_dictionaries(dict.fromkeys(TRACKS, st.lists(st.integers(-3, 4), min_size=1, max_size=4))),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from([None, 0]),
)
def test_a_loaders_windows_are_the_references(arm, rover, recordings, order, windows, stride, whole, read_ahead):
    strides = {"arm": stride, "rover": 1}
    options = options_for(windows, strides, whole) | order | {"read_ahead": read_ahead}
    with ShardLoader([arm, rover], 7, num_workers=2, **options) as loader:
        check(joined(loader), recordings, windows, strides, whole)


def everything(ref, **options):
    with ShardDataset(ref, framework="numpy", **options) as dataset:
        return dataset.batch(range(len(dataset)))


def test_history_and_chunk_are_windows(arm):
    view = {"relative": {0: 0}, "action_kind": "position", "stride": 2, "chunk": 5}
    short = everything(arm, history=2, **view)
    long = everything(arm, windows={"image": [-2, -1], "state": [-2, -1], "action": range(5)}, **view)
    keys = {"image_history": "image_window", "state_history": "state_window", "action_chunk": "action_window"}
    keys |= {"history_is_pad": "state_window_is_pad", "action_is_pad": "action_window_is_pad"}
    assert_same({key: short[key] for key in keys}, {key: long[other] for key, other in keys.items()})


def test_every_fourth_frame_and_all_the_actions_between(arm, arm_recording):
    windows = {"image": range(0, 9, 4), "action": range(8)}
    data = everything(arm, windows=windows, whole_windows=True, normalize="none")
    assert len(data["image"]) == sum(length - 8 for length in (9, 20, 30, 17))
    for row, pictures, actions in zip(
        data["raw_action"][:, 0], data["image_window"], data["action_window"], strict=True
    ):
        assert [shown_in(cameras[0])[0] for cameras in pictures] == [row, row + 4, row + 8]
        assert np.array_equal(actions, arm_recording.action[int(row) : int(row) + 8])


@pytest.mark.parametrize(
    ("options", "margins"),
    [({}, (0, 15)), ({"history": 2}, (2, 15)), ({"chunk": 4, "windows": {"state": [-1]}}, (1, 3))],
)
@pytest.mark.parametrize("more", [{}, {"drop_idle": True}, {"max_steps_per_episode": 2}])
def test_whole_windows_count_the_chunk_if_it_is_asked_for_or_alone(arm, options, margins, more):
    data = everything(arm, whole_windows=True, episodes="2,4", **options, **more)
    frames = list(range(margins[0], 30 - margins[1]))
    assert data["frame_index"].tolist() == ([frames[0], frames[-1]] if "max_steps_per_episode" in more else frames)
    assert not any(values.any() for key, values in data.items() if key.endswith("is_pad"))


def test_a_window_of_numbers_costs_no_request_and_adjacent_pictures_one(rover):
    def requests(**options):
        with ShardLoader(rover, 1, num_workers=1, framework="numpy", **options) as loader:
            return len(list(loader)), loader.stats()["requests"]

    assert requests() == requests(windows={"action": range(64), "image": [-1, 0, 1]}) == (18, 18)


def test_a_samples_window_is_augmented_and_mirrored_as_its_present_is(arm):
    augment = Augment(jitter=1, perspective=1, mirror=0.5, mirror_state=[0], mirror_action=[0])
    data = read_all(
        arm, augment=augment, normalize="none", windows=dict.fromkeys(("image", "state", "action"), (-1, 0))
    )
    assert 0 < (data["action"][:, 0] < 0).sum() < len(data["action"])
    for key in ("image", "state", "action"):
        assert np.array_equal(data[f"{key}_window"][:, 1], data[key])
    assert (data["action_window"][:, 0, 0] * data["action"][:, 0] >= 0).all()


def test_lerobots_keys_take_their_time_axes_from_windows(arm):
    windows = {"image": [-1, 2], "state": [0, 1, 2], "action": range(-1, 3)}
    ours, theirs = everything(arm, windows=windows, normalize="none"), everything(arm, windows=windows, keys="lerobot")
    assert np.array_equal(theirs["observation.images.wrist"], ours["image_window"][:, :, 1] / np.float32(255))
    keys = {"observation.images.wrist": "image_window", "observation.state": "state_window", "action": "action_window"}
    for key, own in keys.items():
        assert np.array_equal(theirs[f"{key}_is_pad"], ours[f"{own}_is_pad"])
        assert own == "image_window" or np.array_equal(theirs[key], ours[own])
    assert not any("window" in key for key in theirs)


def observation(recording, row):
    images = {name: np.dstack([luma(row, camera)] * 3) for camera, name in enumerate(recording.cameras)}
    tracks = {"action": recording.action[row], "reward": 0.0, "force": [row * 0.25, -1]}
    return images, recording.state[row], tracks


def test_a_robot_gives_the_past_of_each_window_as_the_loader_does(arm, arm_recording, tmp_path):
    windows = {"image": [-3, 0, 2], "state": [-2, -1], "action": range(-2, 2), "reward": [-1], "force": [-1, 0]}
    with ShardDataset(
        arm, framework="numpy", episodes=1, windows=windows, relative={0: 0}, action_kind="position"
    ) as data:
        data.preprocessor().save(tmp_path / "robot.json")
        batch = data.batch(range(6))
    robot, steps = Preprocessor.load(tmp_path / "robot.json"), [observation(arm_recording, 9 + f) for f in range(6)]
    for frame, (images, state, tracks) in enumerate(steps):
        sample = robot(images, state, history=steps[:frame], tracks={"force": tracks["force"]})
        for track, offsets in windows.items():
            own, theirs = sample[f"{track}_window"], batch[f"{track}_window"][frame]
            latest = -1 if track in ("action", "reward") else 0
            known = np.array([-frame <= offset <= latest for offset in offsets])
            assert own.shape == theirs.shape
            assert np.array_equal(sample[f"{track}_window_is_pad"], ~known)
            if track == "image":
                own, theirs = (np.array([list(map(shown_in, step)) for step in each]) for each in (own, theirs))
            assert np.array_equal(own[known], theirs[known])

    images, state, tracks = steps[2]
    with pytest.raises(ConfigError, match="Pass history="):
        robot(images, state)
    with pytest.raises(ConfigError, match=r"window of 'action'\. Give each step of history= a third item"):
        robot(images, state, history=[step[:2] for step in steps[:2]], tracks=tracks)


def test_a_robot_leaves_out_the_windows_that_are_targets(arm, arm_recording):
    robot = ShardDataset(arm, windows={"force": [1, 2], "action": range(8), "state": [0, 1]}).preprocessor()
    sample = robot(*observation(arm_recording, 0)[:2])
    assert {key for key in sample if "window" in key} == {"state_window", "state_window_is_pad"}
    assert sample["state_window_is_pad"].tolist() == [False, True]


def test_a_window_of_past_actions_leaves_a_relative_chunk_normalized(arm):
    data = everything(arm, relative={0: 0}, action_kind="position", windows={"action": [-1]})
    assert data["action_chunk"][~data["action_is_pad"]][:, 0].std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"windows": {"images": [0]}}, "Did you mean 'image'"),
        ({"windows": {"instruction": [0]}}, "has no track 'instruction'"),
        ({"windows": [0, 1]}, "must give offsets by key"),
        ({"windows": {"image": 4}}, "must be a list or a range"),
        ({"windows": {"image": []}}, "from 1 to 1,024 offsets"),
        ({"windows": {"action": range(10**12)}}, "from 1 to 1,024 offsets"),
        ({"windows": {"image": [-0.1, 0]}}, "in steps, must be a whole number"),
        ({"windows": {"image": [0, 30]}, "whole_windows": True}, "has no train samples"),
        ({"windows": {"image": [0]}, "history": 1, "keys": "lerobot"}, "one time axis"),
    ],
)
def test_a_window_that_makes_no_sense_is_refused(arm, options, message):
    with pytest.raises(ConfigError, match=message):
        ShardLoader(arm, 4, **options)
