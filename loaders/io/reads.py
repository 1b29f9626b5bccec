"""The records that describe one ranged read of a shard, and the checksum test on everything that is read.

A shard is a tar file of samples. A payload is one picture, depth map or latent in it, whose byte range and checksum
come from the version's index. A read is one request for a range that covers one or more neighbouring payloads. Each
payload is written to its batch's buffer: the block of memory that holds the batch's fixed-size arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from roboshard.errors import DamagedError
from roboshard.store.storage import Storage

Bytes = NDArray[np.uint8]  # (N,)
Decoder = Callable[[Bytes, memoryview], None]  # decodes stored bytes into the given memory


class Payload(NamedTuple):
    """One picture, depth map or latent in a shard, and where it goes in its batch.

    Attributes:
        offset: Its first byte in the shard.
        length: Its stored size in bytes.
        checksum: The XXH3-64 hash of its stored bytes.
        target: Its byte offset in the batch buffer. If its format has no fixed size, this is instead its key in
            `BatchTarget.variable_sized`.
        format_index: Its format, as an index into `ShardSet.formats`.
    """

    offset: int
    length: int
    checksum: int
    target: int
    format_index: int = 0


class PayloadFormat(NamedTuple):
    """How the stored bytes of one camera's payloads become part of a batch.

    Attributes:
        decoded_size: The bytes that a payload takes in the batch buffer. None for payloads that vary in size, such as
            a whole episode's latents, which are kept outside the buffer.
        decode: Decodes a payload into the buffer. None if the stored bytes are copied unchanged.
    """

    decoded_size: int | None
    decode: Decoder | None = None


class ShardSet(NamedTuple):
    """What all reads of one dataset's picture shards, or of its latent shards, have in common.

    Attributes:
        storage: Where the shards are.
        formats: The formats of their payloads.
    """

    storage: Storage
    formats: tuple[PayloadFormat, ...]


class BatchTarget(NamedTuple):
    """The memory that receives one batch's payloads.

    Attributes:
        buffer: The batch buffer, for payloads of a fixed size.
        variable_sized: Receives all other payloads, by `Payload.target`.
    """

    buffer: memoryview
    variable_sized: dict[int, Bytes]


@dataclass(slots=True)
class ReadCounts:
    """One process's running totals. `ShardLoader.stats` adds up those of its workers."""

    bytes: int = 0
    requests: int = 0
    retries: int = 0
    cache_hits: int = 0


@dataclass(slots=True, eq=False)
class Read:
    """One request for a byte range of a shard.

    Attributes:
        shard_set: The shard's storage and the formats of its payloads.
        path: The shard's path in that storage.
        start: The first byte of the range.
        stop: The byte after its last.
        in_place: Whether the kernel can read every payload straight into one batch buffer, with no further copy.
        payloads: The payloads in the range, by the number of the batch that needs them. Each list is sorted by offset.
    """

    shard_set: ShardSet
    path: str
    start: int
    stop: int
    in_place: bool
    payloads: dict[int, list[Payload]] = field(default_factory=dict)

    @property
    def url(self) -> str:
        """The shard's URL, or its full path if it is on a file system."""
        return self.shard_set.storage.url(self.path)

    def verify_and_write(self, payload: Payload, stored: Bytes, target: BatchTarget) -> bool:
        """Verify a payload's checksum, then decode or copy it into its batch.

        Args:
            payload: One of this read's payloads.
            stored: The bytes that were fetched for it.
            target: The memory of its batch.

        Returns:
            False, with nothing written, if the bytes do not match the checksum.

        Raises:
            DamagedError: The bytes match, but do not decode to the shape that the manifest gives.
        """
        if xxh3_64_intdigest(stored.data) != payload.checksum:
            return False
        decoded_size, decode = self.shard_set.formats[payload.format_index]
        if decoded_size is None:
            target.variable_sized[payload.target] = stored
            return True
        memory = target.buffer[payload.target : payload.target + decoded_size]
        try:
            if decode:
                decode(stored, memory)
            else:
                memory[:] = stored.data
        except ValueError as error:
            raise self.damage_error(f"holds a member that its manifest does not describe ({error})") from None
        return True

    def find_corrupt_payload(self, batch: int, buffer: memoryview) -> Payload | None:
        """After a read in place, return the first payload whose bytes in the batch buffer fail their checksum."""
        for payload in self.payloads[batch]:
            if xxh3_64_intdigest(buffer[payload.target : payload.target + payload.length]) != payload.checksum:
                return payload
        return None

    def damage_error(self, problem: str) -> DamagedError:
        """Return an error that names the shard. `problem` completes the sentence, as in "is missing"."""
        return DamagedError(f"The shard {self.url} {problem}. `roboshard verify` lists all damage.")

    def truncation_error(self) -> DamagedError:
        """Return the error for a shard that ends before this range does."""
        return self.damage_error(f"is cut short: it ends before byte {self.stop:,}")

    def checksum_error(self, payload: Payload) -> DamagedError:
        """Return the error for a payload whose bytes are wrong."""
        problem = f"the {payload.length:,} bytes at offset {payload.offset:,} do not match their checksum"
        return self.damage_error(f"is damaged: {problem}")
