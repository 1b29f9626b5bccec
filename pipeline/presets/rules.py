"""The functions that a preset can apply to one column of an episode, listed by name in `RULES`.

Each takes an array (steps, width) and returns one row for each step. Datasets record the gripper in many ways, and the
rules for it all return 1 for open and 0 for closed. The names in `RULES` are stored in manifests, so they must stay.
"""

from collections.abc import Callable

import numpy as np

from roboshard.format.npy import Array

_FIRST_SURROGATE = 0xD800  # code points from here on are replaced, since a lone surrogate cannot be encoded


def _relative_gripper(commands: Array) -> Array:
    """Turn commands to open (below -0.1) or close (above 0.1) into the gripper's state. Other values change nothing.

    Before its first command the gripper is in the opposite state to that command. Without any command it is open.
    """
    command_steps = np.flatnonzero(abs(commands[:, 0]) > np.float32(0.1))
    if not len(command_steps):
        return np.ones(commands.shape)
    # For each step, the position in `command_steps` of the latest command, or -1 before the first one.
    latest = command_steps.searchsorted(np.arange(len(commands)), side="right") - 1
    is_open = commands[command_steps[np.maximum(latest, 0)]] < 0
    is_before_first = latest < 0
    is_open[is_before_first] = ~is_open[is_before_first]
    return np.asarray(is_open, np.float32)


def _binary_gripper(openness: Array) -> Array:
    """Round a continuous opening to 1 (above 0.95) or 0 (below 0.05).

    A step in between is on its way, so it gets the value of the next step that is clearly open or closed. If no such
    step follows, it gets the episode's last value.
    """
    values = openness[:, 0]
    clear_steps = np.flatnonzero((values > np.float32(0.95)) | (values < np.float32(0.05)))
    targets = np.append(values[clear_steps] > 0.5, values[-1])
    next_target = clear_steps.searchsorted(np.arange(len(values)))
    return np.asarray(targets[next_target][:, None])


def _quaternion_to_euler(quaternions: Array) -> Array:
    """Turn (x, y, z, w) into roll, pitch and yaw about the fixed axes. A zero quaternion makes every step NaN."""
    from scipy.spatial.transform import Rotation

    if not np.linalg.norm(quaternions, axis=1).all():
        return np.full((len(quaternions), 3), np.nan)
    return np.asarray(Rotation.from_quat(np.array(quaternions)).as_euler("xyz"))


def _code_points_to_text(codes: Array) -> Array:
    """Turn rows of Unicode code points, padded with zeros, into an array (steps,) of str."""
    texts = []
    for row in codes.tolist():
        padded = "".join(chr(code) if 0 <= code < _FIRST_SURROGATE else "\ufffd" for code in row)
        texts.append(padded.partition("\0")[0])
    return np.array(texts, object)


RULES: dict[str, Callable[[Array], Array]] = {
    "as_is": lambda values: values,
    "relative_gripper": _relative_gripper,
    "binary_gripper": _binary_gripper,
    "clipped": lambda values: np.clip(values, 0, 1),
    "inverted": lambda values: 1 - np.clip(values, 0, 1),
    "one_minus": lambda values: 1 - values,
    # The last step has no next one and gets 0, so a preset that uses this rule drops that step.
    "change_to_next": lambda values: np.diff(values, axis=0, append=values[-1:]),
    "quaternion_to_euler": _quaternion_to_euler,
    "wxyz_to_euler": lambda quaternions: _quaternion_to_euler(quaternions[:, [1, 2, 3, 0]]),
    "code_points": _code_points_to_text,
}
