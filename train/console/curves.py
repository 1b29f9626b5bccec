"""Reads a run's metrics.jsonl as curves for the console's charts.

The page polls. Each answer has a cursor that says how far the file was read, and the page sends it back to get only
the lines after it. A cursor is "OFFSET-HASH": a byte offset, and a hash of the bytes just before it. A resumed run
rewrites the end of the file, and the hash shows when that has happened.
"""

import json
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64_hexdigest

from roboshard.train.console import Json

Point = tuple[int, float]  # (step, value)

_MAX_POINTS = 400  # of one curve, in one answer
_HASHED_BYTES = 256
_MAX_MAGNITUDE = 1e300  # a value beyond this, or a NaN, is not plotted


def read_curves(path: Path, cursor: str) -> Json:
    """Read the lines after `cursor`, or all lines if the cursor is empty or no longer fits the file.

    Returns:
        `points`, a list of (step, value) for each metric; `follows`, which is true if they continue the page's curves
        and false if they replace them; and the next `cursor`.
    """
    if not path.is_file():
        return {"points": {}, "follows": False, "cursor": ""}
    curves: dict[str, list[Point]] = {}
    with open(path, "rb") as file:
        offset = int(cursor.partition("-")[0] or 0)
        follows = _cursor_at(file, offset) == cursor
        if not follows:
            offset = 0
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):  # it is still being written
                break
            offset += len(line)
            for metric, point in _parse_line(line).items():
                curves.setdefault(metric, []).append(point)
        next_cursor = _cursor_at(file, offset)
    points = {metric: _downsample(curve) for metric, curve in curves.items()}
    return {"points": points, "follows": follows, "cursor": next_cursor}


def _cursor_at(file: BinaryIO, offset: int) -> str:
    """The cursor for a byte offset. This moves the file's position."""
    start = max(0, offset - _HASHED_BYTES)
    file.seek(start)
    return f"{offset}-{xxh3_64_hexdigest(file.read(offset - start))}"


def _parse_line(line: bytes) -> dict[str, Point]:
    """A point for each numeric metric in a line. A malformed line has none."""
    try:
        row = dict(json.loads(line))
        step = int(row.pop("step"))
    except (ValueError, TypeError, KeyError, OverflowError):
        return {}
    points = {}
    for metric, value in row.items():
        if isinstance(value, int | float) and abs(value) < _MAX_MAGNITUDE:
            points[metric] = (step, value)
    return points


def _downsample(curve: list[Point]) -> list[Point]:
    """Keep every n-th point, counting back from the last one so that the latest value is always shown."""
    stride = 1 + len(curve) // _MAX_POINTS
    newest_first = curve[::-stride]
    return newest_first[::-1]
