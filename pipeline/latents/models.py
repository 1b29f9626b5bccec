"""diffsynth's Wan VAE and umT5 encoder. A worker loads each once and keeps it."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from roboshard.errors import ConfigError
from roboshard.format.npy import Array
from roboshard.pipeline.latents.diffusers_keys import with_wans_names
from roboshard.pipeline.latents.weights import Weights
from roboshard.transforms.geometry import Pixels

MAX_TOKENS = 512
TILE, TILE_STRIDE = (30, 52), (15, 26)  # in latents, as Wan's own pipeline has them
_SHRINK = {16: 8, 48: 16}  # pixels to a latent, by channels: Wan 2.1 and Wan 2.2


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _gpus_have_bfloat16() -> bool:
    return all(torch.cuda.get_device_capability(number) >= (8, 0) for number in range(torch.cuda.device_count()))


def _on_device(model: Any, dtype: str) -> Any:
    if dtype == "bfloat16" and not _gpus_have_bfloat16():
        raise ConfigError(f"A {torch.cuda.get_device_name()} has no bfloat16. Pass --latent-dtype float32.")
    return model.to(device(), getattr(torch, dtype)).eval()


def fastest_dtype() -> str:
    """bfloat16 where this machine has instructions for it: on every GPU, or else on the CPU."""
    if torch.cuda.is_available():
        return "bfloat16" if _gpus_have_bfloat16() else "float32"
    return "bfloat16" if getattr(torch.cpu, "_is_avx512_bf16_supported", bool)() else "float32"


@contextlib.contextmanager
def _expecting(weights: Weights, what: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, RuntimeError, AttributeError, ValueError) as error:
        raise ConfigError(f"{weights.flag}: {weights.name} is not {what} ({str(error)[:200]}).") from None


def _vae_tensors(weights: Weights, check: bool) -> dict[str, torch.Tensor]:
    tensors = weights.tensors(check)
    return with_wans_names({name.removeprefix("vae.").removeprefix("model."): each for name, each in tensors.items()})


def latent_geometry(weights: Weights) -> tuple[int, int]:
    """The latents' channels, and how many pixels one spans."""
    tensors = _vae_tensors(weights, check=False)
    with _expecting(weights, "a Wan 2.1 or 2.2 VAE"):
        channels = len(tensors["conv2.weight"])
        return channels, _SHRINK[channels]


@dataclass(frozen=True)
class Vae:
    weights: Weights
    dtype: str
    tiled: bool

    def encode(self, videos: Pixels) -> Array:
        """uint8 (N, 1 + 4n, H, W, 3) to float16 (N, C, 1 + n, h, w), each video on its own."""
        vae = self.load()
        # The videos stay in this process's memory. The encoder takes four frames at a time, through `_to_input`.
        pixels = torch.from_numpy(videos).permute(0, 4, 1, 2, 3)
        with torch.inference_mode():
            if not self.tiled:
                return np.asarray(vae.model.encode(pixels, vae.scale).to("cpu", torch.float16).contiguous())
            # diffsynth blends tiles in the video's dtype. And one video a call: it makes its tiles eight times larger
            # for each further video in a list.
            options = {"device": "cpu", "tiled": True, "tile_size": TILE, "tile_stride": TILE_STRIDE}
            with contextlib.redirect_stderr(io.StringIO()):  # it draws a bar
                latents = [vae.encode([video.to(getattr(torch, self.dtype))], **options) for video in pixels]
            return np.asarray(torch.cat(latents).to(torch.float16))

    def load(self) -> Any:
        return _load_vae(self.weights, self.dtype)


def _to_input(encoder: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
    """A few frames with values from 0 to 255, as the encoder takes them: on its device, in its dtype, from -1 to 1."""
    (frames,), weight = arguments, next(encoder.parameters())
    return (frames.to(weight.device).float() / 127.5 - 1).to(weight.dtype)


def _half_of_vae(weights: Weights, unused: str) -> Any:
    """Without its "encoder" or its "decoder"."""
    from diffsynth.models import wan_video_vae as wan

    tensors = _vae_tensors(weights, check=True)
    with _expecting(weights, "a Wan 2.1 or 2.2 VAE"):
        channels = len(tensors["conv2.weight"])
        sizes = {"dim": len(tensors["encoder.conv1.weight"]), "z_dim": channels}
        if channels != 16 and unused == "encoder":
            sizes["dec_dim"] = tensors["decoder.head.2.weight"].shape[1]
        with _without_initializing():
            vae = wan.WanVideoVAE() if channels == 16 else wan.WanVideoVAE38()
            vae.model = type(vae.model)(**sizes)
        setattr(vae.model, unused, torch.nn.Identity())
        vae.model.load_state_dict({name: t for name, t in tensors.items() if not name.startswith(unused)}, assign=True)
    return vae


@lru_cache(maxsize=1)
def _load_vae(weights: Weights, dtype: str) -> Any:
    vae = _half_of_vae(weights, unused="decoder")
    vae.model.encoder.register_forward_pre_hook(_to_input)
    return _on_device(vae, dtype)


def decode(weights: Weights, latent: Array) -> Pixels:
    """(C, 1 + n, h, w) to uint8 (1 + 4n, H, W, 3)."""
    vae = _on_device(_half_of_vae(weights, unused="encoder"), "float32")
    with torch.inference_mode():
        video = vae.single_decode(torch.tensor(latent, dtype=torch.float32)[None], device())[0]
        return np.asarray(((video.permute(1, 2, 3, 0) + 1) * 127.5).round().to("cpu", torch.uint8))


def _without_initializing() -> Any:
    from diffsynth.core.vram.initialization import skip_model_initialization

    return skip_model_initialization()


@dataclass(frozen=True)
class TextTask:
    weights: Weights
    dtype: str
    texts: Sequence[str]


@lru_cache(maxsize=1)
def _load_text_encoder(weights: Weights, dtype: str) -> tuple[Any, Any]:
    from diffsynth.models.wan_video_text_encoder import HuggingfaceTokenizer, WanTextEncoder

    tokenizer = HuggingfaceTokenizer(name=str(weights.tokenizer()), seq_len=MAX_TOKENS, clean="whitespace")
    tensors = weights.tensors()
    with _expecting(weights, "Wan's umT5 encoder"):
        vocab, dim = tensors["token_embedding.weight"].shape
        buckets, heads = tensors["blocks.0.pos_embedding.embedding.weight"].shape
        sizes = {"dim_attn": len(tensors["blocks.0.attn.q.weight"]), "dim_ffn": len(tensors["blocks.0.ffn.fc1.weight"])}
        layers = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
        with _without_initializing():
            model = WanTextEncoder(
                vocab=vocab, dim=dim, num_heads=heads, num_layers=layers, num_buckets=buckets, **sizes
            )
        model.load_state_dict(tensors, assign=True)
    return tokenizer, _on_device(model, dtype)


def embed(task: TextTask) -> list[Array]:
    """Each text's real tokens as float16 (tokens, D). One at a time, so that none depends on the others."""
    tokenizer, model = _load_text_encoder(task.weights, task.dtype)
    embeddings = []
    for text in task.texts:
        ids, mask = tokenizer(text, return_mask=True, add_special_tokens=True)
        real = int(mask.sum())
        with torch.inference_mode():
            embeddings.append(
                np.asarray(model(ids[:, :real].to(device()), mask[:, :real].to(device()))[0].to("cpu", torch.float16))
            )
    return embeddings


def unload() -> None:
    """Give the memory back, in a process that goes on to other work."""
    _load_vae.cache_clear()
    _load_text_encoder.cache_clear()
    torch.cuda.empty_cache()
