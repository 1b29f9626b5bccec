"""What robomimic, LIBERO, Isaac Lab and ALOHA mean by the arrays in their HDF5 files.

The files do not say which arrays are the state, which way up the pictures are, or what unit depth has. These rules are
taken from the code of the programs that write them. An attribute's name may be a path into a JSON attribute, as in
"env_args/sim_args/dt".
"""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from roboshard.pipeline.sources.base import CameraInfo
from roboshard.pipeline.sources.hdf5.files import Attributes
from roboshard.transforms.depth import UNITS

ALOHA_CAMERAS = "observations/images/"  # how the keys of its cameras begin

# In each of these tables, the first entry that a dataset has in full is the default.
INSTRUCTIONS = ("problem_info/language_instruction", "ep_meta/lang", "instruction", "language_instruction")
_REWARDS = ("rewards", "reward")
_ACTIONS = (
    ("actions",),
    ("action", "base_action"),  # Mobile ALOHA, whose policies also drive its base
    ("action",),
)
_ROBOT_0 = ("obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos")
_ROBOT_1 = ("obs/robot1_eef_pos", "obs/robot1_eef_quat", "obs/robot1_gripper_qpos")
_STATES = (
    _ROBOT_0 + _ROBOT_1,  # robomimic, with two arms
    _ROBOT_0,  # robomimic
    ("obs/ee_states", "obs/gripper_states"),  # LIBERO
    ("obs/eef_pos", "obs/eef_quat", "obs/gripper_pos"),  # Isaac Lab
    ("observations/qpos",),  # ALOHA
    ("obs/joint_pos",),
    ("obs/state",),
    ("state",),
)
_RATE_ATTRIBUTES = ("env_args/env_kwargs/control_freq", "fps", "frame_rate")

_LIBERO_CAMERA = re.compile(r"obs/(agentview|eye_in_hand)_rgb")
_ROBOSUITE_ENV_TYPE = 1  # robomimic's number for its robosuite environments


class DefaultColumns(NamedTuple):
    """The columns that a build takes unless it is told otherwise. Those of the action and the state are joined."""

    action: tuple[str, ...]
    state: tuple[str, ...]
    instruction: str | None
    reward: str | None


def default_columns(numeric: Collection[str], texts: Collection[str]) -> DefaultColumns:
    """Choose the defaults, given the names of a dataset's columns of numbers and of its columns of text."""
    available = set(numeric)
    return DefaultColumns(
        action=next((names for names in _ACTIONS if available.issuperset(names)), ()),
        state=next((names for names in _STATES if available.issuperset(names)), ()),
        instruction=next((name for name in INSTRUCTIONS if name in texts), None),
        reward=next((name for name in _REWARDS if name in available), None),
    )


def stated_fps(attributes: Attributes) -> float | None:
    """The steps per second that an episode's attributes give, or None."""
    numbers = {name: value for name, value in attributes.items() if not isinstance(value, str) and 0 < value < 1e6}
    # Isaac Lab states the duration of a physics step, and how many of those make one control step.
    physics_seconds = numbers.get("env_args/sim_args/dt")
    physics_steps = numbers.get("env_args/sim_args/decimation")
    if physics_seconds and physics_steps:
        return round(1 / (physics_seconds * physics_steps), 6)
    for name in _RATE_ATTRIBUTES:
        if name in numbers:
            return float(numbers[name])
    return None


def camera_name(key: str) -> str:
    """Shorten a key: "observations/images/top" gives "top", and "observations/depth/top" gives "top_depth"."""
    name = re.sub(r"^(obs|observations?)/(images/)?", "", key)
    return re.sub(r"^(?:images_depth|depths?|depth_images)/(.+)", r"\1_depth", name)


def apply_to_camera(camera: CameraInfo, is_encoded: bool, keys: Collection[str], attributes: Attributes) -> CameraInfo:
    """Recognize the program that wrote an episode, and set a camera's row order, channel order and depth unit by it.

    Args:
        camera: One of the episode's cameras.
        is_encoded: Whether its steps are image files, and not arrays of pixels.
        keys: The keys of all the episode's arrays.
        attributes: The episode's attributes.
    """
    if camera.key.startswith("next_obs/"):
        camera = replace(camera, doubt=camera.doubt or "shows the step after")

    # OpenGL renders the bottom row first. robomimic flips its pictures before it saves them, and LIBERO does not.
    # OpenVLA's copy of LIBERO has no attributes, so LIBERO is also known by its cameras' names.
    image_convention = attributes.get("macros_image_convention")
    is_libero = any(map(_LIBERO_CAMERA.fullmatch, keys))
    camera = replace(camera, is_upside_down=image_convention == "opengl" or (is_libero and image_convention is None))

    if is_encoded and not camera.is_wide:
        # ALOHA hands RGB to OpenCV's encoder, which takes it for BGR. Other writers' channel order is unknown.
        is_aloha = camera.key.startswith(ALOHA_CAMERAS)
        camera = replace(camera, is_bgr=True if is_aloha else None)

    is_isaac = "env_args/sim_args/dt" in attributes or str(attributes.get("env_args/env_name")).startswith("Isaac")
    is_robomimic = attributes.get("env_args/type") == _ROBOSUITE_ENV_TYPE and not is_libero and image_convention is None
    return replace(camera, depth_unit=UNITS["m"]) if is_isaac or is_robomimic else camera
