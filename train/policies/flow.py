"""The policy of `--policy flow`: flow matching in the manner of pi0.5, with no pretrained vision-language model.

A transformer encodes the state, the instruction and the cameras once. An expert (`expert.py`) then attends to those
tokens while it turns noise into a chunk of actions. With `--predict-latents`, a second expert learns to denoise the
future frames of the sample's video latents in the same way. In shapes, B is the batch size.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from roboshard.train.policies import noise
from roboshard.train.policies.base import Batch, Losses, Policy, PolicySpec, masked_mean, valid_action_mask
from roboshard.train.policies.expert import Expert, TransformerBlock
from roboshard.train.policies.positions import sinusoid_2d
from roboshard.train.policies.text import InstructionEncoder
from roboshard.train.policies.vision import Backbone, init_film_layer

DENOISING_STEPS = 10  # Euler steps from pure noise to a prediction
PATCH_SIZE = 2  # One token covers 2 x 2 cells of a latent frame, as in the transformer of the Wan video model.

# Each expert draws its noise from the stream with this number, and its training times from the next stream.
_ACTION_NOISE_STREAM = 0
_FUTURE_NOISE_STREAM = 2


@dataclass(frozen=True)
class _FlowSize:
    """The hyperparameters that `--size` chooses."""

    width: int  # of a token
    heads: int
    encoder_layers: int
    expert_layers: int


_SIZES = {
    "base": _FlowSize(width=512, heads=8, encoder_layers=4, expert_layers=6),
    "tiny": _FlowSize(width=64, heads=4, encoder_layers=1, expert_layers=2),
}


def _patchify(latent: Tensor) -> Tensor:
    """Cut video latents (B, cameras, C, T, h, w) into patches (B, T, cameras, patches, C * PATCH_SIZE ** 2).

    A height or a width that is no multiple of the patch size is first padded with zeros.
    """
    height, width = latent.shape[-2:]
    padded = functional.pad(latent.float(), (0, -width % PATCH_SIZE, 0, -height % PATCH_SIZE))
    by_frame = padded.permute(0, 3, 1, 2, 4, 5)
    patch_grid = functional.pixel_unshuffle(by_frame, PATCH_SIZE)  # (B, T, cameras, values, rows, columns)
    return patch_grid.flatten(-2).transpose(-1, -2)


@dataclass(frozen=True)
class _EncodedObservation:
    """The encoder's output, which the experts attend to."""

    tokens: Tensor  # (B, M, width)
    mask: Tensor  # bool (B, M), false for the tokens of missing cameras and of an instruction's padding


@dataclass(frozen=True)
class _Denoiser:
    """An expert, with the layout of the sequence of N items that it denoises: actions, or patches of future frames.

    No item attends to a later step or frame, so the padding past an episode's end cannot affect a valid item.
    """

    expert: Expert
    positions: Tensor  # the items' position embeddings (N, width)
    valid: Tensor  # bool (B, N or 1, channels or 1), false for the dimensions or cameras that a sample's robot lacks
    causal_mask: Tensor  # bool (B or 1, N, N), true where the row's item may attend to the column's
    noise_stream: int

    def squared_errors(self, clean: Tensor, seeds: Tensor, observation: _EncodedObservation) -> Tensor:
        """The flow-matching loss of each value: noise `clean` (B, N, channels), and compare the predicted velocity."""
        time = noise.uniform(seeds, self.noise_stream + 1) ** (1 / 1.5)  # Beta(1.5, 1) favours high noise levels.
        velocity = self._noise(seeds) - clean
        noisy = (clean + time[:, None, None] * velocity).where(self.valid, 0)
        kv_cache = self.expert.build_kv_cache(observation.tokens)
        predicted: Tensor = self.expert(noisy, self.positions, time, kv_cache, self._attention_mask(observation))
        return (predicted - velocity).square()

    def sample(self, seeds: Tensor, observation: _EncodedObservation) -> Tensor:
        """Generate a sequence (B, N, channels), by following the velocity from noise at time 1 back to time 0."""
        kv_cache = self.expert.build_kv_cache(observation.tokens)
        attention_mask = self._attention_mask(observation)
        noisy = self._noise(seeds).where(self.valid, 0)
        for step in range(DENOISING_STEPS, 0, -1):
            time = noisy.new_full((len(seeds),), step / DENOISING_STEPS)
            velocity = self.expert(noisy, self.positions, time, kv_cache, attention_mask)
            noisy = (noisy - velocity / DENOISING_STEPS).where(self.valid, 0)
        return noisy

    def _noise(self, seeds: Tensor) -> Tensor:
        return noise.normal(seeds, self.noise_stream, len(self.positions), self.expert.channels)

    def _attention_mask(self, observation: _EncodedObservation) -> Tensor:
        """Bool (B, 1, N, M + N): what each item may attend to, among the observation's tokens and the other items."""
        to_observation = observation.mask[:, None].expand(-1, len(self.positions), -1)
        to_sequence = self.causal_mask.expand(len(observation.mask), -1, -1)
        return torch.cat([to_observation, to_sequence], 2)[:, None]


class Flow(Policy):
    """A flow-matching policy. Its loss is the squared error of the predicted velocity.

    Args:
        spec: The shapes of the data, the model's size, the text encoder, and what the policy does with video latents.

    Attributes:
        instructions: The instruction encoder, or None if `spec.text_encoder` is "none".
        backbone: The image encoder, or None if the policy has no camera or observes latents.
        encoder: The transformer blocks that encode the observation.
        action_expert: The denoiser of the action chunk.
        future_expert: The denoiser of the future latent frames. It exists only if `spec.predict_latents` is above 0.
    """

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        size = _SIZES[spec.size]
        width = size.width
        latent_cameras, latent_channels, latent_frames, latent_height, latent_width = spec.latent_shape or (0,) * 5
        patch_channels = latent_channels * PATCH_SIZE**2
        self._patch_rows = math.ceil(latent_height / PATCH_SIZE)
        self._patch_columns = math.ceil(latent_width / PATCH_SIZE)

        # The attribute names are checkpoint keys: `cells` and `state` are input projections, and each `*_places` is a
        # learned position embedding. Another order of these lines would change the initial weights that a seed gives.
        self.instructions = None if spec.text_encoder == "none" else InstructionEncoder(spec, width)
        self.backbone = Backbone(spec.size) if spec.cameras and spec.observe == "pixels" else None
        if self.backbone and self.instructions:
            self.film = nn.Linear(width, 2 * self.backbone.stem_width)
            init_film_layer(self.film, spec.size)
        if self.backbone:
            self.cells = nn.Linear(self.backbone.width, width)
            self.camera_places = nn.Embedding(spec.cameras, width)
        elif spec.observe == "latents":
            self.cells = nn.Linear(patch_channels, width)
            self.camera_places = nn.Embedding(latent_cameras, width)
        self.state = nn.Linear(2 * spec.state_dim + spec.action_dim, width)  # It reads the state and two masks.
        self.encoder = nn.ModuleList(
            TransformerBlock(width, size.heads, conditioned=False) for _ in range(size.encoder_layers)
        )

        self.action_expert = Expert(spec.action_dim, width, size.heads, size.expert_layers)
        self.step_places = nn.Embedding(spec.chunk, width)
        if spec.predict_latents:
            self.future_expert = Expert(patch_channels, width, size.heads, size.expert_layers)
            self.future_places = nn.Embedding((latent_frames - 1) * latent_cameras, width)

    def prepare(self, batch: Batch) -> Batch:
        return self.instructions.prepare(batch) if self.instructions else batch

    def loss(self, batch: Batch) -> Losses:
        observation = self._encode_observation(batch)
        errors = self._action_denoiser(batch).squared_errors(batch["action_chunk"], batch["seed"], observation)
        action_loss = masked_mean(errors, valid_action_mask(batch))
        if not self.spec.predict_latents:
            return {"loss": action_loss}
        latent_loss = self._future_loss(batch, observation)
        total = action_loss + self.spec.predict_latents * latent_loss
        return {"loss": total, "action_loss": action_loss, "latent_loss": latent_loss}

    def predict(self, batch: Batch) -> Tensor:
        return self._action_denoiser(batch).sample(batch["seed"], self._encode_observation(batch))

    def predict_future(self, batch: Batch) -> Tensor:
        """Generate the future of the video latents. The policy must have been trained with `--predict-latents`.

        Args:
            batch: A prepared batch, as for `predict`, which also has `latent_mask`.

        Returns:
            Every latent frame after the first, (B, cameras, C, T - 1, h, w).
        """
        assert self.spec.latent_shape
        cameras, _, frames, height, width = self.spec.latent_shape
        patches = self._future_denoiser(batch).sample(batch["seed"], self._encode_observation(batch))
        # These three lines undo `_patchify`.
        patch_grid = torch.unflatten(patches, 1, (frames - 1, cameras, self._patch_rows, self._patch_columns))
        padded = functional.pixel_shuffle(patch_grid.movedim(-1, 3), PATCH_SIZE)
        return padded[..., :height, :width].permute(0, 2, 3, 1, 4, 5)

    def _encode_observation(self, batch: Batch) -> _EncodedObservation:
        """Run the encoder on one token for the state, the instruction's tokens, and the cameras' tokens."""
        # The masks tell a padded dimension from one that is at its mean, and so one robot from another.
        state = torch.cat([batch["state"], batch["state_mask"], batch["action_mask"]], 1)
        state_token = self.state(state)[:, None]
        token_groups = [state_token]
        masks = [torch.ones_like(state_token[:, :, 0], dtype=torch.bool)]

        film = None
        if self.instructions:
            text_tokens, mean_text_token = self.instructions(batch)
            token_groups.append(text_tokens)
            masks.append(batch["text_mask"])
            if self.backbone:
                film = self.film(mean_text_token)

        if self.backbone or self.spec.observe == "latents":
            camera_tokens, camera_mask = self._camera_tokens(batch, film)
            token_groups.append(camera_tokens)
            masks.append(camera_mask)

        tokens = torch.cat(token_groups, 1)
        mask = torch.cat(masks, 1)
        for block in self.encoder:
            tokens = block(tokens, mask[:, None, None])
        return _EncodedObservation(functional.layer_norm(tokens, tokens.shape[-1:]), mask)

    def _camera_tokens(self, batch: Batch, film: Tensor | None) -> tuple[Tensor, Tensor]:
        """Tokens (B, cameras * cells, width), and a mask (B, cameras * cells) that is false for missing cameras.

        A cell is one position of the backbone's feature map, or one patch of the first latent frame. The later latent
        frames show the future, which a robot cannot see.
        """
        if self.backbone:
            has_camera = batch["image_mask"]
            feature_maps = self.backbone(batch["image"], film)
            rows, columns = feature_maps.shape[2:]
            cells = feature_maps.flatten(2).transpose(1, 2).unflatten(0, (len(has_camera), -1))
        else:
            has_camera = batch["latent_mask"]
            rows = self._patch_rows
            columns = self._patch_columns
            cells = _patchify(batch["latent"][:, :, :, :1])[:, 0]
        # Either way, `cells` is (B, cameras, rows * columns, channels).
        cell_positions = sinusoid_2d(rows, columns, self.cells.out_features, cells.device)
        positions = self.camera_places.weight[:, None] + cell_positions
        tokens = (self.cells(cells) + positions).flatten(1, 2)
        return tokens, has_camera.repeat_interleave(cells.shape[2], dim=1)

    def _action_denoiser(self, batch: Batch) -> _Denoiser:
        """The denoiser whose items are the actions of a chunk."""
        valid = batch["action_mask"][:, None]
        causal_mask = valid.new_ones(1, self.spec.chunk, self.spec.chunk).tril()
        return _Denoiser(self.action_expert, self.step_places.weight, valid, causal_mask, _ACTION_NOISE_STREAM)

    def _future_denoiser(self, batch: Batch) -> _Denoiser:
        """The denoiser whose items are the patches of the future latent frames: by frame, then camera, then patch."""
        has_camera = batch["latent_mask"]
        cameras = has_camera.shape[1]
        image_positions = self.future_places.weight  # a row for each camera of each future frame
        future_frames = len(image_positions) // cameras
        patches_per_image = self._patch_rows * self._patch_columns
        device = image_positions.device

        patch_positions = sinusoid_2d(self._patch_rows, self._patch_columns, image_positions.shape[1], device)
        positions = (image_positions[:, None] + patch_positions).flatten(0, 1)
        valid = has_camera.repeat(1, future_frames).repeat_interleave(patches_per_image, dim=1)
        frame_of_patch = torch.arange(len(positions), device=device) // (patches_per_image * cameras)
        causal_mask = (frame_of_patch[:, None] >= frame_of_patch) & valid[:, None]
        return _Denoiser(self.future_expert, positions, valid[:, :, None], causal_mask, _FUTURE_NOISE_STREAM)

    def _future_loss(self, batch: Batch, observation: _EncodedObservation) -> Tensor:
        """Each sample's loss (B,) on the latent frames after the first, but for those past the episode's end."""
        denoiser = self._future_denoiser(batch)
        patches = _patchify(batch["latent"][:, :, :, 1:]).flatten(1, 3)
        frame_is_pad = batch["latent_is_pad"][:, 1:]
        patches_per_frame = patches.shape[1] // frame_is_pad.shape[1]
        patch_is_pad = frame_is_pad.repeat_interleave(patches_per_frame, dim=1)
        valid = denoiser.valid & ~patch_is_pad[:, :, None]
        return masked_mean(denoiser.squared_errors(patches, batch["seed"], observation), valid)
