"""What the trainer needs of a policy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

Batch = dict[str, Any]
Losses = dict[str, Tensor]


@dataclass(frozen=True)
class PolicySpec:
    """All that a policy is built from. A checkpoint stores it."""

    policy: str  # "act", "flow" or "module:Class"
    size: Literal["base", "tiny"]
    cameras: int
    image_size: tuple[int, int]
    state_dim: int
    action_dim: int
    chunk: int
    text_encoder: str = "none"  # "none", "words", "stored", or a pretrained model's name or folder
    prompt_dim: int = 0  # the width of stored embeddings
    latent_shape: tuple[int, int, int, int, int] | None = None  # cameras, C, T, h, w
    observe: Literal["pixels", "latents"] = "pixels"
    predict_latents: float = 0.0  # the weight of that loss
    history: int = 0  # earlier steps in a batch
    windows: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the offsets of each key's window


class Policy(nn.Module):
    """Subclass it with `loss` and `predict`. Batches are the loader's, on the policy's device, with uint8 pictures.

    A batch also has `seed`, int64 (B,), which differs for every sample that is ever trained on and does not depend on
    the rank or the batch size.
    """

    learning_rates: ClassVar[Mapping[str, float]] = {"base": 1e-4, "tiny": 1e-3}
    ensemble: ClassVar[float | None] = None  # the default decay of temporal ensembling; None plays chunks instead

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec = spec

    def prepare(self, batch: Batch) -> Batch:
        """Turn text into tensors. This comes before `loss` and `predict`, and is never compiled."""
        return batch

    def loss(self, batch: Batch) -> Losses:
        """Each sample's "loss" (B,), which is minimized, and any other figures (B,) to log."""
        raise NotImplementedError

    def predict(self, batch: Batch) -> Tensor:
        """Normalized actions (B, K, A), from observations alone."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Losses:
        return self.loss(batch)


def real_actions(batch: Batch) -> Tensor:
    """(B, K, A), false on padded steps and dimensions."""
    real: Tensor = ~batch["action_is_pad"][:, :, None] & batch["action_mask"][:, None]
    return real


def masked_mean(errors: Tensor, real: Tensor) -> Tensor:
    """(B,). Padding counts as no error, so each real value weighs the same whichever samples share its batch."""
    return errors.float().where(real, 0).flatten(1).mean(1)
