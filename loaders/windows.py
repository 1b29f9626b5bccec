"""Describes windows: the values of one recorded quantity at several time offsets from a sample's own step.

The loader's options `chunk`, `history` and `windows` all become lists of `Window`, so one code path serves the three.
"""

from collections.abc import Mapping
from typing import NamedTuple

# 0 is the sample's own step, and negative offsets are earlier. One unit is `stride` recorded steps, by default 1.
Offsets = tuple[int, ...]


class Window(NamedTuple):
    """One quantity at several offsets, and its keys in a batch.

    Attributes:
        track: The quantity: "image", "depth", "state", "action", "reward" or the name of an extra track.
        offsets: The offsets, in the order of the batch's time axis.
        key: The batch key of the values, (B, offsets, ...).
        pad_key: The batch key of a bool mask (B, offsets), which is true where an offset is outside the episode.
    """

    track: str
    offsets: Offsets
    key: str
    pad_key: str


def chunk_window(length: int) -> Window:
    """Return the window of the option `chunk`: `length` actions, from the sample's own step on."""
    return Window("action", tuple(range(length)), "action_chunk", "action_is_pad")


def history_windows(length: int, has_depth: bool = False) -> list[Window]:
    """Return the windows of the option `history`: the pictures, the state and any depth of `length` earlier steps."""
    if not length:
        return []
    offsets = tuple(range(-length, 0))
    tracks = ("image", "state", "depth") if has_depth else ("image", "state")
    return [Window(track, offsets, f"{track}_history", "history_is_pad") for track in tracks]


def named_windows(windows: Mapping[str, Offsets]) -> list[Window]:
    """Return the windows of the option `windows`, which gives offsets by track."""
    return [Window(track, offsets, f"{track}_window", f"{track}_window_is_pad") for track, offsets in windows.items()]
