"""ACT (Zhao et al., 2023), the policy of `--policy act`: a conditional VAE that decodes a chunk of actions.

In training, a VAE encoder compresses the recorded chunk into a latent vector; in prediction that vector is zero. A
transformer encoder reads the latent, the state and the image features, and a decoder turns K queries into K actions.
The modules have LeRobot's names, which are the checkpoint's keys. Only `language` is an addition to LeRobot's ACT.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from roboshard.errors import ConfigError
from roboshard.train.policies import noise
from roboshard.train.policies.base import Batch, Losses, Policy, PolicySpec, masked_mean, valid_action_mask
from roboshard.train.policies.positions import sinusoid, sinusoid_2d
from roboshard.train.policies.text import InstructionEncoder
from roboshard.train.policies.vision import Backbone, init_film_layer

LATENT_DIM = 32
KL_WEIGHT = 10.0
_LATENT_NOISE_STREAM = 0


@dataclass(frozen=True)
class ActSize:
    """The hyperparameters that `--size` chooses."""

    width: int  # of a token
    heads: int
    feedforward_width: int
    encoder_layers: int  # in the VAE encoder and in the main encoder; the decoder always has one layer
    dropout: float


SIZES = {
    "base": ActSize(width=512, heads=8, feedforward_width=3200, encoder_layers=4, dropout=0.1),
    "tiny": ActSize(width=64, heads=4, feedforward_width=256, encoder_layers=1, dropout=0.0),
}


class _TransformerLayer(nn.Module):
    """A post-norm transformer layer. Position embeddings are added to queries and keys, and never to values."""

    def __init__(self, size: ActSize, is_decoder: bool) -> None:
        super().__init__()
        self.self_attn = nn.MultiheadAttention(size.width, size.heads, size.dropout, batch_first=True)
        self.linear1 = nn.Linear(size.width, size.feedforward_width)
        self.linear2 = nn.Linear(size.feedforward_width, size.width)
        self.norm1 = nn.LayerNorm(size.width)
        self.norm2 = nn.LayerNorm(size.width)
        self.dropout = nn.Dropout(size.dropout)
        if is_decoder:
            self.multihead_attn = nn.MultiheadAttention(size.width, size.heads, size.dropout, batch_first=True)
            self.norm3 = nn.LayerNorm(size.width)

    def forward(
        self, tokens: Tensor, positions: Tensor, padding_mask: Tensor, memory: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Transform `tokens` (B, N, width), whose position embeddings are `positions` (N, width).

        A decoder layer also gets `memory`, the keys and values of the encoder's output. `padding_mask` is true for the
        keys to ignore: those of `tokens` in an encoder layer, and those of `memory` in a decoder layer.
        """
        if memory is None:
            tokens = self.norm1(tokens + self._self_attention(tokens, positions, padding_mask))
            output: Tensor = self.norm2(tokens + self._feedforward(tokens))
        else:
            tokens = self.norm1(tokens + self._self_attention(tokens, positions, padding_mask=None))
            tokens = self.norm2(tokens + self._cross_attention(tokens, positions, memory, padding_mask))
            output = self.norm3(tokens + self._feedforward(tokens))
        return output

    def _self_attention(self, tokens: Tensor, positions: Tensor, padding_mask: Tensor | None) -> Tensor:
        queries = keys = tokens + positions
        attended, _ = self.self_attn(queries, keys, tokens, padding_mask, need_weights=False)
        output: Tensor = self.dropout(attended)
        return output

    def _cross_attention(
        self, tokens: Tensor, positions: Tensor, memory: tuple[Tensor, Tensor], padding_mask: Tensor
    ) -> Tensor:
        keys, values = memory
        attended, _ = self.multihead_attn(tokens + positions, keys, values, padding_mask, need_weights=False)
        output: Tensor = self.dropout(attended)
        return output

    def _feedforward(self, tokens: Tensor) -> Tensor:
        hidden = self.dropout(self.linear1(tokens).relu_())
        output: Tensor = self.dropout(self.linear2(hidden))
        return output


class _Transformer(nn.Module):
    """An encoder or a decoder: a stack of `_TransformerLayer`s, which takes the same arguments as one layer."""

    def __init__(self, size: ActSize, is_decoder: bool = False) -> None:
        super().__init__()
        layer_count = 1 if is_decoder else size.encoder_layers
        self.layers = nn.ModuleList(_TransformerLayer(size, is_decoder) for _ in range(layer_count))
        self.norm = nn.LayerNorm(size.width) if is_decoder else nn.Identity()
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.xavier_uniform_(weight)

    def forward(
        self, tokens: Tensor, positions: Tensor, padding_mask: Tensor, memory: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens, positions, padding_mask, memory)
        output: Tensor = self.norm(tokens)
        return output


class _LanguageConditioning(nn.Module):
    """Lets the instruction steer ACT, which in the paper has no language input.

    It adds no token, so an export to LeRobot can fold one fixed instruction into the other weights.
    """

    def __init__(self, spec: PolicySpec, width: int, stem_width: int) -> None:
        super().__init__()
        self.instructions = InstructionEncoder(spec, width)
        self.head = nn.Linear(width, width + 2 * stem_width)
        init_film_layer(self.head, spec.size)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns an offset for the latent's token (B, width), and the backbone's FiLM input (B, 2 * stem_width)."""
        _, mean_token = self.instructions(batch)
        output = self.head(mean_token)
        width = self.head.in_features
        return output[:, :width], output[:, width:]


class Act(Policy):
    """The Action Chunking Transformer. Its loss is the L1 error of the chunk plus `KL_WEIGHT` times the KL term.

    Args:
        spec: The shapes of the data, the model's size and the text encoder.

    Attributes:
        backbone: The image encoder, or None if the data has no camera.
        language: The layers that read the instruction, or None if `spec.text_encoder` is "none".

    Raises:
        ConfigError: If `spec` asks to observe or to predict video latents.
    """

    learning_rates = {"base": 1e-5, "tiny": 1e-3}  # noqa: RUF012 - a ClassVar of Policy
    ensemble = 0.01

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__(spec)
        if spec.observe != "pixels" or spec.predict_latents:
            raise ConfigError("ACT neither observes nor predicts latents. Use --policy flow.")
        size = SIZES[spec.size]
        width = size.width
        # Both encoders' inputs begin with one token (the class token, or the latent), and then the state's, if any.
        leading_tokens = 2 if spec.state_dim else 1

        # Each module draws its initial weights as it is made, so another order would change what a seed gives.
        self.backbone = Backbone(spec.size) if spec.cameras else None
        if self.backbone:
            self.encoder_img_feat_input_proj = nn.Conv2d(self.backbone.width, width, kernel_size=1)
        if spec.state_dim:
            self.encoder_robot_state_input_proj = nn.Linear(spec.state_dim, width)
            self.vae_encoder_robot_state_input_proj = nn.Linear(spec.state_dim, width)
        self.vae_encoder = _Transformer(size)
        self.encoder = _Transformer(size)
        self.decoder = _Transformer(size, is_decoder=True)

        self.vae_encoder_cls_embed = nn.Embedding(1, width)
        self.vae_encoder_action_input_proj = nn.Linear(spec.action_dim, width)
        self.vae_encoder_latent_output_proj = nn.Linear(width, 2 * LATENT_DIM)
        self.vae_encoder_pos_enc = nn.Buffer(sinusoid(torch.arange(leading_tokens + spec.chunk), width)[None])

        self.encoder_latent_input_proj = nn.Linear(LATENT_DIM, width)
        self.encoder_1d_feature_pos_embed = nn.Embedding(leading_tokens, width)
        self.decoder_pos_embed = nn.Embedding(spec.chunk, width)
        self.action_head = nn.Linear(width, spec.action_dim)

        stem_width = self.backbone.stem_width if self.backbone else 0
        self.language = None if spec.text_encoder == "none" else _LanguageConditioning(spec, width, stem_width)

    def prepare(self, batch: Batch) -> Batch:
        return self.language.instructions.prepare(batch) if self.language else batch

    def loss(self, batch: Batch) -> Losses:
        mean, log_variance = self._encode_actions(batch)
        std = (log_variance / 2).exp()
        latent = mean + std * noise.normal(batch["seed"], _LATENT_NOISE_STREAM, LATENT_DIM)
        errors = (self._decode_actions(batch, latent) - batch["action_chunk"]).abs()
        l1 = masked_mean(errors, valid_action_mask(batch))
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2  # from the standard normal
        return {"loss": l1 + KL_WEIGHT * kl, "l1": l1, "kl": kl}

    def predict(self, batch: Batch) -> Tensor:
        prior_mean = batch["state"].new_zeros(len(batch["state"]), LATENT_DIM)
        return self._decode_actions(batch, prior_mean)

    def _encode_actions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The VAE encoder: the latent's mean and log variance, each (B, LATENT_DIM), from the recorded chunk."""
        actions = batch["action_chunk"]
        tokens = [self.vae_encoder_cls_embed.weight.expand(len(actions), 1, -1)]
        if self.spec.state_dim:
            tokens.append(self.vae_encoder_robot_state_input_proj(batch["state"])[:, None])
        padding_mask = nn.functional.pad(batch["action_is_pad"], (len(tokens), 0))  # The tokens so far always count.
        tokens.append(self.vae_encoder_action_input_proj(actions))

        class_token = self.vae_encoder(torch.cat(tokens, 1), self.vae_encoder_pos_enc, padding_mask)[:, 0]
        mean, log_variance = self.vae_encoder_latent_output_proj(class_token).float().chunk(2, dim=1)
        return mean, log_variance

    def _decode_actions(self, batch: Batch, latent: Tensor) -> Tensor:
        """The VAE decoder: normalized actions (B, K, A), from the observation and a latent (B, LATENT_DIM)."""
        tokens, positions, padding_mask = self._encoder_inputs(batch, latent)
        encoded = self.encoder(tokens, positions, padding_mask)

        # The decoder's tokens start as zeros, so only their position embeddings tell the chunk's steps apart.
        step_positions = self.decoder_pos_embed.weight
        step_tokens = encoded.new_zeros(len(latent), *step_positions.shape)
        decoded = self.decoder(step_tokens, step_positions, padding_mask, memory=(encoded + positions, encoded))
        actions: Tensor = self.action_head(decoded)
        return actions

    def _encoder_inputs(self, batch: Batch, latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens (B, N, width), their position embeddings (N, width), and a mask (B, N) of missing cameras' tokens.

        The latent and the state are one token each, and so is every cell of each camera's feature map.
        """
        batch_size = len(latent)
        instruction_offset, film = self.language(batch) if self.language else (0, None)
        latent_token = self.encoder_latent_input_proj(latent) + instruction_offset
        tokens = [latent_token[:, None]]
        if self.spec.state_dim:
            tokens.append(self.encoder_robot_state_input_proj(batch["state"])[:, None])
        positions = self.encoder_1d_feature_pos_embed.weight
        padding_mask = latent.new_zeros((batch_size, len(tokens)), dtype=torch.bool)

        if self.backbone:
            feature_maps = self.encoder_img_feat_input_proj(self.backbone(batch["image"], film))
            _, width, rows, columns = feature_maps.shape
            tokens.append(feature_maps.permute(0, 2, 3, 1).reshape(batch_size, -1, width))
            cell_positions = sinusoid_2d(rows, columns, width, feature_maps.device).repeat(self.spec.cameras, 1)
            positions = torch.cat([positions, cell_positions])
            cell_is_missing = ~batch["image_mask"].repeat_interleave(rows * columns, dim=1)
            padding_mask = torch.cat([padding_mask, cell_is_missing], 1)
        return torch.cat(tokens, 1), positions, padding_mask
