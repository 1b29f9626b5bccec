"""Exporting a version's latents as the cache that diffsynth's Wan trainer reads with `--task sft:train`.

That trainer normally works in two stages, of which the first runs the VAE and the text encoder and saves their outputs.
This export takes the place of the first stage.
"""

import logging
from pathlib import Path
from typing import Any

from roboshard.atomic import new_folder
from roboshard.cli.progress import Progress
from roboshard.errors import ConfigError
from roboshard.format.layers import clip_frames, frame_count
from roboshard.pipeline.exports.layer_reader import LayerReader, torch_bytes
from roboshard.store import load_version
from roboshard.store.playback import Playback

# What the trainer's own first stage would save beside the tensors, with its default flags.
_DEFAULT_SETTINGS = {
    "cfg_scale": 1,
    "cfg_merge": False,
    "tiled": False,
    "min_timestep_boundary": 0,
    "max_timestep_boundary": 1,
    "use_gradient_checkpointing": True,
    "use_gradient_checkpointing_offload": False,
}

_log = logging.getLogger("roboshard")


def export_diffsynth(ref: object, folder: Path, camera: str | None, split: str) -> int:
    """Write one EPISODE_FRAME.pth for each clip, or for each episode if the latents are of whole episodes.

    A clip that runs past its episode's end is left out, since the trainer has no mask for its repeated frames.

    Args:
        ref: A version that was built with `--latents` and `--text-encoder`.
        folder: The folder to create. It must be empty or absent, since the trainer takes every .pth file below it.
        camera: The camera whose latents to export, or None for the first that has latents.
        split: "train", "val" or "all".

    Returns:
        The number of episodes in the split.

    Raises:
        ConfigError: The version lacks the latents, the text embeddings or the camera, the folder is not empty, or
            there is nothing to write.
    """
    version = load_version(ref)
    layer = next(iter(version.manifest.layers.values()), None)
    if layer is None or layer.text is None:
        raise ConfigError(f"diffsynth needs a version that was built with --latents and --text-encoder; {ref} was not.")
    numbers = version.numbers(split)
    steps_to_last_frame = (clip_frames(version.manifest.chunk, layer) - 1) * layer.frame_step

    written = 0
    skipped = 0
    with (
        new_folder(folder) as draft,
        LayerReader(version, layer, camera) as reader,
        Progress("exporting", len(numbers), "episodes") as progress,
    ):
        for number in numbers.tolist():
            episode = Playback.of(version, number)
            first_steps = range(0, episode.length, layer.stride) if layer.stride else [0]
            for step in first_steps:
                if layer.stride and step + steps_to_last_frame >= episode.length:
                    skipped += 1
                    continue
                path = draft / f"{number:06d}_{episode.first_frame + step:06d}.pth"
                path.write_bytes(torch_bytes(_trainer_inputs(reader, episode, step)))
                written += 1
            progress.advance(1)
        if not written:
            raise ConfigError(f"The {split} split of {ref} has no whole clip or episode.")
    if skipped:
        _log.info("%s clip(s) run past their episode's end, and are left out.", f"{skipped:,}")
    return len(numbers)


def _trainer_inputs(reader: LayerReader, episode: Playback, step: int) -> tuple[dict[str, Any], ...]:
    """Return diffsynth's three dictionaries of inputs: the shared ones, the prompt's and the negative prompt's."""
    latents = reader.latents(episode, step)
    shared = {
        "input_latents": latents[None],
        "height": reader.camera.height,
        "width": reader.camera.width,
        "num_frames": frame_count(latents.shape[1]),
        **_DEFAULT_SETTINGS,
    }
    positive = {"context": reader.context(episode, step)}
    return shared, positive, {}
