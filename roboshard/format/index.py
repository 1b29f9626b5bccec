"""Defines the NumPy record types of a version's episode table and of its index, which locates samples in the shards.

The index has one row for each step, sorted by episode number and then by frame. The tracks (the tables of states,
actions and other per-step numbers) have the same rows.
"""

from typing import Any

import numpy as np

# One row of the episode table.
EPISODE = np.dtype(
    [
        ("number", "<i8"),  # the episode number that users see
        ("start", "<i8"),  # its first row in the index and the tracks
        ("length", "<i8"),  # its number of steps
        ("first_frame", "<i8"),  # the source's frame number of its first step; above 0 if the build dropped some
        ("split", "u1"),  # a position in manifest.SPLITS: 0 for "train" and 1 for "val"
        ("uid", "S47"),  # the text that its samples' keys start with in the shards
    ]
)

MAX_SHARD_BYTES = 2**32 - 1  # the index holds offsets in 32 bits


def index_dtype(fields: int) -> np.dtype[Any]:
    """Return the type of one row of the index, for samples that have this many fields (pictures and depth maps).

    A row holds a byte range of the shard for each field, and a last one for the sample's small arrays and its JSON.
    The range of an absent picture has length 0.
    """
    one_per_range = (fields + 1,)
    return np.dtype(
        [
            ("shard", "<u4"),  # a position in the manifest's shards
            ("episode", "<u4"),  # a row of the episode table
            ("frame", "<u4"),
            ("offset", "<u4", one_per_range),
            ("length", "<u4", one_per_range),
            ("xxh3", "<u8", one_per_range),  # the checksum of the range's bytes
        ]
    )
