"""Dividing a sequence of episodes among shards of a limited size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Piece:
    """The part of an episode that goes into one shard: its steps from `start` to `stop` - 1."""

    episode: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


def pack(episodes: Iterable[tuple[int, int, int]], max_bytes: int) -> Iterator[list[Piece]]:
    """Fill one shard after another with episodes, in order.

    An episode is cut only if it is larger than a shard. A step that is larger than a shard gets a shard to itself.

    Args:
        episodes: For each episode, (its number, its number of steps, the bytes of one step).
        max_bytes: The size limit of a shard.

    Yields:
        The pieces of each shard.
    """
    shard: list[Piece] = []
    shard_bytes = 0
    for number, steps, step_bytes in episodes:
        max_steps = max(1, max_bytes // step_bytes)
        for start in range(0, steps, max_steps):
            piece = Piece(number, start, min(start + max_steps, steps))
            piece_bytes = len(piece) * step_bytes
            if shard and shard_bytes + piece_bytes > max_bytes:
                yield shard
                shard = []
                shard_bytes = 0
            shard.append(piece)
            shard_bytes += piece_bytes
    if shard:
        yield shard
