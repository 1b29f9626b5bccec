"""Draws the random parameters of augmentation: a colour matrix, a homography and a mirror flag for each picture.

They depend only on a key and the sample's position in the epoch, so a resumed run gets the same ones. The workers apply
them with OpenCV, and a GPU applies them with torch.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roboshard.loaders.augment import Augment
from roboshard.loaders.sampling.permutation import uniform
from roboshard.transforms.chunking import Ints, Mask

Reals = NDArray[np.float64]

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # the brightness of red, green and blue

# Each picture draws 17 uniform numbers from [0, 1), which are used as follows.
_DRAWS_PER_PICTURE = 17
_COLOUR_CHANCE = 0  # decides both jitter and grayscale
_COLOUR_AMOUNTS = slice(1, 5)  # brightness, contrast, saturation and hue
_PERSPECTIVE_CHANCE = 5
_CORNER_SHIFTS = slice(6, 14)  # x and y for each of four corners
_CROP_CHANCE = 14
_CROP_CENTRE = slice(15, 17)  # x and y
_WARP_DRAWS = slice(_PERSPECTIVE_CHANCE, None)

# Multiplying a colour by this matrix gives the cross product of the unit grey axis with it.
_GREY_AXIS_CROSS = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
_CORNERS = np.array([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])  # (x, y), in a picture that spans -1 .. 1


class AugmentParams(NamedTuple):
    """How each camera of N samples is changed. A picture is recoloured, then warped, then mirrored.

    Attributes:
        recoloured: bool (N, cameras).
        colour_maps: (N, cameras, 3, 4). A pixel's new colour is this matrix times (R, G, B, the picture's mean luma).
        warped: bool (N, cameras).
        homographies: (N, cameras, 3, 3). Each maps a point of the result to the point of the original from which it
            is taken, with both pictures spanning -1 .. 1.
        mirrored: bool (N, cameras), which is the same for all of a sample's cameras.
    """

    recoloured: Mask
    colour_maps: Reals
    warped: Mask
    homographies: Reals
    mirrored: Mask

    def take(self, samples: slice) -> "AugmentParams":
        """Return the parameters of some of the samples."""
        return AugmentParams._make(column[samples] for column in self)


def draw_augment_params(
    augment: Augment, key: int, positions: Ints, cameras: int, has_depth: bool = False
) -> AugmentParams:
    """Draw the parameters for some samples.

    Args:
        augment: The probabilities and strengths.
        key: Seeds the draws.
        positions: (N,), each sample's position in the epoch.
        cameras: The number of cameras in a sample.
        has_depth: Whether samples have depth maps. Nothing records which camera a depth map is aligned with, so all
            cameras then get the first camera's warp, which the depth maps also get.
    """
    if has_depth:
        cameras = max(cameras, 1)  # the depth maps need a warp even if there is no picture
    shape = (len(positions), cameras)
    draws_by_camera = uniform(key, positions, cameras * _DRAWS_PER_PICTURE).reshape(*shape, _DRAWS_PER_PICTURE)
    if has_depth:
        draws_by_camera[:, 1:, _WARP_DRAWS] = draws_by_camera[:, :1, _WARP_DRAWS]
    draws = draws_by_camera.reshape(-1, _DRAWS_PER_PICTURE)

    recoloured = draws[:, _COLOUR_CHANCE] < max(augment.jitter, augment.grayscale)
    has_perspective = draws[:, _PERSPECTIVE_CHANCE] < augment.perspective
    is_cropped = draws[:, _CROP_CHANCE] < augment.crop
    mirrored = augment.draw_mirrored(key, positions)
    if mirrored is None:
        mirrored = np.zeros(len(positions), bool)
    return AugmentParams(
        recoloured=recoloured.reshape(shape),
        colour_maps=_colour_maps(augment, draws).reshape(*shape, 3, 4),
        warped=(has_perspective | is_cropped).reshape(shape),
        homographies=_homographies(augment, draws, has_perspective, is_cropped).reshape(*shape, 3, 3),
        mirrored=np.repeat(mirrored[:, None], cameras, axis=1),
    )


def _colour_maps(augment: Augment, draws: Reals) -> Reals:
    """Return (pictures, 3, 4). Brightness, contrast, saturation and hue are all linear, so one matrix does all four."""
    is_jittered = draws[:, _COLOUR_CHANCE] < augment.jitter
    is_grey = draws[:, _COLOUR_CHANCE] < augment.grayscale
    strengths = np.array([augment.brightness, augment.contrast, augment.saturation, augment.hue])
    amounts = np.where(is_jittered[:, None], (2 * draws[:, _COLOUR_AMOUNTS] - 1) * strengths, 0.0)
    brightness, contrast, saturation, hue = amounts.T

    # Saturation blends a colour with its own luma. Grayscale is a factor of 0.
    saturation_factor = np.where(is_grey, 0.0, 1 + saturation)[:, None, None]
    saturate = saturation_factor * np.eye(3) + (1 - saturation_factor) * LUMA_WEIGHTS
    # Hue rotates a colour about the grey axis, by Rodrigues' formula.
    angle = 2 * np.pi * hue[:, None, None]
    cross = _GREY_AXIS_CROSS
    rotate_hue = np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * (cross @ cross)
    # Contrast scales a colour's distance from the picture's mean luma, which is the fourth column's input.
    maps = np.empty((len(draws), 3, 4))
    maps[:, :, :3] = (rotate_hue @ saturate) * (1 + contrast)[:, None, None]
    maps[:, :, 3] = -contrast[:, None]
    return np.asarray(maps * (1 + brightness)[:, None, None])


def _homographies(augment: Augment, draws: Reals, has_perspective: Mask, is_cropped: Mask) -> Reals:
    """Return (pictures, 3, 3), which map a point of the result to the point of the original that it shows.

    The crop picks four corners in the original. Perspective moves inwards the places where those land in the result,
    so that the picture shrinks and tilts.
    """
    crop_side = np.where(is_cropped, augment.crop_side, 1.0)[:, None, None]
    crop_centre = (2 * draws[:, None, _CROP_CENTRE] - 1) * (1 - crop_side)
    corners_in_original = _CORNERS * crop_side + crop_centre

    inward_shifts = draws[:, _CORNER_SHIFTS].reshape(-1, 4, 2) * augment.distortion
    inward_shifts = np.where(has_perspective[:, None, None], inward_shifts, 0.0)
    corners_in_result = _CORNERS * (1 - inward_shifts)
    return _solve_homographies(corners_in_result, corners_in_original)


def _solve_homographies(sources: Reals, targets: Reals) -> Reals:
    """Return the homographies (N, 3, 3) that map four source points (N, 4, 2) to four target points.

    With the last entry fixed at 1, each pair (x, y) -> (u, v) gives two linear equations in the other eight:

        h0 x + h1 y + h2 - h6 u x - h7 u y = u
        h3 x + h4 y + h5 - h6 v x - h7 v y = v
    """
    count = len(sources)
    homogeneous = np.concatenate([sources, np.ones((count, 4, 1))], axis=2)
    equations = np.zeros((count, 4, 2, 8))  # (pictures, points, u or v, unknowns)
    equations[:, :, 0, 0:3] = homogeneous
    equations[:, :, 1, 3:6] = homogeneous
    equations[:, :, :, 6:] = -targets[:, :, :, None] * sources[:, :, None, :]
    entries = np.linalg.solve(equations.reshape(-1, 8, 8), targets.reshape(-1, 8, 1))[:, :, 0]
    return np.concatenate([entries, np.ones((count, 1))], axis=1, dtype=np.float64).reshape(-1, 3, 3)
