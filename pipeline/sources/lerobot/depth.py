"""Converts LeRobot's depth videos, in which each pixel is a 12-bit code that stands for a distance."""

from dataclasses import dataclass

import numpy as np

from roboshard.transforms.depth import UNITS, Millimetres, to_millimetres

DEPTH_BITS = 12
_MAX_METRES = 1e6


@dataclass(frozen=True, slots=True)
class Quantization:
    """How distances were mapped to codes. The names and defaults are those of a feature's `info` in info.json.

    Attributes:
        depth_min: The distance of the lowest code, in metres.
        depth_max: The distance of the highest code, in metres.
        shift: Metres that are added to a distance before its logarithm is taken.
        use_log: Whether the codes are even steps of log(distance + shift). Otherwise they are even steps of distance.
    """

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    def __post_init__(self) -> None:
        has_range = 0 <= self.depth_min < self.depth_max < _MAX_METRES
        has_logarithm = 0 < self.depth_min + self.shift < _MAX_METRES
        if not has_range or (self.use_log and not has_logarithm):
            raise ValueError("depth_min, depth_max and shift give no range")

    def millimetres(self) -> Millimetres:
        """A lookup table of shape (4096,), with each code's distance in millimetres."""
        codes = 2**DEPTH_BITS
        if self.use_log:
            metres = np.geomspace(self.depth_min + self.shift, self.depth_max + self.shift, codes) - self.shift
        else:
            metres = np.linspace(self.depth_min, self.depth_max, codes)
        metres[0] = 0  # LeRobot clips a missing reading to the lowest code, and a distance of 0 means unknown
        return to_millimetres(metres, UNITS["m"])
