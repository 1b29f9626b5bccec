"""A small policy for the examples: pictures and state in, an action chunk out."""

import torch
from torch import nn


class Policy(nn.Module):
    def __init__(self, batch):
        """`batch` is any batch of the data, for its shapes."""
        super().__init__()
        cameras, state = batch["image"].shape[1], batch["state"].shape[1]
        self.eyes = nn.Sequential(nn.Conv2d(3, 16, 8, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten())
        self.head = nn.Linear(cameras * 256 + state, batch["action_chunk"][0].numel())

    def forward(self, batch):
        """The mean error over real steps, dimensions and samples."""
        seen = self.eyes(batch["image"].flatten(0, 1) / 255).view(len(batch["image"]), -1)
        chunk = self.head(torch.cat([seen, batch["state"]], dim=1)).view_as(batch["action_chunk"])
        real = ~batch["action_is_pad"][:, :, None] & batch["action_mask"][:, None] & batch["sample_mask"][:, None, None]
        return ((chunk - batch["action_chunk"]).abs() * real).sum() / real.sum().clamp(min=1)
