"""The presets for the Open X-Embodiment datasets, by name.

The datasets record their actions in many ways. Each preset's transforms turn them into the same seven values: a
translation (3), a rotation (3) and the gripper, with 1 for open. `Take(into, column, start, stop, rule)` makes the
column `into` by applying the named rule to `column[:, start:stop]`.
"""

from functools import partial

from roboshard.pipeline.presets.preset import PoseColumns, Preset
from roboshard.pipeline.presets.transforms import (
    Constant,
    DropSteps,
    FirstText,
    KeepIf,
    KeepIfContains,
    Take,
    Transform,
)

# Columns that are named more than once below.
_STATE = "observation/state"
_ROBOT_STATE = "observation/robot_state"
_CLOSEDNESS = "action/gripper_closedness_action"
_TOOL_POSE = "observation/base_pose_tool_reached"
_KUKA_TOOL_POSE = "observation/clip_function_input/base_pose_tool_reached"
_DROID_POSE = "observation/cartesian_position"
_FMB_POSE = "observation/eef_pose"

_standard_preset = partial(Preset, action=("translation", "rotation", "gripper"), unnormalized=("gripper",))
# For the datasets whose action is a dictionary, with fields such as action/world_vector.
_dict_action_preset = partial(
    _standard_preset, instruction="observation/natural_language_instruction", cameras=("image",)
)
# For the datasets whose action is one vector.
_vector_action_preset = partial(
    _standard_preset, instruction="language_instruction", cameras=("image", "wrist_image"), state=(_STATE,)
)
# For the datasets whose action is a pose to reach. Their columns have other names, because the loaders and
# --poses composed take "translation" and "rotation" to be changes.
_target_pose_preset = partial(_vector_action_preset, action=("position", "orientation", "gripper"))


def _motion(column: str, rule: str = "as_is") -> tuple[Transform, ...]:
    """Take the translation and the rotation from the first six dimensions of a column."""
    return Take("translation", column, 0, 3, rule), Take("rotation", column, 3, 6, rule)


def _gripper(column: str, rule: str, dimension: int = 0) -> Transform:
    """Take the gripper from one dimension of a column."""
    return Take("gripper", column, dimension, dimension + 1, rule)


# Transforms that several presets share.
_WORLD_TRANSLATION = Take("translation", "action/world_vector", 0, 3)
_WORLD_MOTION = (_WORLD_TRANSLATION, Take("rotation", "action/rotation_delta", 0, 3))
_MOTION_AND_RELATIVE_GRIPPER = (*_WORLD_MOTION, _gripper(_CLOSEDNESS, "relative_gripper"))
_MOTION_AND_INVERTED_GRIPPER = (*_WORLD_MOTION, _gripper(_CLOSEDNESS, "inverted"))
_SPLIT_ACTION_VECTOR = (*_motion("action"), _gripper("action", "inverted", dimension=6))
_NO_ROTATION = Constant("rotation", (0, 0, 0))
_FIRST_EIGHT_OF_STATE = Take("proprio", _STATE, 0, 8)
# As in OpenVLA, the change of the state replaces the commanded motion. The Bridge presets, which use this, also drop
# the first step, because its action is zero.
_MOTION_FROM_STATE = (*_motion(_STATE, "change_to_next"), DropSteps(last=1))

_MATRIX_IN_STATE = PoseColumns((_STATE,), "matrix")
_MATRIX_IN_STATE_EE = PoseColumns(("observation/state_ee",), "matrix")

PRESETS = {
    "fractal20220817_data": _dict_action_preset(
        fps=3,
        state=(_TOOL_POSE, "observation/gripper_closed"),
        name_pattern="fractal",
        transforms=_MOTION_AND_RELATIVE_GRIPPER,
        pose=PoseColumns((_TOOL_POSE,), "quaternion"),
    ),
    "kuka": _dict_action_preset(
        fps=10,
        state=(_KUKA_TOOL_POSE, "observation/gripper_closed"),
        transforms=(KeepIf("success"), *_MOTION_AND_RELATIVE_GRIPPER),
        pose=PoseColumns((_KUKA_TOOL_POSE,), "quaternion"),
    ),
    "bridge_oxe": _dict_action_preset(
        fps=5,
        state=(_STATE,),
        transforms=(DropSteps(first=1), _gripper("action/open_gripper", "as_is"), *_MOTION_FROM_STATE),
        pose=PoseColumns((_STATE,), "euler"),
        name_pattern="bridge",
    ),
    "bridge_dataset": _vector_action_preset(
        fps=5,
        cameras=("image_0", "image_1"),
        transforms=(DropSteps(first=1), _gripper("action", "binary_gripper", dimension=6), *_MOTION_FROM_STATE),
        pose=PoseColumns((_STATE,), "euler"),
        widths={_STATE: 7, "action": 7},
        name_pattern="bridge",
    ),
    "droid": _standard_preset(
        fps=15,
        cameras=("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"),
        state=(_DROID_POSE, "observation/gripper_position"),
        instruction="instruction",
        transforms=(
            KeepIfContains("episode_metadata/file_path", "/success/"),
            *_motion("action_dict/cartesian_velocity"),
            _gripper("action_dict/gripper_position", "one_minus"),
            FirstText(("language_instruction", "language_instruction_2", "language_instruction_3"), "instruction"),
        ),
        pose=PoseColumns((_DROID_POSE,), "euler"),
        name_pattern="droid|r2d2",
    ),
    "taco_play": _dict_action_preset(
        fps=15,
        cameras=("rgb_static", "rgb_gripper"),
        state=("proprio",),
        transforms=(
            Take("proprio", "observation/robot_obs", 0, 7),
            *_motion("action/rel_actions_world"),
            _gripper("action/rel_actions_world", "clipped", dimension=6),
        ),
        pose=PoseColumns(("observation/robot_obs",), "euler"),
    ),
    "jaco_play": _dict_action_preset(
        fps=10,
        cameras=("image", "image_wrist"),
        state=("observation/end_effector_cartesian_pos",),
        transforms=(_WORLD_TRANSLATION, _NO_ROTATION, _gripper(_CLOSEDNESS, "relative_gripper")),
    ),
    "berkeley_cable_routing": _dict_action_preset(
        fps=10,
        cameras=("image", "top_image", "wrist45_image"),
        state=(_ROBOT_STATE,),
        transforms=(*_WORLD_MOTION, Constant("gripper", (0,))),
    ),
    "roboturk": _dict_action_preset(fps=10, cameras=("front_rgb",), state=(), transforms=_MOTION_AND_INVERTED_GRIPPER),
    "viola": _dict_action_preset(
        fps=20,
        cameras=("agentview_rgb", "eye_in_hand_rgb"),
        state=("observation/joint_states", "observation/gripper_states"),
        transforms=_MOTION_AND_INVERTED_GRIPPER,
        pose=PoseColumns(("observation/ee_states",), "matrix"),
    ),
    "berkeley_autolab_ur5": _dict_action_preset(
        fps=5,
        cameras=("image", "hand_image"),
        bgr=("hand_image",),
        state=("proprio",),
        transforms=(Take("proprio", _ROBOT_STATE, 6, 14), *_MOTION_AND_RELATIVE_GRIPPER),
        pose=PoseColumns(("proprio",), "quaternion"),
    ),
    "toto": _dict_action_preset(
        fps=30, state=(_STATE,), transforms=(*_WORLD_MOTION, _gripper("action/open_gripper", "as_is"))
    ),
    "language_table": _standard_preset(
        fps=10,
        cameras=("rgb",),
        state=("observation/effector_translation",),
        instruction="instruction",
        action=("plane", "height", "rotation", "gripper"),
        transforms=(
            Take("plane", "action", 0, 2),
            Constant("height", (0,)),
            _NO_ROTATION,
            Constant("gripper", (1,)),
            Take("instruction", "observation/instruction", rule="code_points"),
        ),
        pose=PoseColumns(
            ("observation/effector_translation", "height", "rotation"), "euler"
        ),  # it moves in a plane, upright
    ),
    "bc_z": _dict_action_preset(
        fps=10,
        state=("observation/present/xyz", "observation/present/axis_angle", "observation/present/sensed_close"),
        transforms=(
            Take("translation", "action/future/xyz_residual", 0, 3),
            Take("rotation", "action/future/axis_angle_residual", 0, 3),
            _gripper("action/future/target_close", "one_minus"),
        ),
        pose=PoseColumns(("observation/present/xyz", "observation/present/axis_angle"), "axis_angle"),
    ),
    "furniture_bench": _vector_action_preset(
        fps=10,
        state=("pose", "opening"),
        transforms=(
            Take("pose", _STATE, 0, 7),
            Take("opening", _STATE, -1),
            Take("translation", "action", 0, 3),
            Take("rotation", "action", 3, 7, "quaternion_to_euler"),
            _gripper("action", "inverted", dimension=7),
        ),
        pose=PoseColumns(("pose",), "quaternion"),
        widths={_STATE: 35, "action": 8},
    ),
    "libero": _vector_action_preset(
        fps=20,
        name_pattern="liber_?o",
        transforms=_SPLIT_ACTION_VECTOR,
        pose=PoseColumns((_STATE,), "axis_angle"),
        widths={_STATE: 8, "observation/joint_state": 7},
    ),
    "stanford_hydra": _vector_action_preset(
        fps=10,
        bgr=("image", "wrist_image"),
        state=("position", "angles", "opening"),
        transforms=(
            Take("position", _STATE, 0, 3),
            Take("angles", _STATE, 7, 10),
            Take("opening", _STATE, -3, -2),
            *_motion("action"),
            _gripper("action", "one_minus", dimension=6),
        ),
        pose=PoseColumns(("position", "angles"), "euler"),
    ),
    "utaustin_mutex": _vector_action_preset(
        fps=20,
        bgr=("image", "wrist_image"),
        state=("proprio",),
        transforms=(_FIRST_EIGHT_OF_STATE, *_SPLIT_ACTION_VECTOR),
        pose=_MATRIX_IN_STATE,
    ),
    "berkeley_fanuc_manipulation": _vector_action_preset(
        fps=10,
        bgr=("image", "wrist_image"),
        state=("proprio",),
        transforms=(Take("proprio", _STATE, 0, 7), *_motion("action"), _gripper(_STATE, "one_minus", dimension=6)),
    ),
    "austin_buds": _vector_action_preset(
        fps=20, state=("proprio",), transforms=(_FIRST_EIGHT_OF_STATE, *_SPLIT_ACTION_VECTOR), pose=_MATRIX_IN_STATE
    ),
    "austin_sailor": _vector_action_preset(fps=20, transforms=_SPLIT_ACTION_VECTOR, pose=_MATRIX_IN_STATE_EE),
    "austin_sirius": _vector_action_preset(fps=20, transforms=_SPLIT_ACTION_VECTOR, pose=_MATRIX_IN_STATE_EE),
    "nyu_franka_play": _vector_action_preset(
        fps=3,
        cameras=("image", "image_additional_view"),
        state=("pose",),
        transforms=(
            Take("pose", _STATE, 7, 13),  # in both vectors the seven joints come first
            Take("translation", "action", 7, 10),
            Take("rotation", "action", 10, 13),
            _gripper("action", "clipped", dimension=13),
        ),
        pose=PoseColumns(("pose",), "euler"),
        widths={_STATE: 13, "action": 15},
    ),
    "ucsd_kitchen": _target_pose_preset(
        fps=2,
        cameras=("image",),
        state=("joints",),
        transforms=(
            Take("joints", _STATE, 0, 7),
            Take("position", "action", 0, 3),
            Take("orientation", "action", 3, 6),
            _gripper("action", "as_is", dimension=6),
        ),
        widths={_STATE: 21, "action": 8},
    ),
    "dlr_edan_shared_control": _vector_action_preset(
        fps=5,
        cameras=("image",),
        transforms=(*_motion("action"), _gripper("action", "one_minus", dimension=6)),
        pose=PoseColumns((_STATE,), "euler_zxy"),
        turns_by_euler_angles=False,
        widths={_STATE: 7, "action": 7},
    ),
    "iamlab_cmu_pickup_insert": _target_pose_preset(
        fps=20,
        state=("proprio",),
        transforms=(
            _FIRST_EIGHT_OF_STATE,
            Take("position", "action", 0, 3),
            Take("orientation", "action", 3, 7, "wxyz_to_euler"),  # its builder writes w first; OpenVLA reads it last
            _gripper("action", "as_is", dimension=7),
        ),
        widths={_STATE: 20, "action": 8},
    ),
    "cmu_stretch": _vector_action_preset(
        fps=10,
        cameras=("image",),
        transforms=(*_motion("action"), _gripper("action", "as_is", dimension=6)),
        widths={_STATE: 4, "action": 8},
    ),
    "fmb": _vector_action_preset(
        fps=10,
        cameras=("image_side_1", "image_side_2", "image_wrist_1"),
        bgr=("image_side_1", "image_side_2", "image_wrist_1", "image_wrist_2"),
        is_published_at_256=True,
        state=(_FMB_POSE, "observation/state_gripper_pose"),
        # Its robot closes the gripper at 1, though OpenVLA takes the value as it is.
        transforms=(*_motion("action"), _gripper("action", "one_minus", dimension=6)),
        pose=PoseColumns((_FMB_POSE,), "quaternion"),
        widths={_FMB_POSE: 7, "action": 7},
    ),
    "dobbe": _vector_action_preset(
        fps=30,  # a step for each frame of the video, though its robot acts at 3.75 Hz
        cameras=("wrist_image",),
        transforms=(*_motion("action"), _gripper("action", "as_is", dimension=6)),
        pose=PoseColumns(
            ("observation/xyz", "observation/quat"), "quaternion"
        ),  # the state's angles were derived from these
        turns_by_euler_angles=False,
        widths={_STATE: 7, "action": 7},
    ),
}
