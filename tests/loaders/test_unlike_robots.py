"""Mixtures of robots that differ in their dimensions, picture sizes, statistics and tracks."""

import json

import numpy as np
import pytest
from PIL import Image

import roboshard
from roboshard import Augment, ConfigError, Preprocessor, ShardDataset, ShardLoader
from testkit.recordings import Recording, shown_in
from testkit.support import assert_same, build, read_all
from tests import reference
from tests.loaders.test_windows import everything, observation

# arm's actions are a to e, and rover's a to d.
SLOTS = {
    "grip": {"arm": "e", "rover": "a"},
    "x": {"arm": "a", "rover": "c"},
    "spare": {"arm": "c"},
    "y": "b",
    "z": ["d"],
}
PLACES = {"arm": [1, 3, 2, 4, 0], "rover": [0, 3, 1, 4]}
STATE_SLOTS = [f"observation.state[{index}]" for index in (3, 2, 1, 0)]
CAMERAS = {"near": ["wrist", "hand"]}
TRAINING = {"arm": (0, 1, 2, 4, 5), "rover": (0, 1)}


@pytest.fixture(scope="module")
def recordings(arm_recording, rover_recording):
    return {"arm": arm_recording, "rover": rover_recording}


def own_rows(data, name):
    return {key: np.asarray(values)[np.array(data["dataset_name"]) == name] for key, values in data.items()}


def test_a_list_of_datasets_gives_each_sample_once(arm, rover):
    assert len(ShardDataset([arm, rover], cameras=CAMERAS)) == 79 + 18
    data = read_all((arm, rover), cameras=CAMERAS, shuffle=True)
    assert sorted(zip(data["dataset_index"], data["raw_action"][:, 0], strict=True)) == [
        (dataset, row) for dataset, count in enumerate((91, 23)) for row in range(count)
    ]
    with pytest.raises(ConfigError, match="several different ones"):
        ShardDataset([arm, arm])


@pytest.mark.parametrize("view", [{}, {"relative": {0: 0, 1: 2}, "action_kind": "position", "action_dim": 7}])
def test_slots_move_each_dimension_and_the_robot_moves_it_back(arm, rover, recordings, tmp_path, view):
    options = {"cameras": CAMERAS, "windows": {"state": [-1, 0], "action": [-1, 2]}} | view
    slots = {"action_slots": SLOTS, "state_slots": STATE_SLOTS}
    plain, moved = everything([arm, rover], **options), everything([arm, rover], **options, **slots)
    dataset = ShardDataset([arm, rover], **options, **slots)
    for name, recording in recordings.items():
        before, after = own_rows(plain, name), own_rows(moved, name)
        for track, places in (("action", PLACES[name]), ("state", [3, 2, 1, 0][: recording.state.shape[1]])):
            for key in (key for key in after if track in key and "is_pad" not in key):
                assert np.array_equal(after[key][..., places], before[key][..., : len(places)]), key
                assert not np.delete(after[key], places, axis=-1).any(), key

        dataset.preprocessor(name).save(tmp_path / "robot.json")
        robot = Preprocessor.load(tmp_path / "robot.json")
        assert (robot.dataset, robot.action_slots) == (name, tuple(SLOTS))
        assert robot == dataset.preprocessor(name)
        images, state, _ = observation(recording, 0)
        sample = robot(images, state, history=[])
        for key in ("state", "raw_state", "state_mask", "action_mask", "state_window"):
            assert np.array_equal(sample[key], after[key][0]), key
        actions = recording.action[:7]
        assert np.array_equal(robot.normalize_action(actions, state), after["action_chunk"][0, :7])
        assert robot.denormalize_action(after["action_chunk"][0, :7], state) == pytest.approx(actions, abs=1e-5)

    saved = [dataset.preprocessor(name) for name in recordings]
    assert_same(everything([arm, rover], **options, preprocessors=saved), moved)


def test_truncate_lets_slots_drop_dimensions_and_the_rest_keep_their_meaning(arm, arm_recording):
    view = {"action_slots": ["e", "a"], "state_slots": STATE_SLOTS[1::2], "truncate": True, "normalize": "none"}
    view |= {"relative": {0: 0, 2: 1}, "action_kind": "position"}
    augment = Augment(mirror=1, mirror_action=["c", "e"], mirror_state=[1, 2])
    data, action, state = read_all(arm, augment=augment, **view), arm_recording.action, arm_recording.state
    assert np.array_equal(data["action"], np.stack([-action[:, 4], action[:, 0] - state[:, 0]], axis=1))
    assert np.array_equal(data["state"], state[:, [2, 0]] * [-1, 1])

    dataset = ShardDataset(arm, framework="numpy", **view)
    robot, sample = dataset.preprocessor(), dataset[3]
    assert np.array_equal(robot(*observation(arm_recording, 3)[:2])["state"], sample["state"])
    assert robot.denormalize_action(sample["action"], state[3]) == pytest.approx(action[3, [0, 4]])
    assert np.array_equal(robot.normalize_action(action[3, [0, 4]], state[3]), sample["action"])
    assert np.array_equal(robot.normalize_action(action[3], state[3]), sample["action"])
    assert_same(everything(arm, preprocessors=[robot]), everything(arm, **view))


@pytest.mark.parametrize("method", ["mean_std", "quantile"])
def test_pooled_statistics_are_those_of_all_training_steps_in_each_slot(arm, rover, recordings, method):
    view = {"cameras": CAMERAS, "action_slots": SLOTS, "statistics": "pooled", "normalize": method}
    dataset, data = ShardDataset([arm, rover], **view), everything([arm, rover], split="all", **view)
    for slot in range(len(SLOTS)):
        having = [name for name in recordings if slot in PLACES[name]]
        parts = [recordings[n].action[recordings[n].rows(*TRAINING[n]), PLACES[n].index(slot)] for n in having]
        stats = reference.statistics(np.concatenate(parts))
        for name in having:
            dimension = dataset.preprocessor(name).action.dimensions[PLACES[name].index(slot)]
            assert [getattr(dimension, key) for key in stats] == pytest.approx(list(map(float, stats.values())))
            if method == "mean_std":
                own = own_rows(data, name)
                assert own["action"][:, slot] == pytest.approx(reference.z_score(own["raw_action"][:, slot], stats))
    states = [dataset.preprocessor(name).state.vector("scale")[:3] for name in recordings]
    assert np.array_equal(*states)


def test_pooled_relative_actions_are_centred_as_a_batch_has_them(arm, rover):
    view = {"cameras": CAMERAS, "relative": {0: 0}, "action_kind": "position", "windows": {"action": range(-1, 20)}}
    data = everything([arm, rover], statistics="pooled", **view)
    values = data["action_window"][~data["action_window_is_pad"]][:, 0]
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=1e-5)


def test_another_versions_statistics_equal_a_build_with_them(arm, arm_recording, tmp_path):
    recipe = {"episodes": "0:3", "val_ratio": 0}
    few, pinned = build(arm_recording, tmp_path / "a/few", **recipe), tmp_path / "b/few"
    assert_same(everything(few, statistics=arm), everything(build(arm_recording, pinned, stats_from=arm, **recipe)))
    assert not np.array_equal(everything(few, statistics=arm)["action"], everything(few)["action"])
    # The episode's number is a dimension of the action, and is constant in a version of one episode.
    single = build(arm_recording, tmp_path / "single", episodes=1)
    with pytest.raises(ConfigError, match="b of the action barely moves in single"):
        ShardDataset(arm, statistics=single)


@pytest.mark.parametrize("codec", ["raw", "jpeg"])
def test_stores_of_other_sizes_mix_at_one(arm, rover_recording, tmp_path, codec):
    square = build(rover_recording, tmp_path / "rover", image_size=96, codec=codec)
    data = read_all([arm, square], image_size=(48, 80), windows={"image": [1]}, whole_windows=True, shuffle=True)
    assert data["image_window"].shape[1:] == (1, 3, 3, 48, 80)
    for index, row in enumerate(data["raw_action"][:, 0]):
        present = data["image_mask"][index]
        cameras = (0, 1) if data["dataset_name"][index] == "arm" else (0,)
        assert list(map(shown_in, data["image_window"][index, 0, present])) == [(row + 1, each) for each in cameras]
        assert not data["image"][index, ~present].any()


@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
def test_scaling_in_the_loader_is_the_robots(arm_recording, store, resize):
    built = build(arm_recording, store, episodes=0, resize=resize)
    stored, dataset = everything(built), ShardDataset(built, image_size=24, framework="numpy")
    images = dict(zip(dataset.cameras, stored["image"][4].transpose(0, 2, 3, 1), strict=True))
    assert np.array_equal(dataset.preprocessor()(images, stored["raw_state"][4])["image"], dataset[4]["image"])


def test_cameras_of_different_sizes_in_one_store_are_scaled_each_from_its_own(tmp_path, store):
    recording = Recording(tmp_path / "source", (4,), images=True)

    def enlarge(row):
        path, key = tmp_path / "large.png", recording.keys[1]
        path.write_bytes(row[key]["bytes"])
        Image.open(path).resize((96, 64)).save(path)
        row[key]["bytes"] = path.read_bytes()
        return row

    recording.edit_all_rows(enlarge)
    data = everything(build(recording, store), image_size="32x64")
    assert [list(map(shown_in, cameras)) for cameras in data["image"]] == [[(row, 0), (row, 1)] for row in range(4)]


def test_a_padded_store_keeps_its_aspect(arm_recording, store):
    padded = build(arm_recording, store, episodes=0, image_size=32, resize="pad")
    assert everything(padded, image_size=16)["image"].shape[-2:] == (16, 16)
    with pytest.raises(ConfigError, match="No robot could match resizing it again to 16x32"):
        ShardDataset(padded, image_size="16x32")


def test_a_robot_needs_no_track_that_its_dataset_lacked(arm, rover, rover_recording):
    dataset = ShardDataset([rover, arm], cameras=CAMERAS, windows={"force": [-1, 0]}, framework="numpy")
    images, state, _ = observation(rover_recording, 1)
    sample = dataset.preprocessor("rover")(images, state, history=[(images, state)])
    keys = ("force_window", "force_window_is_pad", "force_mask")
    assert_same({key: sample[key] for key in keys}, {key: dataset[1][key] for key in keys})


def test_a_nan_in_a_tracks_window_is_masked(recording, store):
    recording.edit_all_rows(lambda row: row | {"force": [np.nan if row["action"][0] == 4 else 1.0, 0.0]})
    data = everything(build(recording, store, episodes=0, extra="force"), windows={"force": [-2, 1]})
    assert np.flatnonzero(~data["force_mask"]).tolist() == [3, 4, 6]


def test_a_track_that_a_dataset_lacks_is_masked(arm, rover):
    data = everything([rover, arm], cameras=CAMERAS, extra=["force", "success"])
    has_it = np.array(data["dataset_name"]) == "arm"
    assert np.array_equal(data["force_mask"], has_it)
    assert np.array_equal(data["force"][:, 0], data["raw_action"][:, 0] * 0.25 * has_it)
    assert data["success"].dtype == bool
    assert np.array_equal(data["success"], (data["episode_index"] % 2 == 0) & has_it)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_slots": list("abcd")}, "no slot for arm's e. Give each a slot, or set truncate"),
        ({"action_slots": ["e"], "truncate": True}, "no slot for rover's a, b, c, d. Give each a slot."),
        ({"action_slots": list("abcdef")}, "there is no dimension 'f'"),
        ({"action_slots": SLOTS | {"again": "b"}}, "puts arm's 'b' into two slots"),
        ({"action_slots": SLOTS | {"spare": {"arm": "c", "rover": "e"}}}, "rover has no dimension 'e'"),
        ({"action_slots": SLOTS | {"spare": {"ram": "c"}}}, "no dataset for action_slots= 'ram'"),
        ({"action_slots": SLOTS, "action_dim": 4}, "has 5 slots, and action_dim is 4"),
        ({"state_slots": STATE_SLOTS[:3], "truncate": True, "relative": {0: 0}}, "so that needs a slot"),
        ({"statistics": "pooled", "relative": {"arm": {0: 0}}}, "relative in some datasets and absolute in others"),
        ({"statistics": "rover"}, "the action of rover has no single 'e'"),
        ({"statistics": "rover", "state_adapter": lambda state, _: state}, "an adapter changes the state"),
    ],
)
def test_what_cannot_be_paired_is_refused(arm, rover, options, message):
    if options.get("statistics") == "rover":
        options = options | {"statistics": rover}
    with pytest.raises(ConfigError, match=message):
        ShardLoader([arm, rover], 4, cameras=CAMERAS, action_kind="position", **options)


def test_open_version_describes_a_version_without_its_shards(arm_recording, store):
    built = build(arm_recording, store, exclude=1, val_episodes=3, extra="force,success")
    for shard in store.glob("shards/*"):
        shard.unlink()
    version = roboshard.open_version(store)
    assert (version.id, str(version), version.fps) == (built.id, built.ref, 10)
    assert [(camera.name, camera.key) for camera in version.cameras] == list(
        zip(arm_recording.cameras, arm_recording.keys, strict=True)
    )
    assert (version.action_names, len(version.state_names)) == (list("abcde"), 3)
    assert json.loads(json.dumps(version.recipe))["exclude"] == "1"
    assert [tuple(vars(episode).values()) for episode in version.episodes] == [
        (e, arm_recording.lengths[e], "val" if e == 3 else "train", arm_recording.instructions[arm_recording.starts[e]])
        for e in (0, 2, 3, 4, 5)
    ]
    assert set(version.statistics) == {"state", "action", "reward", "force", "success"}
    rows = arm_recording.rows(0, 2, 4, 5)
    for track, values in (("action", arm_recording.action[rows]), ("force", [[row / 4, -1] for row in rows])):
        for name, wanted in reference.statistics(values).items():
            assert version.statistics[track].vector(name) == pytest.approx(wanted)
