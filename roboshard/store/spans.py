"""Merging half-open integer spans, which is needed both for episode numbers and for byte ranges."""

from collections.abc import Iterable


def merge_spans(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sort (start, stop) spans, and merge those that overlap or touch."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            previous_start, previous_stop = merged[-1]
            merged[-1] = (previous_start, max(stop, previous_stop))
        else:
            merged.append((start, stop))
    return merged
