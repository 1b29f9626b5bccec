"""The transformer parts of the flow policy in `flow.py`.

An `Expert` is the denoiser: it predicts the velocity of noisy tokens while it attends to the encoded observation. It
is a stack of `TransformerBlock`s, and so is the policy's observation encoder. The modules' attribute names are
checkpoint keys, so the comments beside them give the usual names.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from roboshard.train.policies.positions import sinusoid

KeysAndValues = tuple[Tensor, Tensor]  # each (B, heads, tokens, width / heads)

_TIME_SCALE = 100  # The time runs from 0 to 1, and the sinusoids' frequencies are made for whole-number positions.


def _split_heads(tokens: Tensor, heads: int) -> Tensor:
    """Reshape (B, N, heads * D) to (B, heads, N, D)."""
    return torch.unflatten(tokens, -1, (heads, -1)).transpose(1, 2)


def _layer_norm(tokens: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """A layer norm with no weights. If `scale` and `shift` are passed, it returns `norm * (1 + scale) + shift`."""
    normed = functional.layer_norm(tokens, tokens.shape[-1:])
    if scale is None or shift is None:
        return normed
    return torch.addcmul(shift, normed, 1 + scale)


class TransformerBlock(nn.Module):
    """A pre-norm transformer block: attention, and then an MLP.

    A `conditioned` block, as in an `Expert`, has two more inputs. Its tokens also attend to the observation, and the
    noise level scales and shifts both of its layer norms (adaptive layer norm).
    """

    def __init__(self, width: int, heads: int, conditioned: bool) -> None:
        super().__init__()
        self._heads = heads
        self.attend = nn.Linear(width, 3 * width)  # the query, key and value projection
        self.merge = nn.Linear(width, width)  # the attention's output projection
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        if conditioned:
            self.remember = nn.Linear(width, 2 * width)  # the key and value projection for the observation
            self.steer = nn.Linear(width, 4 * width)  # the modulation: a scale and a shift for each of the two norms
            nn.init.zeros_(self.steer.weight)
            nn.init.zeros_(self.steer.bias)

    def project_observation(self, observation: Tensor) -> KeysAndValues:
        """This block's keys and values for the observation's tokens (B, M, width)."""
        keys, values = _split_heads(self.remember(observation), 2 * self._heads).chunk(2, dim=1)
        return keys, values

    def forward(
        self,
        tokens: Tensor,
        attention_mask: Tensor,
        observation_kv: KeysAndValues | None = None,
        time_embedding: Tensor | None = None,
    ) -> Tensor:
        """Transform `tokens` (B, N, width). Only a conditioned block takes the last two arguments.

        Args:
            tokens: The block's input.
            attention_mask: Bool (B, 1, N or 1, M + N), true where a query may attend to a key. The observation's M
                keys come first.
            observation_kv: The result of `project_observation`.
            time_embedding: The embedded noise level (B, width).
        """
        attention_scale = attention_shift = mlp_scale = mlp_shift = None
        if time_embedding is not None:
            modulation = self.steer(time_embedding)[:, None]
            attention_scale, mlp_scale, attention_shift, mlp_shift = modulation.chunk(4, dim=-1)

        projected = self.attend(_layer_norm(tokens, attention_scale, attention_shift))
        queries, keys, values = _split_heads(projected, 3 * self._heads).chunk(3, dim=1)
        if observation_kv:
            observation_keys, observation_values = observation_kv
            keys = torch.cat([observation_keys, keys], 2)
            values = torch.cat([observation_values, values], 2)
        attended = functional.scaled_dot_product_attention(queries, keys, values, attention_mask)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))

        output: Tensor = tokens + self.mlp(_layer_norm(tokens, mlp_scale, mlp_shift))
        return output


class Expert(nn.Module):
    """Predicts the flow's velocity for a noisy sequence whose items have `channels` values, such as actions."""

    def __init__(self, channels: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.channels = channels
        self.enter = nn.Linear(channels, width)  # the input projection
        self.leave = nn.Linear(width, channels)  # the output projection
        # The MLP that embeds the time, which is the noise level.
        self.level = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.blocks = nn.ModuleList(TransformerBlock(width, heads, conditioned=True) for _ in range(layers))

    def build_kv_cache(self, observation: Tensor) -> list[KeysAndValues]:
        """Each block's keys and values for the observation's tokens. One cache serves all the denoising steps."""
        return [block.project_observation(observation) for block in self.blocks if isinstance(block, TransformerBlock)]

    def forward(
        self, noisy: Tensor, positions: Tensor, time: Tensor, kv_cache: list[KeysAndValues], attention_mask: Tensor
    ) -> Tensor:
        """Predict the velocity, float32 (B, N, channels), which points from the data towards the noise.

        Args:
            noisy: The sequence (B, N, channels).
            positions: Its position embeddings (N, width).
            time: Each sample's noise level (B,), from 0 for clean data to 1 for pure noise.
            kv_cache: The result of `build_kv_cache`.
            attention_mask: Bool (B, 1, N, M + N), over the observation's M tokens and then the sequence's N.
        """
        tokens = self.enter(noisy) + positions
        time_embedding = self.level(sinusoid(_TIME_SCALE * time, width=positions.shape[-1]))
        for block, observation_kv in zip(self.blocks, kv_cache, strict=True):
            tokens = block(tokens, attention_mask, observation_kv, time_embedding)
        velocity: Tensor = self.leave(tokens)
        return velocity.float()
