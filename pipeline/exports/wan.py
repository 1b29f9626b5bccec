"""Exporting whole-episode latents as the .pth files that existing Wan world-model training scripts read."""

import os
from pathlib import Path
from typing import Any

from roboshard.atomic import new_file, remove_drafts
from roboshard.cli.progress import Progress
from roboshard.errors import ConfigError
from roboshard.format.layers import record_members
from roboshard.format.manifest import Layer
from roboshard.pipeline.exports.layer_reader import LayerReader, torch_bytes
from roboshard.store import load_version
from roboshard.store.playback import Playback


def export_wan(ref: object, folder: str | os.PathLike[str], camera: str | None = None) -> int:
    """Write episode_000000/encoded_video.pth and so on, one file for each episode of both splits.

    Args:
        ref: A version that was built with `--latents episode` and `--text-encoder`.
        folder: The local folder to write into. Files of an earlier export are replaced.
        camera: The camera whose latents to export, or None for the first that has latents.

    Returns:
        The number of episodes.

    Raises:
        ConfigError: The folder is a URL, or the version lacks the latents, the text embeddings or the camera.
    """
    version = load_version(ref)
    if "://" in os.fspath(folder):
        raise ConfigError(f"wan-pth is written to a folder, not to {folder}.")
    layer = version.manifest.layers.get("episode")
    if layer is None or layer.text is None:
        raise ConfigError(
            f"wan-pth needs a version that was built with --latents episode and --text-encoder; {ref} was not."
        )
    numbers = version.episodes["number"].tolist()
    with LayerReader(version, layer, camera) as reader, Progress("exporting", len(numbers), "episodes") as progress:
        for number in numbers:
            contents = _file_contents(reader, layer, Playback.of(version, number))
            path = Path(folder, f"episode_{number:06d}", "encoded_video.pth")
            remove_drafts(path.parent)  # a killed export may have left a temporary file there
            with new_file(path) as draft:
                draft.write_bytes(torch_bytes(contents))
            progress.advance(1)
    return len(numbers)


def _file_contents(reader: LayerReader, layer: Layer, episode: Playback) -> dict[str, Any]:
    """Return the dictionary that is saved as one episode's file."""
    import torch

    version = episode.version
    # In a layer's index entry, the byte range after the cameras' holds the episode's poses and its episode.json.
    members = record_members(reader.read(episode.record(layer, 0), len(layer.cameras)))
    return {
        "latents": reader.latents(episode, 0),
        "prompt_emb": {"context": reader.context(episode, 0)},
        "cam_emb": {key: torch.tensor(members[key]) for key in version.manifest.calibration()},
        "episode_info": {
            "episode_idx": episode.number,
            "total_frames": members["episode"]["length"],
            "pose_extraction_method": f"{layer.pose_method}_end_effector",
            "version": version.id,
        },
    }
