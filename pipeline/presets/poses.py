"""The end effector's pose at each step, as a 4x4 matrix, for world models that are conditioned on motion."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.presets.transforms import FRAME, Columns, Transform
from pipeline.sources import BadEpisode
from roboshard.npy import Array

POSES = "(poses)"  # no source has a column of this name


def _rotations(values: Array, kind: str) -> Array:
    from scipy.spatial.transform import Rotation

    values = np.array(values, np.float64)
    if not np.isfinite(values).all() or (kind == "quaternion" and not values[:, :4].any(axis=1).all()):
        raise BadEpisode("not a finite number", "a pose of the end effector holds no rotation")
    rotation: Any
    if kind == "quaternion":
        rotation = Rotation.from_quat(values[:, :4])
    else:
        rotation = (
            Rotation.from_rotvec(values[:, :3]) if kind == "axis_angle" else Rotation.from_euler("xyz", values[:, :3])
        )
    return np.asarray(rotation.as_matrix())


@dataclass(frozen=True)
class Poses(Transform):
    """`columns`, joined, are x, y, z and a rotation: the pose itself if measured, or each step's change if composed."""

    name = "poses"
    method: str  # "measured", "composed", or "unavailable", which gives the identity throughout
    columns: tuple[str, ...] = ()
    rotation: str = "euler"  # about the fixed x, y and z; or "quaternion" (x, y, z, w), or "axis_angle"

    @property
    def needs(self) -> tuple[str, ...]:
        return self.columns

    @property
    def gives(self) -> tuple[str, ...]:
        return (POSES,)

    def __call__(self, columns: Columns) -> Columns:
        poses = np.tile(np.eye(4), (len(columns[FRAME]), 1, 1))
        if self.columns:
            values = np.concatenate([columns[name] for name in self.columns], axis=1).astype(np.float64)
            turns = _rotations(values[:, 3:], self.rotation)
            if self.method == "measured":
                poses[:, :3, :3], poses[:, :3, 3] = turns, values[:, :3]
            else:  # pose t comes before action t, and both parts of a change are in the base's frame
                poses[1:, :3, 3] = np.cumsum(values[:-1, :3], axis=0)
                for step in range(1, len(poses)):
                    poses[step, :3, :3] = turns[step - 1] @ poses[step - 1, :3, :3]
        return columns | {POSES: poses.reshape(-1, 16)}
