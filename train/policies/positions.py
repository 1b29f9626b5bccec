"""The fixed sinusoidal embeddings with which the policies encode a token's position, an image cell or a noise level."""

import math

import torch
from torch import Tensor

_MAX_PERIOD = 10_000  # as in "Attention Is All You Need"


def sinusoid(positions: Tensor, width: int) -> Tensor:
    """Embed `positions` (...) as (..., width), with sines in the even channels and cosines in the odd ones."""
    exponents = torch.arange(0, width, 2, device=positions.device) / width
    angles = positions[..., None] / _MAX_PERIOD**exponents
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


def sinusoid_2d(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """Embed the cells of a grid, row by row, as (rows * columns, width).

    The first half of the channels encodes the cell's row, and the second half its column.
    """
    by_row = _embed_axis(rows, width // 2, device)[:, None].expand(-1, columns, -1)
    by_column = _embed_axis(columns, width // 2, device).expand(rows, -1, -1)
    return torch.cat([by_row, by_column], -1).flatten(0, 1)


def _embed_axis(length: int, width: int, device: torch.device) -> Tensor:
    """Embed one axis of a grid as (length, width). Its positions are scaled to end at 2 pi, as in LeRobot's ACT."""
    fractions = torch.arange(1, length + 1, device=device) / (length + 1e-6)
    return sinusoid(fractions * (2 * math.pi), width)
