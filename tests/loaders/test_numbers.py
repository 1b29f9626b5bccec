"""Statistics and actions: the numbers that a policy trains on, and those that a robot then gives and gets."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import roboshard
from roboshard import ConfigError, SourceError
from roboshard.loaders import Preprocessor, ShardLoader
from roboshard.store import load_version
from testkit.recordings import Recording
from testkit.support import LEROBOT, SHARED, build, needs_shared, read_all

STEPS = 60  # in three episodes
RANDOM = np.random.default_rng(0)
MOVES = RANDOM.normal(size=(STEPS, 2))
PATH = np.cumsum(MOVES, axis=0) - MOVES
SWITCH = (np.arange(STEPS) % 7 > 3).astype(float)


def source(folder, state, action, names=None):
    """A dataset with these columns, each of STEPS values."""
    state, action = np.transpose(state), np.transpose(action)
    recording = Recording(folder, (20, 20, 20), cameras=(), widths=(state.shape[1], action.shape[1]))

    def with_these_values(row):
        step = int(row["action"][0])  # a Recording's first action dimension is the row's number
        return row | {"observation.state": list(state[step]), "action": list(action[step])}

    recording.edit_all_rows(with_these_values)
    for key in ("action", "observation.state") if names else ():
        recording.edit_info(lambda info, key=key: info["features"][key].update(names=names))
    return recording


def robot_of(ref, tmp_path, dataset=None, **options):
    ShardLoader(ref, 1, **options).preprocessor(dataset).save(tmp_path / "robot.json")
    return Preprocessor.load(tmp_path / "robot.json")


@pytest.mark.parametrize("method", ["mean_std", "quantile", "min_max"])
def test_rounding_noise_is_not_scaled_up_and_a_parked_joint_cannot_swamp_a_robot(tmp_path, store, method):
    noise = RANDOM.integers(3, size=STEPS)
    columns = [PATH[:, 0], 1e-9 * noise, 1000 + 2**-14 * noise, 1e-5 * noise]
    built = build(source(tmp_path / "source", columns, columns), store, normalize=method, val_ratio=0)
    assert abs(read_all(built)["action"][:, 1:3]).max() < 1e-3
    robot = robot_of(built, tmp_path)
    assert robot.state.vector("scale")[1:3].tolist() == [1, 1]
    state = robot({}, [1000, 0.001, 1000.5, 0.01])["state"]
    assert state[0] > 50  # a sound dimension is never clipped
    assert abs(state[1:]).max() < 2
    np.testing.assert_allclose(robot.denormalize_action([0, 0.2, 0.2, 99])[1:], [0, 1000, 2e-5], rtol=1e-6, atol=1e-8)


@needs_shared
def test_a_real_joint_that_barely_moves_is_held(tmp_path, store):
    robot = robot_of(build(LEROBOT / "cr5-v21", store, cameras="none"), tmp_path)
    assert abs(robot({}, robot.state.vector("mean") + 0.01)["state"]).max() < 20


@pytest.mark.parametrize("flag", ["append_to", "stats_from"])
def test_a_constant_dimension_that_begins_to_move_is_seen(tmp_path, store, flag):
    lifted = np.where(np.arange(STEPS) < 40, 0.5, np.arange(STEPS) / 10)
    grown = source(tmp_path / "source", [lifted], [PATH[:, 0], lifted])
    first = build(grown, store, episodes="0:2", val_ratio=0)
    both = build(grown, store, val_ratio=0, episodes="2:" if flag == "append_to" else None, **{flag: first})
    data, robot = read_all(both), robot_of(both, tmp_path)
    np.testing.assert_allclose([data["action"][:, 1], data["state"][:, 0]], [lifted - 0.5] * 2, atol=1e-6)
    np.testing.assert_allclose(robot.denormalize_action(data["action"]), data["raw_action"], atol=1e-5)
    assert robot({}, [9])["state"] == 8.5

    shaking = source(tmp_path / "shaking", [lifted + 1e-5 * SWITCH], [PATH[:, 0]])
    with pytest.raises(ConfigError, match=r"barely moves in .* Build all the episodes together"):
        build(shaking, store, episodes="2:", **{flag: build(shaking, store, episodes="0:2", val_ratio=0)})


@pytest.mark.slow
def test_dimensions_meet_by_name(tmp_path):
    columns = [PATH[:, 0], 5 + 9 * PATH[:, 1], SWITCH]
    turn = [1, 2, 0]
    first = build(source(tmp_path / "a", columns, columns, list("xyz")), tmp_path / "first", val_ratio=0)
    turned = source(tmp_path / "b", [columns[n] for n in turn], [columns[n] for n in turn], list("yzx"))
    second = build(turned, tmp_path / "second", stats_from=first, val_ratio=0)
    expected = read_all(first)
    assert np.array_equal(read_all(second)["action"], expected["action"][:, turn])

    options = {"relative": ["x"], "action_dim": 4}
    mixed = read_all({first: 1, second: 1}, **options)
    for key in ("state", "raw_state", "action_chunk", "raw_action"):
        assert np.array_equal(mixed[key][STEPS:], mixed[key][:STEPS]), key
    robot, state = robot_of({first: 1, second: 1}, tmp_path, "second", **options), expected["raw_state"][0, turn]
    assert np.array_equal(robot({}, state)["state"], mixed["state"][0])
    recorded = expected["raw_action"][:16, turn]
    np.testing.assert_allclose(robot.denormalize_action(mixed["action_chunk"][0], state), recorded, atol=1e-4)
    assert np.array_equal(robot.normalize_action(recorded, state), mixed["action_chunk"][0])

    with pytest.raises(ConfigError, match=r"is \['y', 'w', 'x'\] here"):
        build(source(tmp_path / "c", columns, columns, list("ywx")), tmp_path / "third", stats_from=first)


def test_an_action_stays_with_its_state_when_a_mixture_moves_only_one_of_them(tmp_path):
    refs = {}
    for name, turn in (("first", [0, 1]), ("second", [1, 0])):
        state = (PATH + [0, 100]).T[turn]  # noqa: RUF005 - an array
        recording = source(tmp_path / f"{name}-source", state, state + 0.5)
        names = ["xy"[index] for index in turn]
        recording.edit_info(lambda info, names=names: info["features"]["observation.state"].update(names=names))
        refs[build(recording, tmp_path / name)] = 1
    data = read_all(refs, relative=True, normalize="none")
    np.testing.assert_allclose(data["action"], 0.5, atol=1e-4)
    assert np.array_equal(data["state"][:STEPS], data["state"][STEPS:])
    with pytest.raises(ConfigError, match="truncating would keep others"):
        ShardLoader(refs, 4, state_dim=1, truncate=True)


def test_displacements_are_known_when_they_come_true_late_and_in_other_dimensions(tmp_path, store):
    built = build(source(tmp_path / "source", np.roll(PATH, 2, axis=0).T[::-1], MOVES.T), store)
    with pytest.raises(ConfigError, match="actions a, b are displacements"):
        ShardLoader(built, 4, relative=True)


@pytest.mark.parametrize("option", [{"relative": True}, {"relative": [0]}, {"stride": 2}])
def test_displacements_are_neither_counted_from_the_state_nor_strided(tmp_path, store, option):
    built = build(source(tmp_path / "source", [*PATH.T, SWITCH], [*MOVES.T, SWITCH]), store)
    with pytest.raises(ConfigError, match=r"actions a(, b)? are displacements.*action_kind"):
        ShardLoader(built, 4, **option)
    assert len(read_all(built, action_kind="position", **option)["action"]) == STEPS


def test_relative_positions_leave_grippers_alone_unless_they_are_named(tmp_path, store):
    state = [*PATH.T, SWITCH / 2 + PATH[:, 0] / 99, np.sin(np.arange(STEPS))]
    names = ["x", "y", "closed", "left_gripper"]
    built = build(source(tmp_path / "source", state, [*(PATH + MOVES).T, SWITCH, state[3]], names), store)
    assert ShardLoader(built, 4, relative=True, stride=2).preprocessor().relative == ((0, 0), (1, 1))
    assert ShardLoader(built, 4, relative=["closed"]).preprocessor().relative == ((2, 2),)


@pytest.mark.slow
@needs_shared
@pytest.mark.extras
def test_real_positions_are_told_from_real_displacements(tmp_path):
    for name in ("g1-v30", "gr1-v20", "droid-layout-v30"):
        built = build(LEROBOT / name, tmp_path / name, cameras="none")
        assert ShardLoader(built, 4, relative=True, stride=2).preprocessor().relative, name
    velocities = build(LEROBOT / "cr5-v21", tmp_path / "cr5", cameras="none")
    assert ShardLoader(velocities, 4, stride=2).preprocessor().fps == load_version(velocities).manifest.fps / 2
    with pytest.raises(ConfigError, match=r"joint_0_vel.* are displacements or velocities"):
        ShardLoader(velocities, 4, relative=range(6))
    from roboshard.train.demo.record import record

    record(tmp_path / "demo", 8)
    bridge = build(SHARED / "rlds/bridge_dataset", tmp_path / "bridge", cameras="none", preset="none")
    for built in (bridge, build(tmp_path / "demo", tmp_path / "tabletop", cameras="none")):
        for option in ({"relative": True}, {"stride": 2}):
            with pytest.raises(ConfigError, match="are displacements"):
                ShardLoader(built, 4, **option)


@pytest.fixture
def libero(tmp_path):
    """Its gripper is recorded as -1 to open and 1 to close."""
    from testkit import rlds

    actions = [[step] * 6 + [gripper] for step, gripper in enumerate([-1, 1, 1, -1])]
    return lambda name: rlds.write(tmp_path / name, name, rlds.LIBERO, train=[[{"length": 4, "action": actions}]])


@pytest.mark.extras
def test_a_preset_needs_the_datasets_name_too(libero, store):
    own = libero("my_franka")
    with pytest.raises(SourceError, match=r"named 'my_franka', though its schema is that of libero"):
        build(own, store)
    assert read_all(build(own, store, action="action"))["raw_action"][:, 6].tolist() == [-1, 1, 1, -1]
    assert read_all(build(libero("liber_o10"), store))["raw_action"][:, 6].tolist() == [1, 0, 0, 1]


@pytest.mark.slow
@pytest.mark.extras
def test_a_robot_gets_the_gripper_as_it_was_recorded(run, libero, tmp_path, store, monkeypatch):
    built = build(libero("libero_goal"), store)
    assert run("export", built, tmp_path / "copy.zarr", "--format", "zarr")[0] == 0
    for ref in (
        built,
        build(built.ref, tmp_path / "small", image_size=16),
        build(tmp_path / "copy.zarr", tmp_path / "z"),
    ):
        robot, targets = robot_of(ref, tmp_path), read_all(ref)["action"]
        recorded = robot.denormalize_action(targets)
        assert recorded[:, 6].tolist() == [-1, 1, 1, -1]
        np.testing.assert_allclose(robot.normalize_action(recorded), targets, atol=1e-6)
        with pytest.raises(ConfigError, match=r"translation\[0\].* are displacements"):
            ShardLoader(ref, 4, stride=2)
    with monkeypatch.context() as patch:  # as format 1 first built from a version
        patch.setattr("roboshard.pipeline.finalize._optional_recipe_entries", lambda *_: {})
        curated = build(built.ref, store)
    assert robot_of(curated, tmp_path).denormalize_action(read_all(curated)["action"])[:, 6].tolist() == [-1, 1, 1, -1]

    trained = roboshard.fit(built, tmp_path / "run", size="tiny", steps=1, batch_size=2, num_workers=1)
    assert run("export-policy", trained.run, tmp_path / "lerobot")[0] == 0
    (after,) = map(load_file, (tmp_path / "lerobot").glob("policy_postprocessor*.safetensors"))
    assert (torch.tensor([1.0, 0.0]) * after["action.std"][6] + after["action.mean"][6]).tolist() == [-1, 1]
