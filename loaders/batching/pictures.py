"""Augments pictures and converts them to floats, in a worker, with OpenCV.

All of it happens in place, in the batch buffer: the shared memory that holds a batch's arrays.
"""

from collections.abc import Iterable

import cv2
import numpy as np

from roboshard.format.npy import Array
from roboshard.loaders.batching.augment_params import LUMA_WEIGHTS, AugmentParams, Reals
from roboshard.loaders.batching.layout import PictureForm, lerobot_picture_keys
from roboshard.loaders.views.mixture import Mixture
from roboshard.transforms.geometry import Pixels
from roboshard.transforms.normalization import Floats

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)

# Lookup tables from a byte to its float: (256,), and (3, 256) with a row for each channel.
_UNIT_RANGE_TABLE = np.arange(256, dtype=np.float32) / 255
_IMAGENET_TABLES = (_UNIT_RANGE_TABLE - _IMAGENET_MEAN[:, None]) / _IMAGENET_STD[:, None]

_FLIP_LEFT_RIGHT = 1  # OpenCV's flip code


def process_rows(
    mixture: Mixture,
    arrays: dict[str, Array],
    rows: list[int],
    params: AugmentParams | None,
    repeats_camera: bool,
    form: PictureForm,
) -> None:
    """Augment some rows of a batch, fill in their absent cameras, and write their floats.

    Each row goes through all these stages before the next row starts, while its pictures are in the CPU's cache.

    Args:
        mixture: The datasets of the batch.
        arrays: The views of the batch buffer, with these rows' pictures and numbers already written.
        rows: The indices of the rows.
        params: The augmentation for each of these rows, if any.
        repeats_camera: Whether a camera that a dataset lacks gets a copy of the batch's first camera.
        form: Which floats to write, if any.
    """
    lerobot_keys = lerobot_picture_keys(mixture)
    for sample, row in enumerate(rows):
        if params:
            augment_sample(_steps_of(arrays, mixture.pictures, row), params, sample)
            augment_depth(_steps_of(arrays, mixture.depth_maps, row), params, sample)

        current_pictures = arrays["image"][row, 0]  # (cameras, H, W, 3)
        if repeats_camera:
            dataset = mixture.datasets[arrays["numbers"]["dataset_index"][row]]
            for camera in range(len(current_pictures)):
                if camera not in dataset.cameras:
                    current_pictures[camera] = current_pictures[0]

        if form == "imagenet":
            for camera, picture in enumerate(current_pictures):
                _write_imagenet_floats(picture, arrays["floats"][row, camera])
        if form == "lerobot":
            for step, pictures in enumerate(_steps_of(arrays, lerobot_keys, row)):
                for camera, picture in enumerate(pictures):
                    cv2.LUT(picture, _UNIT_RANGE_TABLE, dst=arrays[f"floats_{camera}"][row, step])


def _steps_of(arrays: dict[str, Array], keys: Iterable[str], row: int) -> list[Array]:
    """List one row's time steps in these arrays, as views of shape (cameras, H, W, ...)."""
    steps: list[Array] = []
    for key in keys:
        steps.extend(arrays[key][row])
    return steps


def augment_sample(steps: list[Pixels], params: AugmentParams, sample: int) -> None:
    """Recolour, warp and mirror one sample's pictures in place.

    Args:
        steps: For each time step, uint8 (cameras, H, W, 3). All of a camera's steps get the same changes.
        params: The changes for several samples.
        sample: This sample's index in `params`.
    """
    for pictures in steps:
        for camera, picture in enumerate(pictures):
            if params.recoloured[sample, camera]:
                _recolour(picture, params.colour_maps[sample, camera])
            if params.warped[sample, camera]:
                _warp(picture, params.homographies[sample, camera])
            if params.mirrored[sample, camera]:
                cv2.flip(picture, _FLIP_LEFT_RIGHT, picture)


def augment_depth(steps: list[Floats], params: AugmentParams, sample: int) -> None:
    """Warp and mirror one sample's depth maps in place, as its first camera's pictures are.

    Args:
        steps: For each time step, float32 (maps, H, W).
        params: The changes for several samples.
        sample: This sample's index in `params`.
    """
    for maps in steps:
        for depth in maps:
            if params.warped[sample, 0]:
                _warp_depth(depth, params.homographies[sample, 0])
            if params.mirrored[sample, 0]:
                cv2.flip(depth, _FLIP_LEFT_RIGHT, depth)


def _recolour(picture: Pixels, colour_map: Reals) -> None:
    # OpenCV adds a matrix's fourth column as it is, so that column is first multiplied by the mean luma.
    mean_luma = LUMA_WEIGHTS @ cv2.mean(picture)[:3]
    picture[...] = cv2.transform(picture, colour_map * [1, 1, 1, mean_luma])


def _in_pixel_coordinates(homography: Reals, height: int, width: int) -> Reals:
    """Convert a homography for a picture that spans -1 .. 1 to OpenCV's coordinates, with pixel centres at 0, 1, ..."""
    to_pixels = np.array([[width / 2, 0, (width - 1) / 2], [0, height / 2, (height - 1) / 2], [0, 0, 1]])
    return np.asarray(to_pixels @ homography @ np.linalg.inv(to_pixels))


def _warp(picture: Pixels, homography: Reals) -> None:
    height, width = picture.shape[:2]
    matrix = _in_pixel_coordinates(homography, height, width)
    picture[...] = cv2.warpPerspective(picture, matrix, (width, height), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def _warp_depth(depth: Floats, homography: Reals) -> None:
    height, width = depth.shape
    # Without a border, OpenCV treats the outer half of each edge pixel as outside the map, and gives it depth 0.
    bordered = cv2.copyMakeBorder(depth, 1, 1, 1, 1, cv2.BORDER_CONSTANT)
    skip_border = np.array([[1, 0, 1], [0, 1, 1], [0, 0, 1]])
    matrix = skip_border @ _in_pixel_coordinates(homography, height, width)
    depth[...] = cv2.warpPerspective(bordered, matrix, (width, height), flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP)


def _write_imagenet_floats(picture: Pixels, out: Floats) -> None:
    """Write a uint8 picture (H, W, 3) to `out`, (3, H, W), normalized with ImageNet's mean and deviation."""
    for channel, plane in enumerate(cv2.split(picture)):
        cv2.LUT(plane, _IMAGENET_TABLES[channel], dst=out[channel])
