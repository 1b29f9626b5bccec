"""An episode layer as the .pth files that existing Wan world-model trainers read."""

import io
import os
from pathlib import Path

import numpy as np

from roboshard.atomic import new_file, remove_drafts
from roboshard.cli.progress import Progress
from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.format.layers import record_members
from roboshard.store import load_version
from roboshard.store.episode_ranges import Ranges
from roboshard.store.playback import RangeReader

_CONTEXT = 512  # tokens, as Wan's pipeline pads them


def export_wan(ref: object, folder: str | os.PathLike[str], camera: str | None = None) -> int:
    """Write episode_000000/encoded_video.pth and so on, for one camera. Returns the number of episodes."""
    import torch

    version = load_version(ref)
    if "://" in os.fspath(folder):
        raise ConfigError(f"wan-pth is written to a folder, not to {folder}.")
    if (layer := version.manifest.layers.get("episode")) is None or layer.text is None:
        raise ConfigError(
            f"wan-pth needs a version that was built with --latents episode and --text-encoder; {ref} was not."
        )
    names = [own.name for own in layer.cameras]
    field = names.index(settings.choice(*names)("--camera", camera or names[0]))
    shape = (
        layer.channels,
        -1,
        layer.cameras[field].height // layer.shrink,
        layer.cameras[field].width // layer.shrink,
    )
    entries = version.table(layer.index).span(0, len(version.episodes))
    if absent := version.episodes["number"][entries["length"][:, field] == 0].tolist():
        raise ConfigError(f"Episodes {Ranges.of(absent)} have no video of {names[field]}. Build without them.")
    with Progress("exporting", len(entries), "episodes") as progress, RangeReader(version, layer.shards) as reader:
        for episode, entry in zip(version.episodes, entries, strict=True):
            members = record_members(reader.read(entry, -2))
            tokens = torch.tensor(version.prompt_embedding(layer.text, int(episode["start"])))
            record = {
                "latents": torch.tensor(np.frombuffer(reader.read(entry, field), "<f2").reshape(shape)).bfloat16(),
                "prompt_emb": {
                    "context": torch.nn.functional.pad(tokens, (0, 0, 0, _CONTEXT - len(tokens)))[None].bfloat16()
                },
                "cam_emb": {key: torch.tensor(members[key]) for key in version.manifest.calibration()},
                "episode_info": {
                    "episode_idx": int(episode["number"]),
                    "total_frames": members["episode"]["length"],
                    "pose_extraction_method": f"{layer.pose_method}_end_effector",
                    "version": version.id,
                },
            }
            path = Path(folder, f"episode_{episode['number']:06d}", "encoded_video.pth")
            remove_drafts(path.parent)
            # Given a path, torch would write its name inside. Given a file, it would hide why a write failed.
            saved = io.BytesIO()
            torch.save(record, saved)
            with new_file(path) as draft:
                draft.write_bytes(saved.getbuffer())
            progress.advance(1)
    return len(entries)
