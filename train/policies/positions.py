"""Sinusoidal codes for places and times."""

import math

import torch
from torch import Tensor


def sinusoid(places: Tensor, width: int) -> Tensor:
    """(..., width): sines on the even channels and cosines on the odd."""
    angles = places[..., None] / 10_000 ** (torch.arange(0, width, 2, device=places.device) / width)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


def grid_code(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """(rows * columns, width), row by row. Each side spans one turn, as in LeRobot's ACT."""
    y, x = (
        sinusoid(torch.arange(1, count + 1, device=device) / (count + 1e-6) * (2 * math.pi), width // 2)
        for count in (rows, columns)
    )
    return torch.cat([y[:, None].expand(-1, columns, -1), x.expand(rows, -1, -1)], -1).flatten(0, 1)
