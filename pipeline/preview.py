"""`roboshard preview`: an episode as it lies in the shards, or its latents decoded again."""

import argparse
import logging
from pathlib import Path

from PIL import Image

from roboshard.atomic import new_file
from roboshard.cli import Command, show
from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.format.layers import clip_frames, latent_count
from roboshard.maintenance.preview import comparison_sheet, contact_sheet, write_video
from roboshard.store import load_version
from roboshard.store.playback import Playback, RangeReader

_MOST_FRAMES = 33  # that are decoded of an episode layer. The VAE is causal, so the rest changes nothing in them

_log = logging.getLogger("roboshard")


def latent_sheet(episode: Playback, kind: str, vae: str, step: int) -> Image.Image:
    """The record at or before this step, below the frames that it stands for."""
    from roboshard.pipeline.latents import models
    from roboshard.pipeline.latents.weights import VAE_FILES, Weights

    version = episode.version
    layer, weights = version.layer(kind), Weights.find("--vae", vae, VAE_FILES)
    if models.latent_geometry(weights) != (layer.channels, layer.shrink):
        raise ConfigError(f"--vae is of another Wan than the one that made these latents of {layer.channels} channels.")
    if weights.blob != layer.vae:
        _log.warning("--vae is another file than the one that made these latents, which is %s.", layer.vae.sha256[:12])
    first = step - step % layer.stride if layer.stride else 0
    count = clip_frames(version.manifest.chunk, layer) if layer.stride else min(layer.max_frames or 2**62, _MOST_FRAMES)
    steps = range(first, episode.length, layer.frame_step)[:count]
    entry, decoded = episode.record(layer, first), {}
    with RangeReader(version, layer.shards) as reader:
        for place, camera in enumerate(layer.cameras):
            if entry["length"][place]:
                latent = reader.latent(layer, entry, place)
                decoded[camera] = models.decode(weights, latent[:, : latent_count(len(steps))])
    return comparison_sheet(episode, steps, decoded)


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF")
    parser.add_argument("--episode", metavar="N", help="default: the first")
    parser.add_argument("--output", metavar="FILE", type=Path, help=".png, .jpg or .mp4; default: NAME-EPISODE.png")
    parser.add_argument("--layer", choices=("clip", "episode"), help="show its latents, decoded, below the frames")
    parser.add_argument("--vae", metavar="FILE_OR_HUB_ID", help="for --layer")
    parser.add_argument(
        "--step", metavar="N", help="where the clip begins, counted from the episode's first; default: 0"
    )


def _run(arguments: argparse.Namespace) -> None:
    version = load_version(arguments.ref)
    number = settings.integer(0)("--episode", arguments.episode or version.episodes["number"][0])
    episode, path = Playback.of(version, number), arguments.output or Path(f"{version.name}-{number}.png")
    if bool(arguments.layer) != bool(arguments.vae) or (arguments.step and arguments.layer != "clip"):
        raise ConfigError("--layer and --vae go together, and --step needs --layer clip.")
    step = settings.integer(0, episode.length - 1)("--step", arguments.step or 0)
    if path.suffix.lower() == ".mp4" and not arguments.layer:
        write_video(episode, path)
    elif path.suffix.lower() in (".png", ".jpg", ".jpeg"):
        sheet = (
            latent_sheet(episode, arguments.layer, arguments.vae, step) if arguments.layer else contact_sheet(episode)
        )
        with new_file(path) as draft:
            sheet.save(draft)
    else:
        raise ConfigError(f"--output must end in .png or .jpg, or without --layer in .mp4, and is {path}.")
    show(path)


PREVIEW = Command("Draw an episode from the shards, with its instruction and action curves.", _declare, _run)
