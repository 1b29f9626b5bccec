"""The end effector's pose at each step, as a 4x4 matrix, for world models that are conditioned on motion."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.presets.transforms import Columns, Transform
from roboshard.pipeline.sources import BadEpisode

POSES = "(poses)"  # no source has a column of this name


def _rotations(values: Array, kind: str) -> Array:
    from scipy.spatial.transform import Rotation

    values = np.array(values, np.float64)
    if not np.isfinite(values).all() or (kind == "quaternion" and not values[:, :4].any(axis=1).all()):
        raise BadEpisode("not a finite number", "a pose of the end effector holds no rotation")
    rotation: Any
    if kind == "quaternion":
        rotation = Rotation.from_quat(values[:, :4])
    elif kind == "axis_angle":
        rotation = Rotation.from_rotvec(values[:, :3])
    else:
        rotation = Rotation.from_euler("zxy" if kind == "euler_zxy" else "xyz", values[:, :3])
    return np.asarray(rotation.as_matrix())


def _matrices(values: Array) -> Array:
    """From the last 16 values of each step. Where (0, 0, 0, 1) stands shows whether they go by rows or columns."""
    if values.shape[1] >= 16 and np.isfinite(values).all():
        by_rows = values[:, -16:].reshape(-1, 4, 4)
        for poses in (by_rows, by_rows.transpose(0, 2, 1)):
            if np.allclose(poses[:, 3], [0, 0, 0, 1], atol=1e-4):
                return poses
    raise BadEpisode("not a pose", "the end effector's 16 values are not a homogeneous matrix")


def from_first(poses: Array) -> Array:
    """Composed poses (steps, 16), as if the sums had begun at the first of them."""
    matrices = poses.reshape(-1, 4, 4).astype(np.float64)
    matrices[:, :3, 3] -= matrices[0, :3, 3].copy()
    matrices[:, :3, :3] = matrices[:, :3, :3] @ matrices[0, :3, :3].T
    return matrices.reshape(-1, 16).astype(np.float32)


@dataclass(frozen=True)
class Poses(Transform):
    """`columns`, joined, are x, y, z and a rotation: the pose itself if measured, or each step's change if composed."""

    name = "poses"
    method: str  # "measured" or "composed"
    columns: tuple[str, ...]
    # "euler" turns about the fixed x, y and z, and "euler_zxy" about the fixed z, x and y.
    rotation: str = "euler"  # or "quaternion" (x, y, z, w), "axis_angle" or "matrix"
    dimensions: tuple[int, ...] = ()  # of the joined columns, if not all of them are the pose

    def record(self) -> dict[str, Any]:
        return {key: value for key, value in super().record().items() if value}

    @property
    def needs(self) -> tuple[str, ...]:
        return self.columns

    @property
    def gives(self) -> tuple[str, ...]:
        return (POSES,)

    def __call__(self, columns: Columns) -> Columns:
        values = np.concatenate([columns[name] for name in self.columns], axis=1).astype(np.float64)
        values = values[:, list(self.dimensions)] if self.dimensions else values
        if self.rotation == "matrix":
            return columns | {POSES: _matrices(values).reshape(-1, 16)}
        poses, turns = np.tile(np.eye(4), (len(values), 1, 1)), _rotations(values[:, 3:], self.rotation)
        if self.method == "measured":
            poses[:, :3, :3], poses[:, :3, 3] = turns, values[:, :3]
        else:  # pose t comes before action t, and both parts of a change are in the base's frame
            poses[1:, :3, 3] = np.cumsum(values[:-1, :3], axis=0)
            for step in range(1, len(poses)):
                poses[step, :3, :3] = turns[step - 1] @ poses[step - 1, :3, :3]
        return columns | {POSES: poses.reshape(-1, 16)}
