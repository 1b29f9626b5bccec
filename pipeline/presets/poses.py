"""The transform that gives the end effector's pose at each step, as a 4x4 matrix.

World models that are conditioned on motion read these poses from a layer of whole-episode latents. A pose is either
"measured", which means read from the dataset, or "composed", which means summed from the actions.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.presets.transforms import Columns, Transform
from roboshard.pipeline.sources import BadEpisode

POSES = "(poses)"  # the name of the column and of the track with the poses; no source has a column of this name


@dataclass(frozen=True)
class Poses(Transform):
    """Adds the column `POSES`, which is (steps, 16): each step's 4x4 matrix, row by row.

    Attributes:
        method: "measured" if the columns hold the pose itself, or "composed" if they hold each step's change.
        columns: The columns that, when joined, give x, y, z and a rotation, or a 4x4 matrix.
        rotation: How the rotation is written. "euler" turns about the fixed x, y and z, and "euler_zxy" about the
            fixed z, x and y. The others are "quaternion" (x, y, z, w), "axis_angle" and "matrix".
        dimensions: Which dimensions of the joined columns hold the pose. If empty, all of them do.
    """

    name = "poses"
    method: str
    columns: tuple[str, ...]
    rotation: str = "euler"
    dimensions: tuple[int, ...] = ()

    def record(self) -> dict[str, Any]:
        return {key: value for key, value in super().record().items() if value}

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.columns

    @property
    def outputs(self) -> tuple[str, ...]:
        return (POSES,)

    def __call__(self, columns: Columns) -> Columns:
        values = np.concatenate([columns[name] for name in self.columns], axis=1).astype(np.float64)
        if self.dimensions:
            values = values[:, list(self.dimensions)]
        if self.rotation == "matrix":
            return columns | {POSES: _read_matrices(values).reshape(-1, 16)}

        translations = values[:, :3]
        rotations = _rotation_matrices(values[:, 3:], self.rotation)
        poses = np.tile(np.eye(4), (len(values), 1, 1))
        if self.method == "measured":
            poses[:, :3, :3] = rotations
            poses[:, :3, 3] = translations
        else:
            # Pose t comes before action t. Both the translation and the rotation are in the frame of the robot's base.
            poses[1:, :3, 3] = np.cumsum(translations[:-1], axis=0)
            for step in range(1, len(poses)):
                poses[step, :3, :3] = rotations[step - 1] @ poses[step - 1, :3, :3]
        return columns | {POSES: poses.reshape(-1, 16)}


def relative_to_first(poses: Array) -> Array:
    """Return composed poses (steps, 16) as float32, moved so that the first is the identity."""
    matrices = poses.reshape(-1, 4, 4).astype(np.float64)
    matrices[:, :3, 3] -= matrices[0, :3, 3].copy()
    matrices[:, :3, :3] = matrices[:, :3, :3] @ matrices[0, :3, :3].T
    return matrices.reshape(-1, 16).astype(np.float32)


def _rotation_matrices(values: Array, kind: str) -> Array:
    """Return (steps, 3, 3) matrices for the rotations that stand in the first three or four columns of `values`."""
    from scipy.spatial.transform import Rotation

    values = np.array(values, np.float64)
    has_zero_quaternion = kind == "quaternion" and not values[:, :4].any(axis=1).all()
    if has_zero_quaternion or not np.isfinite(values).all():
        raise BadEpisode("not a finite number", "a pose of the end effector holds no rotation")
    rotation: Any
    if kind == "quaternion":
        rotation = Rotation.from_quat(values[:, :4])
    elif kind == "axis_angle":
        rotation = Rotation.from_rotvec(values[:, :3])
    else:
        rotation = Rotation.from_euler("zxy" if kind == "euler_zxy" else "xyz", values[:, :3])
    return np.asarray(rotation.as_matrix())


def _read_matrices(values: Array) -> Array:
    """Return (steps, 4, 4) matrices from the last 16 values of each step.

    Datasets store a matrix by rows or by columns. The right reading is the one whose last row is (0, 0, 0, 1).
    """
    if values.shape[1] >= 16 and np.isfinite(values).all():
        by_rows = values[:, -16:].reshape(-1, 4, 4)
        by_columns = by_rows.transpose(0, 2, 1)
        for poses in (by_rows, by_columns):
            if np.allclose(poses[:, 3], [0, 0, 0, 1], atol=1e-4):
                return poses
    raise BadEpisode("not a pose", "the end effector's 16 values are not a homogeneous matrix")
