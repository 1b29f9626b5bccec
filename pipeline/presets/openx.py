"""Open X-Embodiment. Each action is translation (3), rotation (3) and the gripper, with 1 for open."""

from functools import partial

from roboshard.pipeline.presets.preset import Preset
from roboshard.pipeline.presets.transforms import (
    Constant,
    DropSteps,
    FirstText,
    KeepIf,
    KeepIfContains,
    Take,
    Transform,
)

_STATE, _ROBOT = "observation/state", "observation/robot_state"
_CLOSEDNESS = "action/gripper_closedness_action"
_TOOL = "observation/base_pose_tool_reached"
_KUKA_TOOL = "observation/clip_function_input/base_pose_tool_reached"
_DROID_POSE = "observation/cartesian_position"
_FMB_POSE = "observation/eef_pose"

_standard = partial(Preset, action=("translation", "rotation", "gripper"), unnormalized=("gripper",))
# Two families: one with a dictionary of actions, and one with an action vector.
_parts = partial(_standard, instruction="observation/natural_language_instruction", cameras=("image",))
_vector = partial(_standard, instruction="language_instruction", cameras=("image", "wrist_image"), state=(_STATE,))
# Where the action is a pose to reach. The loaders and --poses composed take "translation" and "rotation" for changes.
_absolute = partial(_vector, action=("position", "orientation", "gripper"))


def _motion(column: str, rule: str = "as_is") -> tuple[Transform, ...]:
    return Take("translation", column, 0, 3, rule), Take("rotation", column, 3, 6, rule)


def _gripper(column: str, rule: str, place: int = 0) -> Transform:
    return Take("gripper", column, place, place + 1, rule)


_WORLD = (Take("translation", "action/world_vector", 0, 3), Take("rotation", "action/rotation_delta", 0, 3))
_RELATIVE = (*_WORLD, _gripper(_CLOSEDNESS, "relative_gripper"))
_INVERTED = (*_WORLD, _gripper(_CLOSEDNESS, "inverted"))
_SEVEN = (*_motion("action"), _gripper("action", "inverted", 6))
_NO_ROTATION = Constant("rotation", (0, 0, 0))
_FIRST_EIGHT = Take("proprio", _STATE, 0, 8)
_IN_STATE = ((_STATE,), "matrix")
_STATE_EE = (("observation/state_ee",), "matrix")
# As OpenVLA has it: the first step's action is zero, and the motion that was reached replaces the command.
_REACHED = (*_motion(_STATE, "change_to_next"), DropSteps(last=1))

PRESETS = {
    "fractal20220817_data": _parts(
        fps=3,
        state=(_TOOL, "observation/gripper_closed"),
        named="fractal",
        transforms=_RELATIVE,
        pose=((_TOOL,), "quaternion"),
    ),
    "kuka": _parts(
        fps=10,
        state=(_KUKA_TOOL, "observation/gripper_closed"),
        transforms=(KeepIf("success"), *_RELATIVE),
        pose=((_KUKA_TOOL,), "quaternion"),
    ),
    "bridge_oxe": _parts(
        fps=5,
        state=(_STATE,),
        transforms=(DropSteps(first=1), _gripper("action/open_gripper", "as_is"), *_REACHED),
        pose=((_STATE,), "euler"),
        named="bridge",
    ),
    "bridge_dataset": _vector(
        fps=5,
        cameras=("image_0", "image_1"),
        transforms=(DropSteps(first=1), _gripper("action", "binary_gripper", 6), *_REACHED),
        pose=((_STATE,), "euler"),
        widths={_STATE: 7, "action": 7},
        named="bridge",
    ),
    "droid": _standard(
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
        pose=((_DROID_POSE,), "euler"),
        named="droid|r2d2",
    ),
    "taco_play": _parts(
        fps=15,
        cameras=("rgb_static", "rgb_gripper"),
        state=("proprio",),
        transforms=(
            Take("proprio", "observation/robot_obs", 0, 7),
            *_motion("action/rel_actions_world"),
            _gripper("action/rel_actions_world", "clipped", 6),
        ),
        pose=(("observation/robot_obs",), "euler"),
    ),
    "jaco_play": _parts(
        fps=10,
        cameras=("image", "image_wrist"),
        state=("observation/end_effector_cartesian_pos",),
        transforms=(_WORLD[0], _NO_ROTATION, _gripper(_CLOSEDNESS, "relative_gripper")),
    ),
    "berkeley_cable_routing": _parts(
        fps=10,
        cameras=("image", "top_image", "wrist45_image"),
        state=(_ROBOT,),
        transforms=(*_WORLD, Constant("gripper", (0,))),
    ),
    "roboturk": _parts(fps=10, cameras=("front_rgb",), state=(), transforms=_INVERTED),
    "viola": _parts(
        fps=20,
        cameras=("agentview_rgb", "eye_in_hand_rgb"),
        state=("observation/joint_states", "observation/gripper_states"),
        transforms=_INVERTED,
        pose=(("observation/ee_states",), "matrix"),
    ),
    "berkeley_autolab_ur5": _parts(
        fps=5,
        cameras=("image", "hand_image"),
        bgr=("hand_image",),
        state=("proprio",),
        transforms=(Take("proprio", _ROBOT, 6, 14), *_RELATIVE),
        pose=(("proprio",), "quaternion"),
    ),
    "toto": _parts(fps=30, state=(_STATE,), transforms=(*_WORLD, _gripper("action/open_gripper", "as_is"))),
    "language_table": _standard(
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
        pose=(("observation/effector_translation", "height", "rotation"), "euler"),  # it moves in a plane, upright
    ),
    "bc_z": _parts(
        fps=10,
        state=("observation/present/xyz", "observation/present/axis_angle", "observation/present/sensed_close"),
        transforms=(
            Take("translation", "action/future/xyz_residual", 0, 3),
            Take("rotation", "action/future/axis_angle_residual", 0, 3),
            _gripper("action/future/target_close", "one_minus"),
        ),
        pose=(("observation/present/xyz", "observation/present/axis_angle"), "axis_angle"),
    ),
    "furniture_bench": _vector(
        fps=10,
        state=("pose", "opening"),
        transforms=(
            Take("pose", _STATE, 0, 7),
            Take("opening", _STATE, -1),
            Take("translation", "action", 0, 3),
            Take("rotation", "action", 3, 7, "quaternion_to_euler"),
            _gripper("action", "inverted", 7),
        ),
        pose=(("pose",), "quaternion"),
        widths={_STATE: 35, "action": 8},
    ),
    "libero": _vector(
        fps=20,
        named="liber_?o",
        transforms=_SEVEN,
        pose=((_STATE,), "axis_angle"),
        widths={_STATE: 8, "observation/joint_state": 7},
    ),
    "stanford_hydra": _vector(
        fps=10,
        bgr=("image", "wrist_image"),
        state=("position", "angles", "opening"),
        transforms=(
            Take("position", _STATE, 0, 3),
            Take("angles", _STATE, 7, 10),
            Take("opening", _STATE, -3, -2),
            *_motion("action"),
            _gripper("action", "one_minus", 6),
        ),
        pose=(("position", "angles"), "euler"),
    ),
    "utaustin_mutex": _vector(
        fps=20, bgr=("image", "wrist_image"), state=("proprio",), transforms=(_FIRST_EIGHT, *_SEVEN), pose=_IN_STATE
    ),
    "berkeley_fanuc_manipulation": _vector(
        fps=10,
        bgr=("image", "wrist_image"),
        state=("proprio",),
        transforms=(Take("proprio", _STATE, 0, 7), *_motion("action"), _gripper(_STATE, "one_minus", 6)),
    ),
    "austin_buds": _vector(fps=20, state=("proprio",), transforms=(_FIRST_EIGHT, *_SEVEN), pose=_IN_STATE),
    "austin_sailor": _vector(fps=20, transforms=_SEVEN, pose=_STATE_EE),
    "austin_sirius": _vector(fps=20, transforms=_SEVEN, pose=_STATE_EE),
    "nyu_franka_play": _vector(
        fps=3,
        cameras=("image", "image_additional_view"),
        state=("pose",),
        transforms=(
            Take("pose", _STATE, 7, 13),  # in both vectors the seven joints come first
            Take("translation", "action", 7, 10),
            Take("rotation", "action", 10, 13),
            _gripper("action", "clipped", 13),
        ),
        pose=(("pose",), "euler"),
        widths={_STATE: 13, "action": 15},
    ),
    "ucsd_kitchen": _absolute(
        fps=2,
        cameras=("image",),
        state=("joints",),
        transforms=(
            Take("joints", _STATE, 0, 7),
            Take("position", "action", 0, 3),
            Take("orientation", "action", 3, 6),
            _gripper("action", "as_is", 6),
        ),
        widths={_STATE: 21, "action": 8},
    ),
    "dlr_edan_shared_control": _vector(
        fps=5,
        cameras=("image",),
        transforms=(*_motion("action"), _gripper("action", "one_minus", 6)),
        pose=((_STATE,), "euler_zxy"),
        turns_by_euler_angles=False,
        widths={_STATE: 7, "action": 7},
    ),
    "iamlab_cmu_pickup_insert": _absolute(
        fps=20,
        state=("proprio",),
        transforms=(
            _FIRST_EIGHT,
            Take("position", "action", 0, 3),
            Take("orientation", "action", 3, 7, "wxyz_to_euler"),  # its builder writes w first; OpenVLA reads it last
            _gripper("action", "as_is", 7),
        ),
        widths={_STATE: 20, "action": 8},
    ),
    "cmu_stretch": _vector(
        fps=10,
        cameras=("image",),
        transforms=(*_motion("action"), _gripper("action", "as_is", 6)),
        widths={_STATE: 4, "action": 8},
    ),
    "fmb": _vector(
        fps=10,
        cameras=("image_side_1", "image_side_2", "image_wrist_1"),
        bgr=("image_side_1", "image_side_2", "image_wrist_1", "image_wrist_2"),
        is_published_small=True,
        state=(_FMB_POSE, "observation/state_gripper_pose"),
        # Its robot closes the gripper at 1, though OpenVLA takes the value as it is.
        transforms=(*_motion("action"), _gripper("action", "one_minus", 6)),
        pose=((_FMB_POSE,), "quaternion"),
        widths={_FMB_POSE: 7, "action": 7},
    ),
    "dobbe": _vector(
        fps=30,  # a step for each frame of the video, though its robot acts at 3.75 Hz
        cameras=("wrist_image",),
        transforms=(*_motion("action"), _gripper("action", "as_is", 6)),
        pose=(("observation/xyz", "observation/quat"), "quaternion"),  # the state's angles were derived from these
        turns_by_euler_angles=False,
        widths={_STATE: 7, "action": 7},
    ),
}
