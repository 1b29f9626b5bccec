"""`roboshard export`: an episode layer as the .pth files that existing Wan world-model trainers read."""

import argparse
import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from roboshard import settings
from roboshard.cli import Command
from roboshard.errors import ConfigError, DamagedError
from roboshard.layers import record_members
from roboshard.manifest import Layer
from roboshard.progress import Progress
from roboshard.storage import FileInfo
from roboshard.store import open_version
from roboshard.version import Version

_CONTEXT = 512  # tokens, as Wan's pipeline pads them


def _checked(version: Version, layer: Layer, entry: Any, field: int) -> bytes:
    path = layer.shards[entry["shard"]].path
    file: FileInfo | None = version.storage.stat(path)
    data = b""
    if file:
        with io.BufferedReader(version.storage.open(file)) as stream:
            stream.seek(int(entry["offset"][field]))
            data = stream.read(int(entry["length"][field]))
    if xxhash.xxh3_64_intdigest(data) != entry["xxh3"][field]:
        raise DamagedError(
            f"The shard {version.storage.url(path)} is missing or damaged. `roboshard verify` says more."
        )
    return data


def export_wan(ref: object, folder: str | os.PathLike[str], camera: str | None = None) -> int:
    """Write episode_000000/encoded_video.pth and so on, for one camera. Returns the number of episodes."""
    import torch

    version = open_version(ref)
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
        raise ConfigError(
            f"Episodes {settings.ranges('', absent)} have no video of {names[field]}. Build without them."
        )
    with Progress("exporting", len(entries), "episodes") as progress:
        for episode, entry in zip(version.episodes, entries, strict=True):
            members = record_members(_checked(version, layer, entry, -2))
            tokens = torch.tensor(version.prompt_embedding(layer.text, int(episode["start"])))
            record = {
                "latents": torch.tensor(
                    np.frombuffer(_checked(version, layer, entry, field), "<f2").reshape(shape)
                ).bfloat16(),
                "prompt_emb": {
                    "context": torch.nn.functional.pad(tokens, (0, 0, 0, _CONTEXT - len(tokens)))[None].bfloat16()
                },
                "cam_emb": {key: torch.tensor(members[key]) for key in ("extrinsic", "intrinsic")},
                "episode_info": {
                    "episode_idx": int(episode["number"]),
                    "total_frames": members["episode"]["length"],
                    "pose_extraction_method": f"{layer.pose_method}_end_effector",
                    "version": version.id,
                },
            }
            path = Path(folder, f"episode_{episode['number']:06d}", "encoded_video.pth")
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(record, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
            progress.advance(1)
    return len(entries)


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--format", required=True, choices=["wan-pth"])
    parser.add_argument("--camera", metavar="NAME", help="default: the layer's first")


def _run(arguments: argparse.Namespace) -> None:
    print(f"{export_wan(arguments.ref, arguments.folder, arguments.camera):,} episodes in {arguments.folder}")


EXPORT = Command("Write a version in another tool's format.", _declare, _run)
