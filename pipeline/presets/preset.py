"""What a preset is."""

from dataclasses import dataclass, field

from roboshard.pipeline.presets.transforms import Take, Transform
from roboshard.pipeline.recipe import Names
from roboshard.pipeline.sources import Description

_PREPARED = (256, 256)


@dataclass(frozen=True)
class Preset:
    """A flag overrides the matching field."""

    cameras: Names | None = None
    action: Names | None = None
    state: Names | None = None
    instruction: str | None = None
    transforms: tuple[Transform, ...] = ()
    fps: float | None = None  # RLDS does not store it
    unnormalized: Names = ()  # columns of the action
    bgr: Names = ()  # cameras whose channels were stored the other way round
    is_published_small: bool = False  # at 256x256, so that this size is no sign of a prepared copy
    pose: tuple[Names, str] | None = None  # the columns that hold the measured pose, and its form, as Poses takes them
    turns_by_euler_angles: bool = True  # whether its action's rotation is about the fixed x, y and z
    widths: dict[str, int] = field(default_factory=dict)  # more columns by which the dataset is known
    named: str = ""  # a pattern for the start of its name, if that is not the preset's

    def lacks(self, source: Description) -> list[str]:
        """The fields that it needs and the source does not have."""
        widths = {name: column.width for name, column in source.columns.items()}
        lacking = []
        for transform in self.transforms:
            lacking += [name for name in transform.needs if name not in widths]
            if isinstance(transform, Take) and (width := widths.get(transform.column)) and not transform.fits(width):
                lacking.append(f"a wider {transform.column}")
            widths |= dict.fromkeys(transform.gives)
        return list(dict.fromkeys(lacking + [name for name in (self.instruction,) if name and name not in widths]))

    def fits(self, source: Description) -> bool:
        made = {name for transform in self.transforms for name in transform.gives}
        return (
            not self.lacks(source)
            and {*(self.action or ()), *(self.state or ())} <= made | source.columns.keys()
            and set(self.cameras or ()) <= {camera.name for camera in source.cameras}
            and all(name in source.columns and source.columns[name].width == w for name, w in self.widths.items())
        )

    def reversed_cameras(self, source: Description) -> Names:
        """Copies from rlds_dataset_mod have the same name, and are already RGB. Their size gives them away."""
        originals = (camera for camera in source.cameras if camera.size != _PREPARED or self.is_published_small)
        return tuple(camera.key for camera in originals if camera.name in self.bgr)
