"""Ranges of remote files that were read once, kept so that they need not be fetched again."""

from collections.abc import Callable

import msgspec

MAX_BYTES = 256 << 20  # what is read past that is not kept

Range = tuple[str, int, str, int, int]  # a file's path, size and stamp, and a start and a stop in it


class SavedReads:
    """A range is known by its file's stamp too, so that of a file that has changed is never found.

    Args:
        saved: What `encode` gave on an earlier run, or nothing.
    """

    def __init__(self, saved: bytes = b"") -> None:
        self._earlier = dict(msgspec.msgpack.decode(saved, type=list[tuple[Range, bytes]])) if saved else {}
        self._used: dict[Range, bytes] = {}
        self._size = 0
        self.has_news = False

    def get(self, wanted: Range, fetch: Callable[[], memoryview]) -> memoryview:
        if wanted in self._used:
            return memoryview(self._used[wanted])
        is_new = wanted not in self._earlier
        data = fetch() if is_new else memoryview(self._earlier[wanted])
        if self._size + len(data) <= MAX_BYTES:
            self._used[wanted] = bytes(data) if is_new else self._earlier[wanted]
            self._size += len(data)
            self.has_news |= is_new
        return data

    def encode(self) -> bytes:
        """The ranges that this run used."""
        return msgspec.msgpack.encode(list(self._used.items()))
