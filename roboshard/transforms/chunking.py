"""Finds the steps of an action chunk, a history or any other window around a step, without leaving its episode.

The build, the loaders and a robot's Preprocessor all use this, so that they pad an episode's ends in the same way.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


def window(rows: Ints, first: Ints | int, last: Ints | int, offsets: Sequence[int] | Ints) -> tuple[Ints, Mask]:
    """Add each offset to each row. A result outside the row's episode becomes the episode's first or last row.

    Args:
        rows: (N,), the positions of some steps in a table that has one row for each step.
        first: The first row of each step's episode, as (N,) or as one number for all.
        last: The last row of each step's episode, likewise.
        offsets: (K,), in steps. A negative offset is in the past.

    Returns:
        The window's rows (N, K), and a padding mask (N, K) that is true where the offset fell outside the episode.
    """
    unclamped = rows[:, None] + np.asarray(offsets, np.int64)
    clamped = np.maximum(unclamped, np.reshape(first, (-1, 1)))
    clamped = np.minimum(clamped, np.reshape(last, (-1, 1)))
    return clamped, clamped != unclamped
