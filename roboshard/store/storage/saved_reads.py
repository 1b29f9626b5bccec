"""A cache of byte ranges of remote files, which can be serialized so that a later run need not fetch them again."""

from collections.abc import Callable

import msgspec

MAX_BYTES = 256 << 20  # the cache takes no more ranges once it holds this much

# A file's path, size and ETag, and a start and a stop offset in it. A file that has changed never matches an old key.
RangeKey = tuple[str, int, str, int, int]


class SavedReads:
    """The ranges that an earlier run saved, and those that this run has read.

    Args:
        saved: What `encode` returned in the earlier run, or nothing.

    Attributes:
        has_new_ranges: Whether this run has added a range that the earlier one lacked.
    """

    def __init__(self, saved: bytes = b"") -> None:
        self._earlier_run = dict(msgspec.msgpack.decode(saved, type=list[tuple[RangeKey, bytes]])) if saved else {}
        self._this_run: dict[RangeKey, bytes] = {}
        self._this_run_bytes = 0
        self.has_new_ranges = False

    def get(self, key: RangeKey, fetch: Callable[[], memoryview]) -> memoryview:
        """Return a range's bytes from the cache, or else from `fetch`."""
        if key in self._this_run:
            return memoryview(self._this_run[key])
        is_new = key not in self._earlier_run
        data = fetch() if is_new else memoryview(self._earlier_run[key])
        if self._this_run_bytes + len(data) <= MAX_BYTES:
            self._this_run[key] = bytes(data) if is_new else self._earlier_run[key]
            self._this_run_bytes += len(data)
            if is_new:
                self.has_new_ranges = True
        return data

    def encode(self) -> bytes:
        """Serialize the ranges that this run has read. Those that only the earlier run read are dropped."""
        return msgspec.msgpack.encode(list(self._this_run.items()))
