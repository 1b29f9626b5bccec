"""A small model that predicts an action chunk from pictures and a state, for the Lightning and Accelerate examples."""

import torch
from torch import nn

FEATURES_PER_CAMERA = 16 * 4 * 4  # the encoder's channels, pooled to 4x4


class Policy(nn.Module):
    def __init__(self, example_batch):
        """`example_batch` is any batch of the data. Only its shapes are used."""
        super().__init__()
        cameras = example_batch["image"].shape[1]
        state_dim = example_batch["state"].shape[1]
        _, chunk, action_dim = example_batch["action_chunk"].shape
        self.encoder = nn.Sequential(nn.Conv2d(3, 16, 8, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten())
        self.head = nn.Linear(cameras * FEATURES_PER_CAMERA + state_dim, chunk * action_dim)

    def forward(self, batch):
        """Return the L1 loss, averaged over the samples, steps and action dimensions that are not padding."""
        batch_size = len(batch["image"])
        pictures = batch["image"].flatten(0, 1) / 255  # (B * cameras, 3, H, W)
        features = self.encoder(pictures).view(batch_size, -1)
        target = batch["action_chunk"]  # (B, chunk, action_dim)
        predicted = self.head(torch.cat([features, batch["state"]], dim=1)).view_as(target)

        is_real_sample = batch["sample_mask"][:, None, None]
        is_real_step = ~batch["action_is_pad"][:, :, None]
        is_real_dimension = batch["action_mask"][:, None, :]
        is_real = is_real_sample & is_real_step & is_real_dimension
        return ((predicted - target).abs() * is_real).sum() / is_real.sum().clamp(min=1)
