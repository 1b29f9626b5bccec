"""A run's metrics as curves. The page says how far it has read, and gets only the lines after that."""

import json
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_64_hexdigest

_POINTS = 400  # of a curve, in one answer
_CHECKED = 256  # bytes


def _cursor(file: BinaryIO, offset: int) -> str:
    """An offset, with a hash of the bytes before it, since a run that resumes writes the file's end anew."""
    start = file.seek(max(0, offset - _CHECKED))
    return f"{offset}-{xxh3_64_hexdigest(file.read(offset - start))}"


def _points(line: bytes) -> dict[str, tuple[int, float]]:
    try:
        row = dict(json.loads(line))
        step = int(row.pop("step"))
    except (ValueError, TypeError, KeyError, OverflowError):
        return {}
    return {key: (step, value) for key, value in row.items() if isinstance(value, int | float) and abs(value) < 1e300}


def read_curves(path: Path, cursor: str) -> dict[str, Any]:
    """`follows` is false if the points do not go on from `cursor`, and so replace what the page has."""
    if not path.is_file():
        return {"points": {}, "follows": False, "cursor": ""}
    curves: dict[str, list[tuple[int, float]]] = {}
    with open(path, "rb") as file:
        offset = int(cursor.partition("-")[0] or 0)
        follows = _cursor(file, offset) == cursor
        offset = file.seek(offset if follows else 0)
        for line in file:
            if not line.endswith(b"\n"):  # it is still being written
                break
            offset += len(line)
            for key, point in _points(line).items():
                curves.setdefault(key, []).append(point)
        thinned = {key: points[:: -(1 + len(points) // _POINTS)][::-1] for key, points in curves.items()}
        return {"points": thinned, "follows": follows, "cursor": _cursor(file, offset)}
