"""Running Wan's video VAE and its umT5 text encoder, through the diffsynth library's implementations.

The VAE turns 1 + 4n frames of H x W pixels into 1 + n latents of C channels and h x w positions. A model's sizes are
read from its checkpoint's shapes. A worker process loads each model once, and keeps it until `unload`.
"""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch

from roboshard.errors import ConfigError
from roboshard.format.npy import Array
from roboshard.pipeline.latents.diffusers_keys import with_wan_names
from roboshard.pipeline.latents.weights import Weights
from roboshard.transforms.geometry import Pixels

_MAX_TOKENS = 512
# For tiled encoding, as (height, width) in latent positions. These are the values of Wan's own pipeline.
TILE_SIZE = (30, 52)
TILE_STRIDE = (15, 26)

_WAN_2_1_CHANNELS = 16
_WAN_2_2_CHANNELS = 48
_DOWNSCALE_BY_CHANNELS = {_WAN_2_1_CHANNELS: 8, _WAN_2_2_CHANNELS: 16}
_FIRST_CAPABILITY_WITH_BFLOAT16 = (8, 0)  # CUDA's compute capability of the Ampere GPUs


def device() -> str:
    """Return the torch device that the models run on."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def fastest_dtype() -> str:
    """Return "bfloat16" if all of this machine's GPUs support it, or without GPUs if its CPU does. Else "float32"."""
    has_bfloat16 = _gpus_have_bfloat16() if torch.cuda.is_available() else _cpu_has_bfloat16()
    return "bfloat16" if has_bfloat16 else "float32"


def unload() -> None:
    """Free the models' memory, in a process that goes on to other work."""
    _load_vae_encoder.cache_clear()
    _load_text_encoder.cache_clear()
    torch.cuda.empty_cache()


def _gpus_have_bfloat16() -> bool:
    """Whether no GPU lacks bfloat16, which also holds if there is no GPU."""
    capabilities = (torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count()))
    return all(capability >= _FIRST_CAPABILITY_WITH_BFLOAT16 for capability in capabilities)


def _cpu_has_bfloat16() -> bool:
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)  # it is private, so a release may lack it
    return is_supported is not None and bool(is_supported())


def _to_device(model: Any, dtype: str) -> Any:
    if dtype == "bfloat16" and not _gpus_have_bfloat16():
        raise ConfigError(f"A {torch.cuda.get_device_name()} has no bfloat16. Pass --latent-dtype float32.")
    return model.to(device(), getattr(torch, dtype)).eval()


@contextlib.contextmanager
def _reporting_wrong_checkpoint(weights: Weights, expected: str) -> Iterator[None]:
    """Turn a missing tensor or a wrong shape into a ConfigError, which says that the file is not the expected model."""
    try:
        yield
    except (KeyError, RuntimeError, AttributeError, ValueError) as error:
        raise ConfigError(f"{weights.flag}: {weights.name} is not {expected} ({str(error)[:200]}).") from None


def _skip_initialization() -> Any:
    """Return a context in which new modules allocate no weights, since a checkpoint is about to replace them."""
    from diffsynth.core.vram.initialization import skip_model_initialization

    return skip_model_initialization()


# The VAE.


@dataclass(frozen=True)
class Vae:
    """The encoding half of a Wan VAE. This holds only settings, so it can be sent to a worker, which loads the model.

    Attributes:
        weights: The checkpoint.
        dtype: What the model runs in: "bfloat16" or "float32".
        tiled: Whether to encode in overlapping tiles, which takes less memory and gives slightly different values.
    """

    weights: Weights
    dtype: str
    tiled: bool

    def load(self) -> Any:
        """Return diffsynth's model, which is loaded once in each process."""
        return _load_vae_encoder(self.weights, self.dtype)

    def encode(self, videos: Pixels) -> Array:
        """Encode uint8 (N, 1 + 4n, H, W, 3) videos, each independently, to float16 (N, C, 1 + n, h, w) latents."""
        vae = self.load()
        # The videos stay in main memory. The encoder takes four frames at a time, which `_prepare_frames` moves over.
        pixels = torch.from_numpy(videos).permute(0, 4, 1, 2, 3)  # (N, 3, frames, H, W)
        with torch.inference_mode():
            latents = self._encode_tiled(vae, pixels) if self.tiled else vae.model.encode(pixels, vae.scale)
            return np.asarray(latents.to("cpu", torch.float16).contiguous())

    def _encode_tiled(self, vae: Any, pixels: torch.Tensor) -> torch.Tensor:
        latents = []
        with contextlib.redirect_stderr(io.StringIO()):  # to hide diffsynth's progress bar
            # Each video gets a call of its own, since diffsynth scales its tiles up again for each video in a list.
            for video in pixels:
                as_float = video.to(getattr(torch, self.dtype))  # diffsynth blends the tiles in the video's dtype
                latents.append(
                    vae.encode([as_float], device="cpu", tiled=True, tile_size=TILE_SIZE, tile_stride=TILE_STRIDE)
                )
        return torch.cat(latents)


def latent_geometry(weights: Weights) -> tuple[int, int]:
    """Return a VAE checkpoint's number of latent channels, and how many pixels one latent spans along each side.

    Raises:
        ConfigError: The checkpoint is not a Wan VAE.
    """
    tensors = _vae_tensors(weights, verify_hash=False)
    with _reporting_wrong_checkpoint(weights, "a Wan 2.1 or 2.2 VAE"):
        channels = len(tensors["conv2.weight"])
        return channels, _DOWNSCALE_BY_CHANNELS[channels]


def decode(weights: Weights, latent: Array) -> Pixels:
    """Decode (C, 1 + n, h, w) latents to a uint8 (1 + 4n, H, W, 3) video. It is for previews, and caches no model."""
    vae = _to_device(_load_vae_without("encoder", weights), "float32")
    with torch.inference_mode():
        batch = torch.tensor(latent, dtype=torch.float32)[None]
        video = vae.single_decode(batch, device())[0]  # (3, frames, H, W), from -1 to 1
        pixels = (video.permute(1, 2, 3, 0) + 1) * 127.5
        return np.asarray(pixels.round().to("cpu", torch.uint8))


def _vae_tensors(weights: Weights, verify_hash: bool) -> dict[str, torch.Tensor]:
    """Load a VAE's state dict under Wan's own names, whichever release it is from."""
    tensors = weights.tensors(verify_hash)
    unprefixed = {name.removeprefix("vae.").removeprefix("model."): tensor for name, tensor in tensors.items()}
    return with_wan_names(unprefixed)


def _load_vae_without(unused_half: Literal["encoder", "decoder"], weights: Weights) -> Any:
    """Load diffsynth's VAE on the CPU, leaving out one half to save memory."""
    from diffsynth.models import wan_video_vae

    tensors = _vae_tensors(weights, verify_hash=True)
    with _reporting_wrong_checkpoint(weights, "a Wan 2.1 or 2.2 VAE"):
        channels = len(tensors["conv2.weight"])
        is_wan_2_1 = channels == _WAN_2_1_CHANNELS
        sizes = {"dim": len(tensors["encoder.conv1.weight"]), "z_dim": channels}
        if not is_wan_2_1 and unused_half == "encoder":  # Wan 2.2's decoder has a width of its own
            sizes["dec_dim"] = tensors["decoder.head.2.weight"].shape[1]
        with _skip_initialization():
            vae = wan_video_vae.WanVideoVAE() if is_wan_2_1 else wan_video_vae.WanVideoVAE38()
            # diffsynth's wrapper builds the network at its released size, so build it again at the checkpoint's.
            network_class = type(vae.model)
            vae.model = network_class(**sizes)
        setattr(vae.model, unused_half, torch.nn.Identity())
        used_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(unused_half)}
        vae.model.load_state_dict(used_tensors, assign=True)
    return vae


@lru_cache(maxsize=1)
def _load_vae_encoder(weights: Weights, dtype: str) -> Any:
    vae = _load_vae_without("decoder", weights)
    vae.model.encoder.register_forward_pre_hook(_prepare_frames)
    return _to_device(vae, dtype)


def _prepare_frames(encoder: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
    """Move the encoder's next few frames to its device and dtype, and scale them from 0..255 to -1..1."""
    (frames,) = arguments
    parameter = next(encoder.parameters())
    scaled = frames.to(parameter.device).float() / 127.5 - 1
    return scaled.to(parameter.dtype)


# The text encoder.


@dataclass(frozen=True)
class TextTask:
    """Some texts for a worker to embed, with the text encoder's checkpoint and the dtype to run it in."""

    weights: Weights
    dtype: str
    texts: Sequence[str]


def embed(task: TextTask) -> list[Array]:
    """Embed each text as float16 (tokens, D), without padding. None is batched, so none depends on the others."""
    tokenizer, model = _load_text_encoder(task.weights, task.dtype)
    embeddings = []
    for text in task.texts:
        ids, mask = tokenizer(text, return_mask=True, add_special_tokens=True)  # both (1, _MAX_TOKENS), padded
        length = int(mask.sum())
        with torch.inference_mode():
            embedding = model(ids[:, :length].to(device()), mask[:, :length].to(device()))[0]
            embeddings.append(np.asarray(embedding.to("cpu", torch.float16)))
    return embeddings


@lru_cache(maxsize=1)
def _load_text_encoder(weights: Weights, dtype: str) -> tuple[Any, Any]:
    """Return the tokenizer and the model."""
    from diffsynth.models.wan_video_text_encoder import HuggingfaceTokenizer, WanTextEncoder

    tokenizer = HuggingfaceTokenizer(name=str(weights.tokenizer()), seq_len=_MAX_TOKENS, clean="whitespace")
    tensors = weights.tensors()
    with _reporting_wrong_checkpoint(weights, "Wan's umT5 encoder"):
        vocabulary_size, width = tensors["token_embedding.weight"].shape
        position_buckets, heads = tensors["blocks.0.pos_embedding.embedding.weight"].shape
        block_numbers = {name.split(".")[1] for name in tensors if name.startswith("blocks.")}
        with _skip_initialization():
            model = WanTextEncoder(
                vocab=vocabulary_size,
                dim=width,
                dim_attn=len(tensors["blocks.0.attn.q.weight"]),
                dim_ffn=len(tensors["blocks.0.ffn.fc1.weight"]),
                num_heads=heads,
                num_layers=len(block_numbers),
                num_buckets=position_buckets,
            )
        model.load_state_dict(tensors, assign=True)
    return tokenizer, _to_device(model, dtype)
