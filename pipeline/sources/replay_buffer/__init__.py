"""Reads Diffusion Policy's ReplayBuffer, which is a group of Zarr arrays. Start at source.py.

`recognize` is registered as an entry point, as another package's format would be. `FORMAT` and `INSTRUCTION` are shared
with the exporter that writes a roboshard version as such a buffer.
"""

from roboshard.pipeline.sources.replay_buffer.attributes import FORMAT, INSTRUCTION
from roboshard.pipeline.sources.replay_buffer.source import recognize

__all__ = ["FORMAT", "INSTRUCTION", "recognize"]
