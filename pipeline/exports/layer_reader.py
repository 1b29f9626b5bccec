"""Reading a version's latents and text embeddings as the torch tensors that Wan video-model trainers expect.

Both exports of latents use this: diffsynth's training cache, and the .pth files of older Wan scripts. torch is imported
only on use, so that importing an export stays quick.
"""

import io
from typing import TYPE_CHECKING

from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.format.manifest import Layer
from roboshard.store.episode_ranges import Ranges
from roboshard.store.playback import Playback, ShardReader
from roboshard.store.version import Version

if TYPE_CHECKING:
    import torch

_CONTEXT_TOKENS = 512  # Wan's pipeline pads every text embedding to this length


class LayerReader(ShardReader):
    """Reads one camera of a latent layer. It is a context manager.

    Args:
        version: The version that has the layer.
        layer: The layer, which must have text embeddings.
        camera: The camera's name, or None for the layer's first.

    Attributes:
        camera: The chosen camera, with the size of the frames that were encoded.

    Raises:
        ConfigError: The layer has no such camera, or some episodes have no video of it.
    """

    def __init__(self, version: Version, layer: Layer, camera: str | None) -> None:
        super().__init__(version, layer.shards)
        names = [layer_camera.name for layer_camera in layer.cameras]
        parse_camera = settings.choice(*names)
        self._layer = layer
        self._camera_index = names.index(parse_camera("--camera", camera or names[0]))
        self.camera = layer.cameras[self._camera_index]
        self._refuse_missing_video(version)

    def _refuse_missing_video(self, version: Version) -> None:
        index = version.table(self._layer.index)
        entries = index.span(0, len(index))
        is_missing = entries["length"][:, self._camera_index] == 0
        episode_rows = entries["episode"][is_missing]
        numbers = version.episodes["number"][episode_rows].tolist()
        if numbers:
            raise ConfigError(f"Episodes {Ranges.of(numbers)} have no video of {self.camera.name}. Build without them.")

    def latents(self, episode: Playback, step: int) -> "torch.Tensor":
        """Return the bfloat16 (C, T, h, w) latents of the clip that begins at `step`, or of the whole episode."""
        import torch

        entry = episode.record(self._layer, step)
        return torch.tensor(self.latent(self._layer, entry, self._camera_index)).bfloat16()

    def context(self, episode: Playback, step: int) -> "torch.Tensor":
        """Return the embedding of the instruction at `step`, padded with zeros to bfloat16 (1, 512, D)."""
        import torch

        assert self._layer.text
        tokens = torch.tensor(episode.version.prompt_embedding(self._layer.text, episode.start + step))
        padded = torch.nn.functional.pad(tokens, (0, 0, 0, _CONTEXT_TOKENS - len(tokens)))
        return padded[None].bfloat16()


def torch_bytes(record: object) -> bytes:
    """Return the content of a .pth file that holds `record`.

    It is made in memory. Given a path, `torch.save` would write the file's temporary name into it, and given an open
    file, it would hide the reason why a write failed.
    """
    import torch

    buffer = io.BytesIO()
    torch.save(record, buffer)
    return buffer.getvalue()
