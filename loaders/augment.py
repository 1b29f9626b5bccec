"""`Augment`: the settings of the loader's random colour changes, warps and mirroring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from roboshard.config.settings import real
from roboshard.errors import ConfigError
from roboshard.loaders.options import Dimensions, PerDataset, parse_dimensions, per_dataset
from roboshard.loaders.sampling.permutation import derive_key, uniform
from roboshard.transforms.chunking import Ints, Mask

# Dimensions by position or name: one list for all datasets, or a list for each dataset.
MirrorDimensions = Sequence[int | str] | Mapping[str, Sequence[int | str]] | None

_MAX_DISTORTION = 0.5


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Augmentation settings, for `ShardLoader(..., augment=Augment(crop=1.0))`. Every number is from 0 to 1.

    The random choices depend only on the loader's data, its seed, the epoch and a sample's position, so a resumed run
    sees the same pictures. Each camera has its own, which all its steps in a history or a window share.

    Attributes:
        jitter: The probability that a picture's brightness, contrast, saturation and hue are changed.
        brightness: The largest change of brightness: 0.15 multiplies it by between 0.85 and 1.15.
        contrast: The largest change of contrast, in the same way.
        saturation: The largest change of saturation, in the same way.
        hue: The largest shift of hue, in either direction, as a fraction of the colour circle.
        grayscale: The probability that a picture is made grey. These pictures are chosen among the jittered ones first.
        perspective: The probability that a picture's corners are moved inwards.
        distortion: How far a corner can move, as a fraction of half the picture's side. It is 0.5 at most.
        crop: The probability that a picture is cropped at a random position, and scaled back to its size.
        crop_side: The fraction of the height and of the width that a crop keeps. It must be above 0.
        mirror: The probability that all of a sample's pictures are flipped left to right. "left" and "right" are then
            exchanged in its instruction. It needs `mirror_state` and `mirror_action`.
        mirror_state: The dimensions of the state, by position or name, whose raw value changes sign in a mirrored
            sample. Give one list, which may be empty, or `{dataset: list}`.
        mirror_action: The same for the action.

    Raises:
        ConfigError: A value is out of range, or is not a list of dimensions.
    """

    jitter: float = 0.5
    brightness: float = 0.15
    contrast: float = 0.15
    saturation: float = 0.15
    hue: float = 0.05
    grayscale: float = 0.025
    perspective: float = 0.3
    distortion: float = 0.15
    crop: float = 0.0
    crop_side: float = 0.9
    mirror: float = 0.0
    mirror_state: MirrorDimensions = None
    mirror_action: MirrorDimensions = None

    def __post_init__(self) -> None:
        parse_fraction = real(0, 1)
        for field in fields(self):
            if field.type is float:
                # A value may be text from a flag, so the parsed float replaces it, although the class is frozen.
                object.__setattr__(self, field.name, parse_fraction(field.name, getattr(self, field.name)))
        if self.distortion > _MAX_DISTORTION or self.crop_side == 0:
            raise ConfigError(f"distortion can be {_MAX_DISTORTION} at most, and crop_side must be above 0.")
        self.mirror_dimensions()  # raises if either list is malformed

    def mirror_dimensions(self) -> dict[str, PerDataset[Dimensions] | None]:
        """Return `mirror_state` and then `mirror_action` under those names, parsed. One that was not given is None."""
        parse = per_dataset(parse_dimensions)
        given = {"mirror_state": self.mirror_state, "mirror_action": self.mirror_action}
        return {name: None if value is None else parse(name, value) for name, value in given.items()}

    def draw_mirrored(self, key: int, positions: Ints) -> Mask | None:
        """Decide which samples are mirrored.

        Args:
            key: Seeds the draws.
            positions: (N,), each sample's position in the epoch.

        Returns:
            bool (N,), or None if `mirror` is 0.
        """
        if not self.mirror:
            return None
        return uniform(derive_key(key, "mirror"), positions, 1)[:, 0] < self.mirror
