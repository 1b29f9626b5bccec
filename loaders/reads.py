"""Ranged reads of shards, and the check that every byte passes on its way into a batch."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from roboshard.errors import DamagedError
from roboshard.geometry import Pixels
from roboshard.storage import Storage

Bytes = Pixels  # (N,) of uint8
Decoder = Callable[[Bytes, Bytes], None]
# A range that the index gives: its offset, length and xxh3, where it goes, and a decoder unless it goes as it is.
Part = tuple[int, int, int, Bytes, Decoder | None]

MAX_GAP = 2048  # bytes between two parts that are read through: a tar header with its padding, and an .npy header
MAX_READ = 4 << 20
_MAX_PARTS = 256  # a scattered read takes two buffers for each, and at most 1,024


class Read(NamedTuple):
    storage: Storage
    path: str
    start: int
    stop: int
    parts: list[Part]  # by offset, without overlap

    def damaged(self, problem: str) -> DamagedError:
        return DamagedError(f"The shard {self.storage.url(self.path)} {problem}. `roboshard verify` lists all damage.")

    def mismatch(self, part: Part) -> DamagedError:
        return self.damaged(f"is damaged: the {part[1]:,} bytes at offset {part[0]:,} do not match their checksum")


def join(storage: Storage, parts: Iterable[tuple[str, Part]]) -> list[Read]:
    """As few reads as cover these parts, which come with their shard's path, sorted by shard and offset."""
    reads = []
    current, start, stop = "", 0, 0
    group: list[Part] = []
    for path, part in parts:
        offset, end = part[0], part[0] + part[1]
        if path != current or not 0 <= offset - stop <= MAX_GAP or end - start > MAX_READ or len(group) == _MAX_PARTS:
            if group:
                reads.append(Read(storage, current, start, stop, group))
            current, start, group = path, offset, []
        group.append(part)
        stop = end
    return [*reads, Read(storage, current, start, stop, group)] if group else reads


def place(read: Read, part: Part, body: Bytes) -> bool:
    """Put a part's bytes where they go, if they are the right ones."""
    _, _, checksum, target, decode = part
    if xxh3_64_intdigest(body) != checksum:  # type: ignore[arg-type]
        return False
    try:
        if decode:
            decode(body, target)
        else:
            target[:] = body
    except ValueError as error:
        raise read.damaged(f"holds a member that its manifest does not describe ({error})") from None
    return True


def deliver(read: Read, data: Bytes) -> None:
    """Check and place every part. `data` starts where the read does."""
    for part in read.parts:
        start = part[0] - read.start
        if not place(read, part, data[start : start + part[1]]):
            raise read.mismatch(part)
