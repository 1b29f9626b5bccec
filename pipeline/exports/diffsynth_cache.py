"""A layer as the cache that diffsynth's Wan trainer reads with `--task sft:train`."""

import logging
from pathlib import Path

from roboshard.atomic import new_folder
from roboshard.cli.progress import Progress
from roboshard.errors import ConfigError
from roboshard.format.layers import clip_frames
from roboshard.pipeline.exports.wan import LayerReader, torch_bytes
from roboshard.store import load_version
from roboshard.store.playback import Playback

# What the trainer's own first stage would save beside the tensors, with its default flags.
_SHARED = {"cfg_scale": 1, "cfg_merge": False, "tiled": False, "min_timestep_boundary": 0, "max_timestep_boundary": 1}
_SHARED |= {"use_gradient_checkpointing": True, "use_gradient_checkpointing_offload": False}

_log = logging.getLogger("roboshard")


def export_diffsynth(ref: object, folder: Path, camera: str | None, split: str) -> int:
    """Write a file of (shared, positive, negative) inputs for each record. Returns the number of episodes."""
    version = load_version(ref)
    layer = next(iter(version.manifest.layers.values()), None)
    if layer is None or layer.text is None:
        raise ConfigError(f"diffsynth needs a version that was built with --latents and --text-encoder; {ref} was not.")
    numbers = version.numbers(split)
    span = (clip_frames(version.manifest.chunk, layer) - 1) * layer.frame_step
    written = padded = 0
    with (
        new_folder(folder) as draft,  # the trainer would take any other .pth below it
        LayerReader(version, layer, camera) as reader,
        Progress("exporting", len(numbers), "episodes") as progress,
    ):
        for number in numbers.tolist():
            episode = Playback.of(version, number)
            for step in range(0, episode.length, layer.stride or episode.length):
                if layer.stride and step + span >= episode.length:  # the trainer has no mask for repeated frames
                    padded += 1
                    continue
                latents = reader.latents(episode, step)
                size = {
                    "height": reader.camera.height,
                    "width": reader.camera.width,
                    "num_frames": 4 * latents.shape[1] - 3,
                }
                shared = {"input_latents": latents[None], **size, **_SHARED}
                inputs: tuple[object, ...] = (shared, {"context": reader.context(episode, step)}, {})
                (draft / f"{number:06d}_{episode.first_frame + step:06d}.pth").write_bytes(torch_bytes(inputs))
                written += 1
            progress.advance(1)
        if not written:
            raise ConfigError(f"The {split} split of {ref} has no whole clip or episode.")
    if padded:
        _log.info("%s clip(s) run past their episode's end, and are left out.", f"{padded:,}")
    return len(numbers)
