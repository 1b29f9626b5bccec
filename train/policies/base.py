"""`Policy`, the base class of every model that the trainer trains, and `PolicySpec`, from which a policy is built.

In shapes, B is the batch size, K the number of actions in a chunk, and A the number of dimensions of an action.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

Batch = dict[str, Any]  # the loader's keys, with tensors on the policy's device
Losses = dict[str, Tensor]  # "loss" and any other metrics, each with one value for each sample (B,)


@dataclass(frozen=True)
class PolicySpec:
    """Everything that a policy is built from. The trainer derives it from the settings and the data.

    A checkpoint stores it under these field names, so that the same model can be built again.

    Attributes:
        policy: "act", "flow" or "MODULE:CLASS".
        size: "base", or "tiny" for a model that trains on a CPU.
        cameras: The number of cameras in a batch. It is 0 if batches have no images.
        image_size: The (height, width) of an image, in pixels.
        state_dim: The width of a batch's state, with any padding.
        action_dim: The width of a batch's action, with any padding (A).
        chunk: The number of actions in one prediction (K).
        text_encoder: How instructions are read: "none", "words" for learned word embeddings, "stored" for the
            embeddings in the store's clip layer, or the hub name or folder of a pretrained model.
        prompt_dim: The width of the stored embeddings. It is 0 unless `text_encoder` is "stored".
        latent_shape: The (cameras, channels, frames, height, width) of a sample's video latents, if batches have them.
        observe: Whether the policy sees the images ("pixels") or the first frame of the video latents ("latents").
        predict_latents: The weight of the loss for predicting the later latent frames. With 0 there is no such loss.
        history: The number of earlier steps whose observations a sample also has.
        windows: For each key that has a window, its offsets in steps from the sample's step.
    """

    policy: str
    size: Literal["base", "tiny"]
    cameras: int
    image_size: tuple[int, int]
    state_dim: int
    action_dim: int
    chunk: int
    text_encoder: str = "none"
    prompt_dim: int = 0
    latent_shape: tuple[int, int, int, int, int] | None = None
    observe: Literal["pixels", "latents"] = "pixels"
    predict_latents: float = 0.0
    history: int = 0
    windows: dict[str, tuple[int, ...]] = field(default_factory=dict)


class Policy(nn.Module):
    """A model that predicts a chunk of actions from an observation. A subclass implements `loss` and `predict`.

    Batches are those of `ShardLoader`, on the policy's device, with uint8 images. The trainer adds the key `seed`,
    int64 (B,). It differs for every sample that is ever trained on, and does not depend on the rank or the batch size,
    so noise that is derived from it is the same however the training is divided.

    Args:
        spec: The shapes of the data, and the settings that choose the model.

    Attributes:
        spec: The `PolicySpec` that the policy was built from.
        learning_rates: The peak learning rate for each `spec.size`, which applies unless `--lr` is set.
        ensemble: The default of `load_policy`'s `ensemble`, the decay with which overlapping chunks are averaged.
            With None, the robot by default plays the first quarter of each chunk instead.
    """

    learning_rates: ClassVar[Mapping[str, float]] = {"base": 1e-4, "tiny": 1e-3}
    ensemble: ClassVar[float | None] = None

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec = spec

    def prepare(self, batch: Batch) -> Batch:
        """Do the work that `torch.compile` cannot trace, such as turning text into tensors. It is never compiled.

        Args:
            batch: A batch as the loader gives it.

        Returns:
            The batch that `loss` or `predict` is then called with. By default it is unchanged.
        """
        return batch

    def loss(self, batch: Batch) -> Losses:
        """Compute the training loss of each sample.

        Args:
            batch: A prepared batch, with the normalized target actions in `action_chunk` (B, K, A).

        Returns:
            "loss" (B,), whose mean is minimized, and any other metrics (B,), whose means are logged.
        """
        raise NotImplementedError

    def predict(self, batch: Batch) -> Tensor:
        """Predict the next actions.

        Args:
            batch: A prepared batch. On a robot it has only the observations, their masks, `action_mask` and `seed`.

        Returns:
            Normalized actions (B, K, A).
        """
        raise NotImplementedError

    def forward(self, batch: Batch) -> Losses:
        """Call `loss`. DistributedDataParallel and `torch.compile` wrap only this method."""
        return self.loss(batch)


def valid_action_mask(batch: Batch) -> Tensor:
    """A bool mask (B, K, A) for `action_chunk`. It is false past the episode's end and in padded dimensions."""
    valid: Tensor = ~batch["action_is_pad"][:, :, None] & batch["action_mask"][:, None]
    return valid


def masked_mean(errors: Tensor, valid: Tensor) -> Tensor:
    """Each sample's mean (B,) of `errors` (B, ...), in which the errors count as 0 wherever `valid` is false.

    The divisor includes the padding, so every valid value weighs the same whichever samples are in its batch.
    """
    return errors.float().where(valid, 0).flatten(1).mean(1)
