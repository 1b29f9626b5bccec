"""Augments a whole batch on its GPU, with torch. For a batch that stays on the CPU, `pictures.py` does the same."""

import numpy as np
import torch
from torch.nn.functional import grid_sample

from roboshard.format.npy import Array
from roboshard.loaders.batching.augment_params import LUMA_WEIGHTS, AugmentParams, Reals
from roboshard.loaders.batching.device import upload


def augment_on_device(images: torch.Tensor, params: AugmentParams) -> None:
    """Recolour, warp and mirror a batch's pictures in place.

    Args:
        images: uint8 (B, cameras, 3, H, W) or (B, steps, cameras, 3, H, W), channels-last in memory.
        params: The changes for each camera of each sample. All of a camera's steps get the same.
    """
    if not images.numel():
        return
    height, width = images.shape[-2:]
    pictures = images.movedim(-3, -1).view(-1, height, width, 3)
    samples, cameras = params.warped.shape
    steps = len(pictures) // (samples * cameras)

    def for_each_picture(values: Array) -> Array:
        """(B, cameras, ...) -> (B * steps * cameras, ...)."""
        return np.repeat(values[:, None], steps, axis=1).reshape(len(pictures), *values.shape[2:])

    recoloured = for_each_picture(params.recoloured)
    if recoloured.any():
        indices = upload(np.flatnonzero(recoloured), pictures.device)
        pictures[indices] = _recolour(pictures[indices], for_each_picture(params.colour_maps)[recoloured])
    warped = for_each_picture(params.warped)
    if warped.any():
        indices = upload(np.flatnonzero(warped), pictures.device)
        pictures[indices] = _warp(pictures[indices], for_each_picture(params.homographies)[warped])
    mirrored = for_each_picture(params.mirrored)
    if mirrored.any():
        indices = upload(np.flatnonzero(mirrored), pictures.device)
        pictures[indices] = pictures[indices].flip(2)


def augment_depth_on_device(depth: torch.Tensor, params: AugmentParams) -> None:
    """Warp and mirror a batch's depth maps in place, by nearest neighbour.

    Args:
        depth: float32 (B, ..., H, W).
        params: The changes for each camera of each sample. Depth maps follow their sample's first camera.
    """
    size = depth.shape[-2:]
    maps = depth.view(len(depth), -1, *size)
    warped = params.warped[:, 0]
    if warped.any():
        indices = upload(np.flatnonzero(warped), depth.device)
        grid = _sampling_grid(params.homographies[warped, 0], size, depth.device)
        maps[indices] = grid_sample(maps[indices], grid, mode="nearest", align_corners=False)
    mirrored = params.mirrored[:, 0]
    if mirrored.any():
        indices = upload(np.flatnonzero(mirrored), depth.device)
        maps[indices] = maps[indices].flip(-1)


def _recolour(pictures: torch.Tensor, colour_maps: Reals) -> torch.Tensor:
    """Apply one (3, 4) colour map to each of the uint8 pictures (N, H, W, 3)."""
    _, height, width, _ = pictures.shape
    maps = upload(colour_maps, pictures.device, torch.float32)
    planes = pictures.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)

    # Integers have the same sum in any order, so a picture's result does not depend on the rest of its batch.
    channel_sums = pictures.sum((1, 2), dtype=torch.int64)
    luma_sum = sum(channel_sums[:, channel] * float(weight) for channel, weight in enumerate(LUMA_WEIGHTS))
    mean_luma = torch.as_tensor(luma_sum / (height * width))

    # The 0.5 makes the cast to uint8 round to nearest.
    result = (maps[:, :, 3] * mean_luma[:, None])[:, :, None, None] + 0.5
    # This is a matrix product written out, since a real one would follow the trainer's autocast and TF32 settings.
    for channel in range(3):
        result = result + maps[:, :, channel, None, None] * planes[:, channel, None]
    return result.clamp_(0, 255).permute(0, 2, 3, 1).to(torch.uint8)


def _warp(pictures: torch.Tensor, homographies: Reals) -> torch.Tensor:
    """Resample each of the uint8 pictures (N, H, W, 3) bilinearly through its (3, 3) homography."""
    grid = _sampling_grid(homographies, pictures.shape[1:3], pictures.device)
    warped = grid_sample(pictures.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return warped.add_(0.5).permute(0, 2, 3, 1).to(torch.uint8)


def _sampling_grid(homographies: Reals, size: torch.Size, device: torch.device) -> torch.Tensor:
    """Return (N, H, W, 2): for each output pixel, the (x, y) in -1 .. 1 from which it is taken."""
    height, width = size
    matrices = upload(homographies, device, torch.float32)[:, :, :, None, None]
    # The centres of the pixels, in -1 .. 1.
    y = (2 * torch.arange(height, device=device) + 1) / height - 1
    x = (2 * torch.arange(width, device=device) + 1) / width - 1
    projected = (matrices[:, :, 0] * x + matrices[:, :, 2]) + matrices[:, :, 1] * y[:, None]  # (N, 3, H, W)
    return (projected[:, :2] / projected[:, 2:]).permute(0, 2, 3, 1)
