"""Guesses whether each dimension of a dataset's action is a position, a displacement, a velocity or a gripper.

Datasets rarely say, and two loader options depend on it. `relative=` subtracts the state, which suits only positions.
`stride=` skips actions, which would lose part of the way if they are displacements. Both are checked here, and the
option `action_kind=` overrides the guess. Offline evaluation also uses the guess, for its stand-still baseline.
"""

import math
import re
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from roboshard.errors import ConfigError
from roboshard.loaders.views.view import View
from roboshard.store import lineage
from roboshard.transforms.chunking import Ints

_GRIPPER_NAME = re.compile("grip|jaw|claw", re.IGNORECASE)
_VELOCITY_NAME = re.compile(r"(?<![a-z])vel(ocit[a-z]*)?(?![a-z])|qvel", re.IGNORECASE)
_PRESET_MOTION_COLUMNS = ("translation", "rotation", "plane")  # what the Open-X presets call changes of the pose

_MAX_EPISODES = 64  # The guess looks at this many evenly spaced episodes,
_MAX_STEPS = 500  # and at this many steps from the start of each.
_MIN_STEPS = 20  # With fewer steps than this in all, correlations are not trusted.
_MAX_LAG = 4  # A robot is expected to carry out a command within this many steps.
_MIN_CORRELATION = 0.5  # An action must correlate with the state's change by more than this to count as a change.
_MAX_NAMES_IN_MESSAGE = 8

Reals = NDArray[np.float64]


def recorded_gripper(view: View) -> tuple[int, float, float] | None:
    """Describe how to undo a build preset's rescaling of the gripper to 0 (closed) .. 1 (open).

    Returns:
        The gripper's index in the action that a robot is sent, the recorded value for closed, and that for open.
        None if no preset rescaled the gripper, or if the view drops that dimension.
    """
    recorded_values = lineage.recorded_gripper(view.version)
    # A robot is sent the dimensions that the view keeps, in their recorded order.
    robot_names = [name for name in view.version.manifest.action.names if name in view.action.statistics.names]
    if not recorded_values or "gripper" not in robot_names:
        return None
    closed, opened = recorded_values
    return robot_names.index("gripper"), closed, opened


class ActionClassifier:
    """Classifies the dimensions of one view's action, each of which is given by its index.

    The evidence is the build preset that made a dimension, its name, and how it correlates with the state in a sample
    of the episodes. A "change" is a displacement or a velocity: it says how the state will move, not where it will be.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._names = view.action.statistics.names
        self._preset_columns = lineage.taken(view.version)

        rows = _sample_rows(view)
        self._actions = view.action.take(rows).astype(np.float64)  # (N, A)
        self._states = view.state.take(rows).astype(np.float64)  # (N, S)
        self._all_state_indices = list(range(self._states.shape[1]))

        _, last_rows = view.version.episode_bounds(rows)
        later_states = [view.state.take(np.minimum(rows + lag, last_rows)) for lag in range(_MAX_LAG + 1)]
        self._state_changes = np.diff(np.array(later_states, np.float64), axis=0)  # (_MAX_LAG, N, S)

    def is_gripper(self, index: int) -> bool:
        """Whether a dimension is exempt from normalization, takes only two values, or is named like a gripper."""
        dimension = self._view.action.statistics.dimensions[index]
        has_two_values = len(self._actions) > 2 and len(np.unique(self._actions[:, index])) == 2
        return dimension.exempt or has_two_values or bool(_GRIPPER_NAME.search(dimension.name))

    def changes(self) -> list[int]:
        """Return the dimensions that are displacements or velocities."""
        return [
            index
            for index in range(len(self._names))
            if self._is_change(index, self._all_state_indices) or self._is_velocity(index)
        ]

    def check_relative(self, pairs: dict[int, int]) -> None:
        """Refuse to subtract the state from a change. `pairs` maps action dimensions to state dimensions."""
        state_names = self._view.state.statistics.names
        refused = []
        for index, state_index in pairs.items():
            is_change = self._is_change(index, [state_index]) or self._is_change(index, self._all_state_indices)
            # A commanded velocity may be counted from a measured velocity, but not from a position.
            is_velocity_from_position = self._is_velocity(index) and not _VELOCITY_NAME.search(state_names[state_index])
            if is_change or is_velocity_from_position:
                refused.append(index)
        if refused:
            raise ConfigError(
                f"{self._describe(refused)} are displacements or velocities, so the state cannot be taken from them. "
                "Leave them out of relative, or if they are positions, set action_kind (--action-kind) to position."
            )

    def check_stride(self) -> None:
        """Refuse to skip steps if any dimension is a displacement."""
        displacements = [
            index
            for index in range(len(self._names))
            if self._is_change(index, self._all_state_indices) and not self._is_velocity(index)
        ]
        if displacements:
            raise ConfigError(
                f"{self._describe(displacements)} are displacements, and a stride would drop part of the way. "
                "Leave out stride, or set action_kind to velocity or position if they are."
            )

    def _is_change(self, index: int, state_indices: list[int]) -> bool:
        """Whether a dimension follows the changes of these state dimensions more closely than their values."""
        if self._preset_motion_source(index):
            return True
        if len(self._actions) < _MIN_STEPS or not state_indices or self.is_gripper(index):
            return False
        with_value = self._correlation_with_state[index, state_indices].max()
        with_change = self._correlation_with_state_change[index, state_indices].max()
        return bool(with_change > max(_MIN_CORRELATION, with_value))

    def _is_velocity(self, index: int) -> bool:
        """Whether a dimension, or the source column that a preset made it from, is named like a velocity."""
        name = self._preset_motion_source(index) or self._names[index]
        return bool(_VELOCITY_NAME.search(name))

    def _preset_motion_source(self, index: int) -> str | None:
        """If a preset made this dimension as a change of the pose, return the source dataset's column for it."""
        column = self._names[index].partition("[")[0]  # "translation[0]" is in the column "translation"
        preset_column = self._preset_columns.get(column)
        if preset_column and column in _PRESET_MOTION_COLUMNS:
            source_column: str = preset_column["column"]
            return source_column
        return None

    @cached_property
    def _correlation_with_state(self) -> Reals:
        """(A, S): the absolute correlation of each action dimension with each state dimension."""
        return np.abs(_correlations(self._actions, self._states))

    @cached_property
    def _correlation_with_state_change(self) -> Reals:
        """(A, S): the absolute correlation with the state's change, at the lag where it is the highest."""
        by_lag = [_correlations(self._actions, change) for change in self._state_changes]
        return np.asarray(np.abs(by_lag).max(axis=0))

    def _describe(self, indices: list[int]) -> str:
        """Name these dimensions for a message, as in "arm's actions x, y, z"."""
        names = [self._names[index] for index in indices[:_MAX_NAMES_IN_MESSAGE]]
        if len(indices) > _MAX_NAMES_IN_MESSAGE:
            names.append("...")
        return f"{self._view.name}'s actions {', '.join(names)}"


def _sample_rows(view: View) -> Ints:
    """Return the rows that the guess looks at. An episode's last step is left out, since no change follows it."""
    episodes = view.version.episodes
    episode_spacing = math.ceil(len(episodes) / _MAX_EPISODES)
    spans = episodes[::episode_spacing][["start", "length"]].tolist()
    return np.concatenate([start + np.arange(min(length - 1, _MAX_STEPS)) for start, length in spans])


def _correlations(first: Reals, second: Reals) -> Reals:
    """Correlate each column of (N, a) with each column of (N, b), giving (a, b). A constant column gives 0."""

    def standardize(values: Reals) -> Reals:
        std = values.std(axis=0)
        return np.asarray((values - values.mean(axis=0)) / np.where(std > 0, std, 1))

    return standardize(first).T @ standardize(second) / len(first)
