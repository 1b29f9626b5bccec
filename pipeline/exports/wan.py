"""An episode layer as the .pth files that existing Wan world-model trainers read."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

from roboshard.atomic import new_file, remove_drafts
from roboshard.cli.progress import Progress
from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.format.layers import record_members
from roboshard.format.manifest import Layer
from roboshard.store import load_version
from roboshard.store.episode_ranges import Ranges
from roboshard.store.playback import Playback, RangeReader
from roboshard.store.version import Version

if TYPE_CHECKING:
    import torch

_CONTEXT = 512  # tokens, as Wan's pipeline pads them


class LayerReader(RangeReader):
    """One camera of a layer that has text, as Wan's trainers take it. By default it is the layer's first."""

    def __init__(self, version: Version, layer: Layer, camera: str | None) -> None:
        super().__init__(version, layer.shards)
        names = [own.name for own in layer.cameras]
        self._layer = layer
        self._field = names.index(settings.choice(*names)("--camera", camera or names[0]))
        self.camera = layer.cameras[self._field]
        index = version.table(layer.index)
        entries = index.span(0, len(index))
        if absent := version.episodes["number"][entries["episode"][entries["length"][:, self._field] == 0]].tolist():
            raise ConfigError(f"Episodes {Ranges.of(absent)} have no video of {self.camera.name}. Build without them.")

    def latents(self, episode: Playback, step: int) -> "torch.Tensor":
        """bfloat16 (C, T, h, w)."""
        import torch

        return torch.tensor(self.latent(self._layer, episode.record(self._layer, step), self._field)).bfloat16()

    def context(self, episode: Playback, step: int) -> "torch.Tensor":
        """bfloat16 (1, 512, D)."""
        import torch

        assert self._layer.text
        tokens = torch.tensor(episode.version.prompt_embedding(self._layer.text, episode.start + step))
        return torch.nn.functional.pad(tokens, (0, 0, 0, _CONTEXT - len(tokens)))[None].bfloat16()


def torch_bytes(record: object) -> bytes:
    """Given a path, torch would write its name inside. Given a file, it would hide why a write failed."""
    import torch

    saved = io.BytesIO()
    torch.save(record, saved)
    return saved.getvalue()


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
    numbers = version.episodes["number"].tolist()
    with LayerReader(version, layer, camera) as reader, Progress("exporting", len(numbers), "episodes") as progress:
        for number in numbers:
            episode = Playback.of(version, number)
            members = record_members(reader.read(episode.record(layer, 0), -2))
            record = {
                "latents": reader.latents(episode, 0),
                "prompt_emb": {"context": reader.context(episode, 0)},
                "cam_emb": {key: torch.tensor(members[key]) for key in version.manifest.calibration()},
                "episode_info": {
                    "episode_idx": number,
                    "total_frames": members["episode"]["length"],
                    "pose_extraction_method": f"{layer.pose_method}_end_effector",
                    "version": version.id,
                },
            }
            path = Path(folder, f"episode_{number:06d}", "encoded_video.pth")
            remove_drafts(path.parent)
            with new_file(path) as draft:
                draft.write_bytes(torch_bytes(record))
            progress.advance(1)
    return len(numbers)
