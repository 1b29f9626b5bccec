"""A record's numbers without its pictures, found by hopping from one field to the next.

A tf.train.Example is messages within messages, each written as a tag, a length and its bytes:
Example > Features > one Entry for each field > its key, and its Feature > BytesList > each picture.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from roboshard.pipeline.sources.base import BadEpisode

Read = Callable[[int, int], bytes]  # from a start and a count

_FIRST, _SECOND = 0x0A, 0x12  # the tags of a message's first two members
_LONGEST_HEAD = 6  # a tag, and a length of under 2 GiB
_LONGEST_KEY = 4096


@dataclass(frozen=True)
class _Member:
    head: int  # where its tag is
    start: int  # and its bytes
    stop: int


def _member(read: Read, head: int, end: int, tag: int) -> _Member:
    """The member at `head`, of a message that goes on to `end`."""
    data = read(head, min(_LONGEST_HEAD, end - head))
    length = 0
    for place, byte in enumerate(data[1:]):
        length |= (byte & 0x7F) << (7 * place)
        if byte < 0x80:
            start = head + 2 + place
            if data[0] == tag and start + length <= end:
                return _Member(head, start, start + length)
            break
    raise BadEpisode("damaged record", "it is not laid out as TensorFlow writes records")


def _length_bytes(length: int) -> bytes:
    sevens = [length >> shift & 0x7F for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([seven | 0x80 for seven in sevens[:-1]] + sevens[-1:])


def _may_repeat(read: Read, key: _Member, entry: _Member) -> bool:
    """Whether a field's size allows that it is one picture over and over, as a missing camera's is."""
    feature = _member(read, key.stop, entry.stop, _SECOND)
    pictures = _member(read, feature.start, feature.stop, _FIRST)
    first = _member(read, pictures.start, pictures.stop, _FIRST)
    return (pictures.stop - pictures.start) % (first.stop - first.head) == 0


def without_pictures(
    length: int, read: Read, cameras: Collection[str], unused: Collection[str]
) -> tuple[bytes, set[str]]:
    """An Example less some fields, and their keys. Raises BadEpisode for one that must be read whole to be judged.

    Args:
        length: The record's.
        read: Reads from the record.
        cameras: Fields of image files, which are left out unless they may be one picture repeated.
        unused: Fields that are always left out.
    """
    features = _member(read, 0, length, _FIRST)
    kept = []
    left_out = set()
    head = features.start
    while head < length:
        entry = _member(read, head, features.stop, _FIRST)
        key = _member(read, entry.start, min(entry.stop, entry.start + _LONGEST_KEY), _FIRST)
        name = read(key.start, key.stop - key.start).decode(errors="replace")
        if name in unused or (name in cameras and not _may_repeat(read, key, entry)):
            left_out.add(name)
        else:
            kept.append(read(entry.head, entry.stop - entry.head))
        head = entry.stop
    entries = b"".join(kept)
    return bytes([_FIRST]) + _length_bytes(len(entries)) + entries, left_out
