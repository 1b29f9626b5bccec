"""Sets of episode numbers, kept as ranges, as in the flag `--episodes 0:10,12`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from roboshard.store.spans import merge_spans
from roboshard.transforms.chunking import Ints, Mask

NO_END = 2**62  # the stop of an open-ended range, such as `50:`
_MAX_RANGES_LENGTH = 200  # characters in a message


@dataclass(frozen=True)
class Ranges:
    """A set of episode numbers. Its `str` has the syntax of the flags.

    Attributes:
        spans: Half-open (start, stop) pairs, which are sorted and neither overlap nor touch.
    """

    spans: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, numbers: Iterable[int]) -> "Ranges":
        """Make the set of these episode numbers, which may be in any order."""
        return cls.joining((number, number + 1) for number in map(int, numbers))

    @classmethod
    def joining(cls, spans: Iterable[tuple[int, int]]) -> "Ranges":
        """Make the union of these (start, stop) spans, which may be in any order and may overlap."""
        return cls(tuple(merge_spans(spans)))

    def mask(self, numbers: Ints) -> Mask:
        """Return whether each of these numbers is in the set."""
        # The boundaries alternate between starts and stops, so a number is inside after an odd count of them.
        boundaries = np.array(self.spans, np.int64).ravel()
        boundaries_passed = np.searchsorted(boundaries, numbers, side="right")
        return (boundaries_passed % 2).astype(bool)

    def unmatched(self, numbers: Ints) -> "Ranges":
        """Return the spans that contain none of these numbers."""
        spans = np.array(self.spans, np.int64).reshape(-1, 2)
        below_start, below_stop = np.searchsorted(np.sort(numbers), spans).T
        is_empty = below_start == below_stop
        return Ranges(tuple(span for span, empty in zip(self.spans, is_empty, strict=True) if empty))

    def spelled(self, most: int = 30) -> str:
        """Format the set for prose, with inclusive ends, as in "2-3, 8". Only the first `most` spans are shown."""
        parts = []
        for start, stop in self.spans[:most]:
            last = stop - 1
            parts.append(str(start) if start == last else f"{start}\N{EN DASH}{last}")
        if len(self.spans) > most:
            parts.append("…")
        return ", ".join(parts)

    def __str__(self) -> str:
        parts = []
        for start, stop in self.spans:
            if stop == start + 1:
                parts.append(str(start))
            elif stop == NO_END:
                parts.append(f"{start}:")
            else:
                parts.append(f"{start}:{stop}")
        return ",".join(parts)


def format_numbers(numbers: Iterable[int]) -> str:
    """Write episode numbers as ranges, such as "0:10,12", cut short to fit in a message."""
    return str(Ranges.of(numbers))[:_MAX_RANGES_LENGTH]
