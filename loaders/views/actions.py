"""What a version's actions are: positions, changes or grippers. `relative=` and `stride=` suit only some of them."""

import re
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from roboshard.errors import ConfigError
from roboshard.loaders.views.view import View
from roboshard.store import lineage

_GRIPPER = re.compile("grip|jaw|claw", re.IGNORECASE)
_VELOCITY = re.compile(r"(?<![a-z])vel(ocit[a-z]*)?(?![a-z])|qvel", re.IGNORECASE)
_MOTIONS = ("translation", "rotation", "plane")  # columns that the Open-X presets make of changes in the pose
_EPISODES, _STEPS = 64, 500  # that are looked at
_LAGS = 4  # steps within which a robot carries a command out
_FOLLOWS = 0.5  # the least correlation of a change with the state's own

Reals = NDArray[np.float64]


def recorded_gripper(view: View) -> tuple[int, float, float] | None:
    """If a preset changed the gripper: its place among a robot's actions, and its values for closed and open."""
    recorded = lineage.recorded_gripper(view.version)
    kept = [name for name in view.version.manifest.action.names if name in view.action.statistics.names]
    return (kept.index("gripper"), *recorded) if recorded and "gripper" in kept else None


def _correlations(first: Reals, second: Reals) -> Reals:
    """Of each column of one with each of the other. It is 0 for a constant column."""

    def standardized(values: Reals) -> Reals:
        spread = values.std(axis=0)
        return np.asarray((values - values.mean(axis=0)) / np.where(spread > 0, spread, 1))

    return standardized(first).T @ standardized(second) / len(first)


class Actions:
    """Judges by the preset that made them, by their names, and by how they go with the state in some episodes."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._names = view.action.statistics.names
        self._taken = lineage.taken(view.version)
        episodes = view.version.episodes
        chosen = episodes[:: -(-len(episodes) // _EPISODES)][["start", "length"]].tolist()
        rows = np.concatenate([start + np.arange(min(length - 1, _STEPS)) for start, length in chosen])
        self._actions = view.action.take(rows).astype(np.float64)
        self._states = view.state.take(rows).astype(np.float64)
        later = [view.state.take(np.minimum(rows + ahead, view.bounds(rows)[1])) for ahead in range(_LAGS + 1)]
        self._moves = np.diff(np.array(later, np.float64), axis=0)

    def is_gripper(self, place: int) -> bool:
        dimension = self._view.action.statistics.dimensions[place]
        is_switch = len(self._actions) > 2 and len(np.unique(self._actions[:, place])) == 2
        return dimension.exempt or is_switch or bool(_GRIPPER.search(dimension.name))

    def _recorded_as(self, place: int) -> str | None:
        """The source's column, if a preset made this dimension of a change in the pose."""
        column = self._names[place].partition("[")[0]
        taken = self._taken.get(column)
        return taken["column"] if taken and column in _MOTIONS else None

    @cached_property
    def _with_state(self) -> tuple[Reals, Reals]:
        """Each action's correlation with each dimension of the state, and with its change in one of the next steps."""
        with_moves = np.abs([_correlations(self._actions, move) for move in self._moves]).max(axis=0)
        return _correlations(self._actions, self._states), with_moves

    def _is_change(self, place: int, states: list[int]) -> bool:
        """Whether it says how the state will move, more than where it is."""
        if self._recorded_as(place):
            return True
        if len(self._actions) < 20 or not states or self.is_gripper(place):
            return False
        with_place, with_move = (abs(each[place, states]).max() for each in self._with_state)
        return bool(with_move > max(_FOLLOWS, with_place))

    def _is_velocity(self, place: int) -> bool:
        return bool(_VELOCITY.search(self._recorded_as(place) or self._names[place]))

    def changes(self) -> list[int]:
        """The dimensions that are displacements or velocities."""
        states = list(range(self._states.shape[1]))
        return [
            place for place in range(len(self._names)) if self._is_change(place, states) or self._is_velocity(place)
        ]

    def _listed(self, places: list[int]) -> str:
        names = [self._names[place] for place in places]
        return f"{self._view.name}'s actions {', '.join(names[:8])}{', ...' * (len(names) > 8)}"

    def check_relative(self, pairs: dict[int, int]) -> None:
        """`pairs` gives the state's dimension for each action's."""
        everything, states = list(range(self._states.shape[1])), self._view.state.statistics.names
        changes = [
            place
            for place, state in pairs.items()
            if self._is_change(place, [state])
            or self._is_change(place, everything)
            or (self._is_velocity(place) and not _VELOCITY.search(states[state]))
        ]
        if changes:
            found = f"{self._listed(changes)} are displacements or velocities, so the state cannot be taken from them"
            remedy = "Leave them out of relative, or if they are positions, set action_kind (--action-kind) to position"
            raise ConfigError(f"{found}. {remedy}.")

    def check_stride(self) -> None:
        states = list(range(self._states.shape[1]))
        changes = [place for place in range(len(self._names)) if self._is_change(place, states)]
        if steps := [place for place in changes if not self._is_velocity(place)]:
            found = f"{self._listed(steps)} are displacements, and a stride would drop part of the way"
            raise ConfigError(f"{found}. Leave out stride, or set action_kind to velocity or position if they are.")
