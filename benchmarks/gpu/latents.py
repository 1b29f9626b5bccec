"""Wan 2.1's encoder as a build runs it. Its weights are seeded, which changes the latents and not the work."""

import importlib.util

import numpy as np
import torch

from benchmarks.measure import Result, rate
from roboshard.pipeline.latents import models
from roboshard.pipeline.latents.weights import VAE_FILES, Weights


def _videos(count, frames, height, width):
    return np.random.default_rng(0).integers(256, size=(count, frames, height, width, 3), dtype=np.uint8)


def _error(vae, reference):
    """Against diffsynth's own `encode`, in float32 on the CPU."""
    video = _videos(1, 9, 64, 64)
    with torch.no_grad():
        expected = reference.encode(torch.from_numpy(video).permute(0, 4, 1, 2, 3) / 127.5 - 1, device="cpu").numpy()
    return float(
        np.linalg.norm(vae.encode(video) - expected)
        / np.linalg.norm(expected - expected.mean((2, 3, 4), keepdims=True))
    )


def wan(bench):
    if not importlib.util.find_spec("diffsynth"):
        yield "Wan's encoder was not run: diffsynth is not installed."
        return
    from testkit.wan import save_vae

    torch.backends.cudnn.benchmark = False  # as in a build; the trainer turned it on
    reference = save_vae(bench.folder / VAE_FILES[0], bench.scale.wan_width)
    vae = models.Vae(Weights.find("--vae", str(bench.folder), VAE_FILES), models.fastest_dtype(), tiled=False)
    ours = f"{vae.dtype} on the {bench.device.type}"
    yield Result("Wan's latents: error", ours, "float32 on the CPU", 100 * _error(vae, reference), at_most=5, unit="%")
    for count, frames, height, width in bench.scale.wan_videos:
        videos, what = _videos(count, frames, height, width), f"Wan, {count} x {frames} frames of {height}x{width}"
        vae.encode(videos[:, :9])  # cuDNN chooses its kernels
        if bench.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        videos_a_second = rate(lambda videos=videos: len(vae.encode(videos)))
        yield Result(what, ours, "", frames * videos_a_second, unit=" frames/s")
        if bench.on_gpu:
            yield Result(f"{what}: GPU memory", "peak", "", torch.cuda.max_memory_allocated() / 1e9, unit=" GB")
    models.unload()
