"""Each Open-X preset, on records written for its schema. A field that is not given holds 10 * step + dimension."""

import numpy as np
import pytest
from tensorflow_datasets.core import features as tfds

from roboshard.errors import SourceError
from roboshard.loaders import ShardDataset
from roboshard.pipeline.presets import openx
from roboshard.pipeline.presets.poses import POSES, Poses
from roboshard.pipeline.presets.rules import RULES
from roboshard.pipeline.presets.transforms import FRAME
from roboshard.store import lineage, load_version
from testkit import rlds
from testkit.recordings import shown_in
from testkit.support import SHARED, build

SIZE = (32, 64)
NLI, LI, GCA = "observation/natural_language_instruction", "language_instruction", "action/gripper_closedness_action"
RELATIVE = {GCA: [0, 1, 0.05, -1]}, [1, 0, 0, 1]
ABSOLUTE = {GCA: [-1, 1, 0.25, 2]}, [1, 0, 0.75, 0]
SEVEN = (
    {"action": [[10 * step + d for d in range(6)] + [g] for step, g in enumerate([-1, 1, 0.25, 0])]},
    [1, 0, 0.75, 1],
)
WORLD, SIX = [10, 11, 12, 10, 11, 12], [10, 11, 12, 13, 14, 15]


def parts(gripper=GCA, width=1, **observations):
    own = {f"observation/{name}": kind for name, kind in observations.items()}
    return {"action/world_vector": 3, "action/rotation_delta": 3, gripper: width, NLI: str} | own


def vector(state, action=7, size=SIZE):
    return {
        "observation/image": size,
        "observation/wrist_image": size,
        "observation/state": state,
        "action": action,
        LI: str,
    }


def fields(action, **observations):
    return {"action": action, LI: str} | {f"observation/{name}": kind for name, kind in observations.items()}


def with_gripper(values, place, width):
    """The usual numbers for an action, but for the gripper's."""
    return {"action": [[g if d == place else 10 * step + d for d in range(width)] for step, g in enumerate(values)]}


def turn(axis, angle):
    """The matrix of a right-handed turn about "x", "y" or "z"."""
    c, s = np.cos(angle), np.sin(angle)
    about = {
        "x": [[1, 0, 0], [0, c, -s], [0, s, c]],
        "y": [[c, 0, s], [0, 1, 0], [-s, 0, c]],
        "z": [[c, -s, 0], [s, c, 0], [0, 0, 1]],
    }
    return np.array(about[axis])


def quaternion(matrix):
    """w, x, y and z of a turn by less than 180 degrees."""
    w = np.sqrt(1 + np.trace(matrix)) / 2
    skew = (matrix - matrix.T) / (4 * w)
    return [w, skew[2, 1], skew[0, 2], skew[1, 0]]


def count(start, stop):
    return list(range(10 + start, 10 + stop))


BC_Z = {"observation/image": SIZE, NLI: str, "action/future/target_close": tfds.Tensor(shape=(10,), dtype=np.int64)}
BC_Z |= {"action/future/xyz_residual": 30, "action/future/axis_angle_residual": 30}
BC_Z |= {f"observation/present/{name}": width for name, width in (("xyz", 3), ("axis_angle", 3), ("sensed_close", 1))}
BRIDGE = {"observation/image_0": SIZE, "observation/image_1": SIZE, "observation/state": 7, "action": 7, LI: str}
QUARTER_TURN = [[10, 11, 12, 0, 0, 0.5**0.5, 0.5**0.5, gripper] for gripper in (-1, 1, 1, -1)]
ROLL, PITCH, YAW = 0.3, -0.5, 1.1
TURNED = turn("z", YAW) @ turn("y", PITCH) @ turn("x", ROLL)
W, *XYZ = quaternion(TURNED)
DEPTH = tfds.Tensor(shape=(*SIZE, 1), dtype=np.int32)
FMB_CAMERAS = ("image_side_1", "image_side_2", "image_wrist_1", "image_wrist_2")
FMB = fields(7, **dict.fromkeys(FMB_CAMERAS, (256, 256)), eef_pose=7, state_gripper_pose=0, primitive=str)
FMB["observation/image_side_1_depth"] = tfds.Tensor(shape=SIZE, dtype=np.float32)
SWITCH = [1, 0, 0, 1]

# preset: its schema or the name of the published one; what is given; and the gripper, and step 1's motion and state
CASES = {
    "fractal20220817_data": ("fractal20220817_data", *RELATIVE, WORLD, [*count(0, 7), 10]),
    "kuka": ("kuka", RELATIVE[0] | {"success": [True]}, RELATIVE[1], WORLD, [*count(0, 7), 10]),
    "bridge_oxe": ("bridge", {"action/open_gripper": [0, 1, 0, 1]}, [1, 0], [10] * 6, count(0, 7)),
    "bridge_dataset": (BRIDGE, {"action": [[0] * 6 + [g] for g in (1, 1, 0.5, 0)]}, [1, 0], [10] * 6, count(0, 7)),
    "droid": (
        "droid",
        {"action_dict/gripper_position": [0, 1, 0.25, 0], "episode_metadata/file_path": "lab/success/1", LI: ""},
        [1, 0, 0.75, 1],
        SIX,
        [*count(0, 6), 10],
    ),
    "taco_play": ("taco_play", {"action/rel_actions_world": SEVEN[0]["action"]}, [0, 1, 0.25, 0], SIX, count(0, 7)),
    "jaco_play": (
        parts(image=SIZE, image_wrist=SIZE, end_effector_cartesian_pos=7),
        *RELATIVE,
        [10, 11, 12, 0, 0, 0],
        count(0, 7),
    ),
    "berkeley_cable_routing": (
        parts("action/terminate_episode", image=SIZE, top_image=SIZE, wrist45_image=SIZE, robot_state=7),
        {},
        [0] * 4,
        WORLD,
        count(0, 7),
    ),
    "roboturk": (parts(front_rgb=SIZE), *ABSOLUTE, WORLD, []),
    "viola": (
        parts(width=0, agentview_rgb=SIZE, eye_in_hand_rgb=SIZE, joint_states=7, gripper_states=1),
        *ABSOLUTE,
        WORLD,
        [*count(0, 7), 10],
    ),
    "berkeley_autolab_ur5": (
        parts(width=0, image=SIZE, hand_image=SIZE, robot_state=15),
        *RELATIVE,
        WORLD,
        count(6, 14),
    ),
    "toto": (
        parts("action/open_gripper", bool, image=SIZE, state=7),
        {"action/open_gripper": [0, 1, 0, 1]},
        [0, 1, 0, 1],
        WORLD,
        count(0, 7),
    ),
    "language_table": (
        "language_table",
        {"observation/instruction": [[*b"push", 0, 65] + [0] * 506] * 4},
        [1] * 4,
        [10, 11, 0, 0, 0, 0],
        [10, 11],
    ),
    "bc_z": (
        BC_Z,
        {"action/future/target_close": [[g] + [1] * 9 for g in (0, 1, 1, 0)]},
        [1, 0, 0, 1],
        WORLD,
        [*WORLD, 10],
    ),
    "furniture_bench": (
        vector(35, 8),
        {"action": QUARTER_TURN},
        [1, 0, 0, 1],
        [10, 11, 12, 0, 0, np.pi / 2],
        [*count(0, 7), 44],
    ),
    "libero": ("libero_spatial_no_noops", *SEVEN, SIX, count(0, 8)),
    "stanford_hydra": (vector(27), SEVEN[0], [2, 0, 0.75, 1], SIX, [10, 11, 12, 17, 18, 19, 34]),
    "utaustin_mutex": (vector(24), *SEVEN, SIX, count(0, 8)),
    "berkeley_fanuc_manipulation": (vector(13, 6), {}, [-5, -15, -25, -35], SIX, count(0, 7)),
    "austin_buds": (vector(24), *SEVEN, SIX, count(0, 8)),
    "austin_sailor": (vector(8), *SEVEN, SIX, count(0, 8)),
    "austin_sirius": (vector(8), *SEVEN, SIX, count(0, 8)),
    "nyu_franka_play": (
        fields(15, image=SIZE, image_additional_view=SIZE, depth=DEPTH, state=13),
        with_gripper([1, -1, -1, 1], 13, 15),
        SWITCH,
        count(7, 13),
        count(7, 13),
    ),
    "ucsd_kitchen": (fields(8, image=SIZE, state=21), with_gripper(SWITCH, 6, 8), SWITCH, SIX, count(0, 7)),
    "dlr_edan_shared_control": (
        fields(7, image=SIZE, state=7),
        with_gripper([0, 1, 1, 0], 6, 7),
        SWITCH,
        SIX,
        count(0, 7),
    ),
    "iamlab_cmu_pickup_insert": (
        vector(20, 8),
        {"action": [[10, 11, 12, W, *XYZ, gripper] for gripper in SWITCH]},
        SWITCH,
        [10, 11, 12, ROLL, PITCH, YAW],
        count(0, 8),
    ),
    "cmu_stretch": (fields(8, image=SIZE, state=4), with_gripper(SWITCH, 6, 8), SWITCH, SIX, count(0, 4)),
    "fmb": (FMB, with_gripper([0, 1, 1, 0], 6, 7), SWITCH, SIX, [*count(0, 7), 10]),
    "dobbe": (
        fields(7, wrist_image=(256, 256), state=7, xyz=3, rot=3, quat=4, gripper=1),
        with_gripper([1, 0.75, 0.25, 0], 6, 7),
        [1, 0.75, 0.25, 0],
        SIX,
        count(0, 7),
    ),
}
TEXTS = {"droid": "language_instruction_2", "language_table": "push"}
BGR = {
    "berkeley_autolab_ur5": [1],
    "fmb": [0, 1, 2],
    **dict.fromkeys(("stanford_hydra", "utaustin_mutex", "berkeley_fanuc_manipulation"), (0, 1)),
}


def written(preset, folder):
    """One episode of a preset's case, as a dataset that has the folder's name."""
    steps, given, *_ = CASES[preset]
    return rlds.write(folder, folder.name, rlds.schema(steps), train=[[given | {"length": 4}]])


def samples_of(folder, store):
    built = build(folder, store, image_size=SIZE, resize="stretch", val_ratio=0)
    with ShardDataset(built, framework="numpy") as dataset:
        return list(dataset), load_version(built).manifest


@pytest.mark.parametrize("name", openx.PRESETS)
def test_a_preset_is_chosen_and_gives_seven_values(name, tmp_path, store, caplog):
    steps, given, gripper, motion, state = CASES[name]
    if isinstance(steps, str) and not SHARED.is_dir():
        pytest.skip("its published schema is in ../shared/data, which is absent")
    features = (
        tfds.FeatureConnector.from_config(str(SHARED / "rlds/schemas" / steps))
        if isinstance(steps, str)
        else rlds.schema(steps)
    )
    episodes = [given | {"length": 4}]
    if name in ("kuka", "droid"):
        episodes.append(episodes[0] | {"success": [False], "episode_metadata/file_path": "lab/failure/1"})
    caplog.set_level("INFO", "roboshard")
    samples, manifest = samples_of(rlds.write(tmp_path / "source", name, features, train=[episodes]), store)
    assert f"Using --preset {name}," in caplog.text
    assert [sample["action"][6] for sample in samples] == gripper
    (second,) = (sample for sample in samples if sample["frame_index"] == 1)
    np.testing.assert_allclose(second["raw_action"][:6], motion, atol=1e-6)
    assert second["raw_state"].tolist() == state
    assert second["instruction"] in ([TEXTS[name]] if name in TEXTS else (NLI, LI))
    for camera, image in enumerate(second["image"]):
        assert shown_in(image) == (1, 0)
        assert (image[2, -2, 5] > image[0, -2, 5]) == (camera in BGR.get(name, ()))
    assert manifest.fps > 0
    assert len(manifest.recipe["transforms"]) > 1


@pytest.mark.parametrize(
    ("name", "published", "closed_and_open"),
    [
        ("nyu_franka_play", "nyu_franka_play_dataset_converted_externally_to_rlds", (-1, 1)),
        ("ucsd_kitchen", "ucsd_kitchen_dataset_converted_externally_to_rlds", None),
        ("dlr_edan_shared_control", "dlr_edan_shared_control_converted_externally_to_rlds", (1, 0)),
        ("iamlab_cmu_pickup_insert", "iamlab_cmu_pickup_insert_converted_externally_to_rlds", None),
        ("fmb", "fmb_dataset", (1, 0)),
    ],
)
def test_a_published_name_is_known_and_its_gripper_can_be_undone(name, published, closed_and_open, tmp_path, store):
    built = build(written(name, tmp_path / published), store)
    with ShardDataset(built, framework="numpy") as dataset:
        assert [sample["action"][6] for sample in dataset] == SWITCH
    assert lineage.recorded_gripper(load_version(built)) == closed_and_open


def test_a_known_name_with_a_wider_action_gets_no_preset(tmp_path, store):
    features = rlds.schema(fields(9, image=SIZE, state=4))
    with pytest.raises(SourceError, match="No preset"):
        build(rlds.write(tmp_path / "source", "cmu_stretch", features, train=[[{"length": 2}]]), store)


@pytest.mark.parametrize("name", ["ucsd_kitchen", "iamlab_cmu_pickup_insert"])
def test_poses_to_reach_are_not_taken_for_displacements(name, tmp_path, store):
    built = build(written(name, tmp_path / name), store)
    with ShardDataset(built, framework="numpy", stride=2) as dataset:
        assert len(dataset)


def test_poses_to_reach_mix_with_displacements(tmp_path):
    names = ("ucsd_kitchen", "dlr_edan_shared_control")
    built = [build(written(name, tmp_path / name), tmp_path / "stores" / name) for name in names]
    with ShardDataset(built, framework="numpy") as dataset:
        seconds = [sample["raw_action"].tolist() for sample in dataset if sample["frame_index"] == 1]
    assert seconds == [[*SIX, 0]] * 2


@pytest.mark.parametrize(
    ("name", "recorded", "rotation"),
    [
        ("nyu_franka_play", {"state": [9] * 7 + [1, 2, 3, ROLL, PITCH, YAW]}, TURNED),
        (
            "dlr_edan_shared_control",
            {"state": [1, 2, 3, YAW, ROLL, PITCH, 9]},
            turn("y", PITCH) @ turn("x", ROLL) @ turn("z", YAW),
        ),
        ("fmb", {"eef_pose": [1, 2, 3, *XYZ, W]}, TURNED),
        ("dobbe", {"xyz": [1, 2, 3], "quat": [*XYZ, W]}, TURNED),
    ],
)
def test_a_presets_pose_is_read_in_the_form_that_was_recorded(name, recorded, rotation):
    preset = openx.PRESETS[name]
    columns = {f"observation/{field}": np.array([values]) for field, values in recorded.items()}
    columns |= {"action": np.zeros((1, 15)), FRAME: np.zeros(1)}
    for transform in (*preset.transforms, Poses("measured", *preset.pose)):
        columns = transform(columns)
    pose = columns[POSES].reshape(4, 4)
    np.testing.assert_allclose(pose[:3, :3], rotation, atol=1e-12)
    assert pose[:3, 3].tolist() == [1, 2, 3]


def test_a_prepared_copy_is_not_turned_back_into_bgr(tmp_path, store):
    folder = rlds.write(
        tmp_path / "source", "utaustin_mutex", rlds.schema(vector(24, size=(256, 256))), train=[[{"length": 2}]]
    )
    assert samples_of(folder, store)[0][0]["image"][:, 0, -2, 5].min() > 190


@pytest.mark.parametrize(
    ("rule", "values", "expected"),
    [
        ("relative_gripper", [0, 0.1, -0.1], [1, 1, 1]),
        ("relative_gripper", [0, 0, -0.5, 0, 0.2, 0.2, 0], [0, 0, 1, 1, 0, 0, 0]),
        ("binary_gripper", [1, 0.9, 0.4, 0.01, 0.3, 0.96], [1, 0, 0, 0, 1, 1]),
        ("binary_gripper", [0, 0.25, 0.5], [0, 0.5, 0.5]),
    ],
)
def test_gripper_rules(rule, values, expected):
    assert RULES[rule](np.float32(values)[:, None])[:, 0].tolist() == expected


def test_composed_poses_multiply_rotations_and_lag_their_actions():
    quarter = np.pi / 2
    changes = {"move": np.eye(3), "turn": np.array([[quarter, 0, 0], [0, 0, quarter], [9, 9, 9]]), FRAME: np.zeros(3)}
    poses = Poses("composed", ("move", "turn"))(changes)[POSES].reshape(3, 4, 4)
    assert np.array_equal(poses[0], np.eye(4))
    np.testing.assert_allclose(poses[2], [[0, 0, 1, 1], [1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 1]], atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "turn"), [("euler", [0, 0, np.pi / 2]), ("axis_angle", [0, 0, np.pi / 2]), ("quaternion", [0, 0, 1, 1])]
)
def test_measured_poses(kind, turn):
    pose = Poses("measured", ("pose",), kind)({"pose": np.array([[1, 2, 3, *turn, 0.5]]), FRAME: np.zeros(1)})[POSES]
    np.testing.assert_allclose(pose[0], [0, -1, 0, 1, 1, 0, 0, 2, 0, 0, 1, 3, 0, 0, 0, 1], atol=1e-12)
