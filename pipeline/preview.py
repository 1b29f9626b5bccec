"""`roboshard preview`: drawing an episode from the shards, or its latents decoded back into pictures.

The drawing itself is in roboshard/maintenance/preview.py. The command is here because it may need the pipeline's VAE.
"""

import argparse
import logging
from pathlib import Path

from PIL import Image

from roboshard.atomic import new_file
from roboshard.cli import Command, Example, add_choice_flag, add_ref_argument, show
from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.format.layers import clip_frames, latent_count
from roboshard.format.manifest import Layer
from roboshard.maintenance.preview import comparison_sheet, contact_sheet, write_video
from roboshard.store import load_version
from roboshard.store.playback import Playback, ShardReader

# Of a whole episode's latents, only so many frames are decoded. The VAE is causal, so later ones do not affect them.
_MAX_EPISODE_FRAMES = 33

_log = logging.getLogger("roboshard")


def _steps_to_decode(episode: Playback, layer: Layer, step: int) -> range:
    """The steps of the clip that begins at or before `step`, or for a layer of whole episodes the first steps."""
    if layer.stride:  # only clips have one
        first_step = step - step % layer.stride
        frame_count = clip_frames(episode.version.manifest.chunk, layer)
    else:
        first_step = 0
        frame_count = min(layer.max_frames or _MAX_EPISODE_FRAMES, _MAX_EPISODE_FRAMES)
    return range(first_step, episode.length, layer.frame_step)[:frame_count]


def _latent_sheet(episode: Playback, layer_name: str, vae: str, step: int) -> Image.Image:
    """Decode the latents at or before this step with the VAE, and draw them below the frames that they stand for."""
    from roboshard.pipeline.latents import models
    from roboshard.pipeline.latents.weights import VAE_FILES, Weights

    layer = episode.version.layer(layer_name)
    weights = Weights.find("--vae", vae, VAE_FILES)
    if models.latent_geometry(weights) != (layer.channels, layer.shrink):
        raise ConfigError(f"--vae is of another Wan than the one that made these latents of {layer.channels} channels.")
    if weights.blob != layer.vae:
        _log.warning("--vae is another file than the one that made these latents, which is %s.", layer.vae.sha256[:12])

    steps = _steps_to_decode(episode, layer, step)
    index_entry = episode.record(layer, steps.start)
    decoded = {}
    with ShardReader(episode.version, layer.shards) as reader:
        for position, camera in enumerate(layer.cameras):
            if not index_entry["length"][position]:  # this camera's video was missing
                continue
            latent = reader.latent(layer, index_entry, position)  # (C, T, h, w)
            decoded[camera] = models.decode(weights, latent[:, : latent_count(len(steps))])
    return comparison_sheet(episode, steps, decoded)


def _declare(parser: argparse.ArgumentParser) -> None:
    add_ref_argument(parser, "The version")
    parser.add_argument("--episode", metavar="N", help="The episode's number. Default: the version's first.")
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        help="A .png or .jpg for a grid of steps, or an .mp4 for a video. Default: STORENAME-EPISODE.png.",
    )
    latents = parser.add_argument_group("video latents")
    add_choice_flag(latents, "--layer", ("clip", "episode"), "Decode this layer's latents, and draw them too.")
    latents.add_argument("--vae", metavar="FILE_OR_HUB_ID", help="The weights of the VAE that decodes them.")
    latents.add_argument("--step", metavar="N", help="The step of the episode at which the clip begins. Default: 0.")


def _run(arguments: argparse.Namespace) -> None:
    version = load_version(arguments.ref)
    number = settings.integer(0)("--episode", arguments.episode or version.episodes["number"][0])
    episode = Playback.of(version, number)
    path = arguments.output or Path(f"{version.name}-{number}.png")
    if bool(arguments.layer) != bool(arguments.vae) or (arguments.step and arguments.layer != "clip"):
        raise ConfigError("--layer and --vae go together, and --step needs --layer clip.")
    step = settings.integer(0, episode.length - 1)("--step", arguments.step or 0)

    suffix = path.suffix.lower()
    if suffix == ".mp4" and not arguments.layer:
        write_video(episode, path)
    elif suffix in (".png", ".jpg", ".jpeg"):
        if arguments.layer:
            sheet = _latent_sheet(episode, arguments.layer, arguments.vae, step)
        else:
            sheet = contact_sheet(episode)
        with new_file(path) as draft:
            sheet.save(draft)
    else:
        raise ConfigError(f"--output must end in .png or .jpg, or without --layer in .mp4, and is {path}.")
    show(path)


PREVIEW = Command(
    usage="REF [FLAG...]",
    description="Draw an episode as it is in the shards: its pictures, its instruction and the curves of its action.",
    examples=[
        Example("Draw the first episode, into arm-0.png.", "stores/arm"),
        Example("Make a video of episode 12.", "stores/arm --episode 12 --output twelve.mp4"),
    ],
    declare=_declare,
    run=_run,
)
