"""Shows how to give roboshard's trainer a policy of your own: subclass `Policy`, and write `predict` and `loss`.

Train it with: roboshard train REF --policy examples.own_policy:Perceptron --output DIR
"""

import torch
from torch import nn

from roboshard import Policy

THUMBNAIL_SIDE = 8  # pixels


class Perceptron(Policy):
    """Predicts an action chunk from the state and from a thumbnail of each camera's picture."""

    def __init__(self, spec):
        """`spec` has the shapes of the training data."""
        super().__init__(spec)
        inputs = spec.state_dim + spec.cameras * 3 * THUMBNAIL_SIDE**2
        outputs = spec.chunk * spec.action_dim
        self.layers = nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, outputs))

    def predict(self, batch):
        """Return normalized actions, (B, chunk, action_dim)."""
        pictures = batch["image"].flatten(1, 2) / 255  # (B, cameras * 3, H, W)
        thumbnails = nn.functional.adaptive_avg_pool2d(pictures, THUMBNAIL_SIDE)
        actions = self.layers(torch.cat([batch["state"], thumbnails.flatten(1)], dim=1))
        return actions.unflatten(1, (self.spec.chunk, self.spec.action_dim))

    def loss(self, batch):
        """Return each sample's L1 loss, (B,). Padded steps and padded dimensions add nothing to it."""
        is_real = ~batch["action_is_pad"][:, :, None] & batch["action_mask"][:, None, :]
        errors = (self.predict(batch) - batch["action_chunk"]).abs()
        return {"loss": (errors * is_real).mean(dim=(1, 2))}
