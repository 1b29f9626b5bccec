"""Sets of episode numbers, as people write them: 0:10,12."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from roboshard.transforms.chunking import Ints, Mask

NO_END = 2**62  # where a range like 50: stops


@dataclass(frozen=True)
class Ranges:
    """Sorted half-open spans that do not touch."""

    spans: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, numbers: Iterable[int]) -> "Ranges":
        return cls.joining((number, number + 1) for number in map(int, numbers))

    @classmethod
    def joining(cls, spans: Iterable[tuple[int, int]]) -> "Ranges":
        """From spans in any order, which may overlap."""
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(spans):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
            else:
                merged.append((start, stop))
        return cls(tuple(merged))

    def mask(self, numbers: Ints) -> Mask:
        return (np.searchsorted(np.array(self.spans, np.int64).ravel(), numbers, side="right") % 2).astype(bool)

    def unmatched(self, numbers: Ints) -> "Ranges":
        """The spans in which none of `numbers` lies."""
        places = np.searchsorted(np.sort(numbers), np.array(self.spans, np.int64).reshape(-1, 2))
        return Ranges(tuple(span for span, (a, b) in zip(self.spans, places, strict=True) if a == b))

    def spelled(self, most: int = 30) -> str:
        """For a reader, with each span's last number in it: 2-3, 8."""
        spans = [str(a) if b == a + 1 else f"{a}\N{EN DASH}{b - 1}" for a, b in self.spans[:most]]
        return ", ".join(spans + ["…"] * (len(self.spans) > most))

    def __str__(self) -> str:
        return ",".join(str(a) if b == a + 1 else f"{a}:{'' if b == NO_END else b}" for a, b in self.spans)
