"""The `Preset` record: the usual build settings for one known dataset, and the checks that a source suits them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from roboshard.pipeline.presets.transforms import Take, Transform
from roboshard.pipeline.recipe import Names
from roboshard.pipeline.sources import Description

# The tool rlds_dataset_mod writes copies of Open-X datasets with pictures of this size, and turns BGR into RGB.
_CONVERTED_COPY_SIZE = (256, 256)


class PoseColumns(NamedTuple):
    """Where a dataset has the measured pose of its end effector.

    Attributes:
        columns: The columns that, when joined, give x, y, z and a rotation, or a 4x4 matrix.
        rotation: How the rotation is written: "euler", "euler_zxy", "quaternion", "axis_angle" or "matrix".
    """

    columns: Names
    rotation: str


@dataclass(frozen=True)
class Preset:
    """The usual choices for a known dataset. A build's flag overrides the field of the same name.

    Attributes:
        cameras: The cameras to store, in order. None leaves the choice to the source, here and in the next three.
        action: The columns that are joined into the action. The transforms may make them.
        state: The columns that are joined into the state.
        instruction: The text column that holds the instruction.
        transforms: The changes that are made to each episode's columns, in order.
        fps: Steps a second, which RLDS does not store.
        unnormalized: The columns of the action that are never normalized, such as the gripper.
        bgr: The cameras whose pictures were published with red and blue swapped.
        is_published_at_256: Whether the original pictures are 256x256, so that this size is no sign of a copy that
            was converted to RGB.
        pose: Where the measured pose of the end effector is, if the dataset has one.
        turns_by_euler_angles: Whether the action's rotation is three angles about the fixed x, y and z axes.
        widths: Columns and their widths, which a source must have to be recognized as this dataset.
        name_pattern: A regular expression for the start of the dataset's name. If empty, the preset's name is used.
    """

    cameras: Names | None = None
    action: Names | None = None
    state: Names | None = None
    instruction: str | None = None
    transforms: tuple[Transform, ...] = ()
    fps: float | None = None
    unnormalized: Names = ()
    bgr: Names = ()
    is_published_at_256: bool = False
    pose: PoseColumns | None = None
    turns_by_euler_angles: bool = True
    widths: dict[str, int] = field(default_factory=dict)
    name_pattern: str = ""

    def missing_columns(self, description: Description) -> list[str]:
        """List what the transforms and the instruction need and the source lacks, in words for an error message."""
        widths = {name: column.width for name, column in description.columns.items()}
        missing = []
        for transform in self.transforms:
            missing += [name for name in transform.inputs if name not in widths]
            if isinstance(transform, Take):
                width = widths.get(transform.column)
                if width and not transform.fits(width):
                    missing.append(f"a wider {transform.column}")
            for name in transform.outputs:
                widths[name] = None  # later transforms can read it, and its width is not known
        if self.instruction and self.instruction not in widths:
            missing.append(self.instruction)
        return list(dict.fromkeys(missing))

    def fits(self, description: Description) -> bool:
        """Return whether a source has every column and camera that this preset names, with the expected widths."""
        if self.missing_columns(description):
            return False
        available = set(description.columns)
        for transform in self.transforms:
            available.update(transform.outputs)
        if not available.issuperset(self.action or ()) or not available.issuperset(self.state or ()):
            return False
        camera_names = {camera.name for camera in description.cameras}
        if not camera_names.issuperset(self.cameras or ()):
            return False
        declared_widths = {name: column.width for name, column in description.columns.items()}
        return all(declared_widths.get(name) == width for name, width in self.widths.items())

    def bgr_camera_keys(self, description: Description) -> Names:
        """Return the keys of the source's cameras whose red and blue must be swapped.

        A copy from rlds_dataset_mod has the same name as the original, but is RGB already. Only its size shows that.
        """
        keys = []
        for camera in description.cameras:
            is_converted_copy = camera.size == _CONVERTED_COPY_SIZE and not self.is_published_at_256
            if camera.name in self.bgr and not is_converted_copy:
                keys.append(camera.key)
        return tuple(keys)
